"""ASGI middleware that takes each HTTP request to the member that owns its key."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import quote

from . import _native
from ._member import BaseGroup
from ._options import to_json
from ._values import Key, key_of
from ._wakeups import wait
from .errors import InvalidRequest, NotOwner, TryAgain

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_MISDIRECTED = 421
_FAILED = 500
# The server adds its own.
_SERVER_HEADERS = ("date", "server")

_logger = logging.getLogger("watchd")


class ForwardMiddleware:
    """Sends each request to the owner of the shard key that `key` finds in its scope.

    A request with no key stays here. If a handler raises `NotOwner`, the request is sent again to
    wherever the key has gone. `TryAgain` becomes 503, and `InvalidRequest` 400.

    `group` may be a function that gives the group, for one that is joined at start-up.
    With `tls_ca` and `server_name`, members are reached over HTTPS. In plain HTTP, a request with
    credentials goes only to loopback, unless `allow_cleartext_credentials` is set.
    """

    def __init__(
        self,
        app: App,
        *,
        group: BaseGroup[Any] | Callable[[], BaseGroup[Any]],
        key: Callable[[Scope], Key | None],
        timeout: float = 10,
        body_limit: int = 2 << 20,
        tls_ca: str | os.PathLike[str] | None = None,
        server_name: str | None = None,
        allow_cleartext_credentials: bool = False,
    ) -> None:
        self._app = app
        self._group = group
        self._key = key
        self._body_limit = body_limit
        self._options = to_json(
            {
                "timeout": timeout,
                "tls_ca": tls_ca,
                "server_name": server_name,
                "allow_cleartext_credentials": allow_cleartext_credentials,
            }
        )
        self._latest: tuple[BaseGroup[Any], _native.Forwarder] | None = None

    def _forwarder(self) -> _native.Forwarder:
        group = self._group() if callable(self._group) else self._group
        if self._latest is None or self._latest[0] is not group:
            self._latest = (group, group._group.forwarder(self._options))
        return self._latest[1]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = self._key(scope) if scope["type"] == "http" else None
        if key is None:
            return await self._app(scope, receive, send)
        body = bytearray()
        has_more = True
        while has_more:
            message = await receive()
            if message["type"] != "http.request":
                return
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
            if len(body) > self._body_limit:
                return await _refuse(send, 413, f"the body has more than {self._body_limit} bytes")
        try:
            delivery = self._forwarder().deliver(_head(scope, key), bytes(body))
        except InvalidRequest as error:
            return await _refuse(send, 400, str(error))
        try:
            while (step := await wait(delivery.next())) == "local":
                if await self._handle(scope, _replay(bytes(body), receive), send):
                    return
            await _until_disconnect(_relay(step, delivery, send), receive)
        finally:
            delivery.close()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """False if this member turns out not to be the owner, and then nothing has been sent."""
        status = None
        held: list[Message] = []

        # A mounted app sends a 500 before it raises, so that waits until the exception is known.
        async def send_unless_refused(message: Message) -> None:
            nonlocal status
            if message.get("status") == _FAILED or (held and not message.get("more_body")):
                return held.append(message)
            await flush()
            status = message.get("status", status)
            if status != _MISDIRECTED:
                await send(message)

        async def flush() -> None:
            nonlocal status
            while held:
                status = _FAILED
                await send(held.pop(0))

        try:
            await self._app(dict(scope), receive, send_unless_refused)
        except Exception as raised:
            error = _first(raised)
            if status is not None or not isinstance(error, NotOwner | TryAgain | InvalidRequest):
                raise
            held.clear()
            if isinstance(error, NotOwner):
                return False
            if isinstance(error, InvalidRequest):
                await _refuse(send, 400, str(error))
            else:
                # The cause can name the cluster's insides.
                _logger.warning("a read failed: %s", error)
                await _refuse(send, 503, "the answer cannot be proved now")
        finally:
            await flush()
        return status != _MISDIRECTED


def _first(error: Exception) -> Exception:
    """Of a task group's exceptions, the one that cancelled the others."""
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    """A server's `send` need not fail once the client has gone, and a response may have no end."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        gone.cancel()


def _head(scope: Scope, key: Key) -> str:
    path = scope.get("raw_path") or quote(scope["path"]).encode()
    # The owner's server puts its root path in front again. A mounted app's root has the mount too.
    root = scope.get("app_root_path", scope.get("root_path", "")).rstrip("/").encode()
    path = path.removeprefix(root) if path.startswith(root + b"/") else path
    query = scope.get("query_string", b"")
    target = path + b"?" + query if query else path
    headers = [[text.decode("latin-1") for text in header] for header in scope["headers"]]
    head = {"method": scope["method"], "target": target.decode("latin-1"), "headers": headers}
    return to_json({"key": key_of(key), **head})


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return unread.pop() if unread else await receive()

    return replayed


async def _relay(head: dict[str, Any], delivery: _native.Stream, send: Send) -> None:
    headers = [
        (name.encode(), value.encode("latin-1"))
        for name, value in head["headers"]
        if name not in _SERVER_HEADERS
    ]
    await send({"type": "http.response.start", "status": head["status"], "headers": headers})
    while (part := await wait(delivery.next())) is not None:
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})


async def _refuse(send: Send, status: int, why: str) -> None:
    headers = [(b"content-type", b"text/plain; charset=utf-8")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": f"{why}\n".encode()})
