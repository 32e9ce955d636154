"""A member for `watchd-jepsen run handoff --member`. docs/testing.md has the contract."""

import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, urlsplit

import watchd

Group: TypeAlias = watchd.Group[tuple[Any, ...]]

NAMED = {"any": watchd.ANY, "linearizable": watchd.LINEARIZABLE}


def parse_fresh(text: str) -> watchd.Fresh:
    if text.endswith("ms"):
        return watchd.within(int(text[:-2]) / 1000)
    return NAMED.get(text) or watchd.at_least(text)


class Cache:
    """Put your own cache in its place."""

    def read(self, group: Group, key: int, fresh: watchd.Fresh) -> dict[str, Any]:
        def compute(tables: tuple[Any, ...]) -> dict[str, Any]:
            served = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
            return {"served": served, "rows": [list(rows) for rows in tables]}

        answer = group.read(key, fresh, compute)
        return {"version": str(answer.version), "epoch": answer.epoch, **answer.value}


def serve(cache: Cache) -> None:
    # Before any thread starts, so that none of them takes the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    client = watchd.connect(read_timeout=2, routes=json.loads(os.environ["MEMBER_ROUTES"]))
    names = ["t0", "t1", "t2"]
    tables = watchd.tables(*names)
    name = os.environ["MEMBER_NAME"]
    groups = {
        "rows": client.group("rows", tables, advertise=name),
        "tenants": client.group("tenants", tables, advertise=name, shard_by="tenant"),
    }

    def answer(target: str) -> tuple[int, object]:
        url = urlsplit(target)
        if url.path == "/readyz":
            return 200 if all(group.is_ready() for group in groups.values()) else 503, None
        query = dict(parse_qsl(url.query))
        try:
            fresh = parse_fresh(query["fresh"])
            return 200, cache.read(groups[query["group"]], int(query["key"]), fresh)
        except watchd.NotOwner as error:
            return 421, str(error)
        except watchd.WatchdError as error:
            return 503, str(error)

    class Handler(BaseHTTPRequestHandler):
        # Buffered, so that a response is one write.
        wbufsize = -1

        def do_GET(self) -> None:
            status, body = answer(self.path)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body, default=str).encode())

    host, _, port = os.environ["MEMBER_LISTEN"].rpartition(":")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    signal.sigwait([signal.SIGTERM])
    for group in groups.values():
        group.leave()


if __name__ == "__main__":
    serve(Cache())
