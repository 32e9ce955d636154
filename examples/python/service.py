"""The service of examples/authz, on Starlette. Any replica takes any request:

GET /tenants/7/check?user=ada&resource=ledger  ->  {"allowed": true, "version": "...", ...}
"""

import argparse
import asyncio
import socket
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import watchd
from watchd.asgi import ForwardMiddleware, Scope

# A revocation takes effect within this, or requests fail.
FRESH = watchd.within(1.0)


@dataclass
class Grant:
    group_name: str


def tenant_of(scope: Scope) -> str | None:
    parts: list[str] = scope["path"].split("/")
    return parts[2] if len(parts) > 2 and parts[1] == "tenants" else None


async def main(listen: str) -> None:
    client = await watchd.aio.connect()
    tables = watchd.tables(
        watchd.table("memberships", row=Grant, indexes=["user_name"]),
        watchd.table("permissions", row=Grant, indexes=["resource"]),
    )
    access = await client.group("authz", tables, shard_by="tenant", advertise=listen)

    async def check(request: Request) -> Response:
        def may_open(rows: tuple[watchd.Rows[Grant], watchd.Rows[Grant]]) -> bool:
            memberships = rows[0].find("user_name", request.query_params.get("user", ""))
            permissions = rows[1].find("resource", request.query_params.get("resource", ""))
            return any(membership in permissions for membership in memberships)

        answer = await access.read(request.path_params["tenant"], FRESH, may_open)
        return JSONResponse(
            {"allowed": answer.value, "version": str(answer.version), "epoch": answer.epoch}
        )

    async def ready(_: Request) -> Response:
        return Response(status_code=200 if access.is_ready() else 503)

    class Server(uvicorn.Server):
        # It serves until its tenants have new owners, and only then stops taking requests.
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await access.leave()
            await super().shutdown(sockets)

    app = Starlette(
        routes=[Route("/tenants/{tenant}/check", check), Route("/readyz", ready)],
        middleware=[Middleware(ForwardMiddleware, group=access, key=tenant_of)],
    )
    host, _, port = listen.rpartition(":")
    await Server(uvicorn.Config(app, host=host, port=int(port), access_log=False)).serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--listen", default="127.0.0.1:8080")
    asyncio.run(main(parser.parse_args().listen))
