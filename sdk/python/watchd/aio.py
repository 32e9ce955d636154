"""The same calls for asyncio. A read that need not wait does not yield to the event loop."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from inspect import isawaitable
from typing import Any, Self, TypeVar, Unpack, overload

from . import _native
from ._fresh import Fresh, Version
from ._member import Answer, BaseGroup, RangeChange, change_of, reject, resolve, unpickle
from ._options import ClientOptions, GroupOptions, of_client, of_group, to_json
from ._rows import Rows
from ._selection import Columns, Selection, TableOptions, selection_of
from ._shared import BaseClient, BaseStream, BaseView
from ._values import Key, key_of
from ._wakeups import wait
from .errors import Closed, Forked
from .signals import Signal

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

__all__ = ["Client", "Group", "Stream", "View", "connect"]

# So that a long snapshot does not keep other tasks waiting.
_ITEMS_PER_TURN = 64
# An event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


async def connect(
    endpoints: str | Sequence[str] | None = None, **options: Unpack[ClientOptions]
) -> "Client":
    """Connects to any nodes' HOST:PORT. The default is WATCHD_ENDPOINT, or else 127.0.0.1:7400."""
    return Client(await wait(_native.Client.connect(of_client(endpoints, options))))


class Client(BaseClient):
    """A connection to a cluster. Any event loop may use it, but a forked process needs its own."""

    async def barrier(self) -> Version:
        """A version that covers every commit that was visible before this call."""
        return Version(await wait(self._client.barrier()))

    @overload
    async def view(self, what: Selection[R], /) -> "View[R]": ...
    @overload
    async def view(
        self, what: str, /, *, row: Callable[..., T], **options: Unpack[TableOptions]
    ) -> "View[Rows[T]]": ...
    @overload
    async def view(
        self, what: str, /, **options: Unpack[TableOptions]
    ) -> "View[Rows[Columns]]": ...
    async def view(self, what: Selection[Any] | str, /, **options: Any) -> "View[Any]":
        """Keeps tables in memory, and returns once they are loaded. See `table` for the options."""
        selection = selection_of(what, **options)
        return View(await wait(self._client.view(to_json(selection._options))), selection)

    def watch(
        self,
        what: Selection[Any] | str,
        /,
        *,
        after: str | None = None,
        patch: bool = False,
        old: bool = False,
    ) -> "Stream[Signal]":
        """A snapshot of each table and then its changes, or only what came `after` a cursor."""
        return Stream(*self._watch(what, after, patch, old))

    @overload
    async def group(
        self,
        name: str,
        what: Selection[R],
        *,
        look_aside: bool = False,
        **options: Unpack[GroupOptions],
    ) -> "Group[R]": ...
    @overload
    async def group(
        self, name: str, what: str, *, look_aside: bool = False, **options: Unpack[GroupOptions]
    ) -> "Group[Rows[Columns]]": ...
    async def group(
        self,
        name: str,
        what: Selection[Any] | str,
        *,
        look_aside: bool = False,
        **options: Unpack[GroupOptions],
    ) -> "Group[Any]":
        """Joins a cache group, whose ranges are then loaded in the background.

        With `look_aside` it loads nothing ahead, and caches the rows of the keys that are read.
        """
        selection = selection_of(what)
        described = of_group(
            name, selection._options, options, look_aside=look_aside, has_loader=False
        )
        return Group(
            await wait(self._client.group(described)), options["advertise"], selection._wrap
        )

    async def look_aside_sql(
        self,
        name: str,
        what: Selection[Any] | str,
        loader: Callable[..., Awaitable[tuple[T, str]]],
        **options: Unpack[GroupOptions],
    ) -> "Group[T]":
        """Joins a cache group that keeps what your own query returns for each shard key.

        `loader` is given the key's columns as text. It reads only that key's rows of these tables,
        and returns its value and `pg_current_snapshot()::text` from the same statement.
        It runs in tasks of its own, and its value is kept pickled.
        """
        described = of_group(
            name, selection_of(what)._options, options, look_aside=True, has_loader=True
        )
        group: Group[T] = Group(
            await wait(self._client.group(described)), options["advertise"], unpickle
        )
        assert group._loads is not None
        _spawn(_run_loads(group._loads, loader))
        return group


class View(BaseView[R_co]):
    """Tables in memory. Every read equals the source at one version."""

    async def read(self, fresh: Fresh) -> R_co:
        """The rows, as fresh as asked. What cannot be proved in time raises `Stale`."""
        latest = self._latest
        if latest is not None and self._view.is_at(latest[0], fresh):
            return latest[1]
        return self._keep(await wait(self._view.read(fresh)))

    async def changed(self, since: Version) -> R_co:
        """The rows, once the view has moved on from that version."""
        return self._keep(await wait(self._view.changed(str(since))))


class Stream(BaseStream[R_co]):
    """An iterator that waits. An exception does not end it: ask again to keep waiting."""

    _count = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R_co:
        self._count += 1
        if self._count % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
        try:
            if self._item is None:
                self._item = await wait(self._stream.next())
        except Closed:
            if not self._is_closed:
                raise
        if self._item is None or self._is_closed:
            raise StopAsyncIteration
        return self._take()


class Group(BaseGroup[R_co]):
    """This process as a member of a cache group. It leaves at the end of an `async with`."""

    @overload
    async def read(self, key: Key, fresh: Fresh) -> Answer[R_co]: ...
    @overload
    async def read(
        self, key: Key, fresh: Fresh, compute: Callable[[R_co], Awaitable[T]]
    ) -> Answer[T]: ...
    @overload
    async def read(self, key: Key, fresh: Fresh, compute: Callable[[R_co], T]) -> Answer[T]: ...
    async def read(
        self, key: Key, fresh: Fresh, compute: Callable[[R_co], Any] = lambda held: held
    ) -> Answer[Any]:
        """What `compute` makes of a shard key's rows, if this member owns them. Else `NotOwner`.

        Ownership is checked again afterwards, and `compute` may then be called again. So leave
        effects to the caller, under the answer's epoch.
        """
        texts = key_of(key)
        while True:
            version, epoch, *held = await wait(self._group.read(texts, fresh))
            try:
                value = compute(self._wrap(version, held))
                if isawaitable(value):
                    value = await value
            except Exception:
                # A refusal is an answer too, and only an owner may give it.
                if self._still_serves(texts, epoch):
                    raise
                continue
            if self._still_serves(texts, epoch):
                return Answer(value, Version(version), epoch)

    async def ready(self) -> None:
        """Waits until this member serves its share of the ranges."""
        await wait(self._group.ready())

    def changes(self) -> Stream[RangeChange]:
        """The ranges that this member has, and then each that it gains or loses."""
        return Stream(self._group.changes(), change_of)

    async def leave(self) -> None:
        """Serves each of its ranges until another member has loaded and taken it, and leaves."""
        await wait(self._group.leave())
        self._stop_loading()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # What is closed or inherited has nothing to hand over.
        with suppress(Closed, Forked):
            await self.leave()


def _spawn(work: Coroutine[Any, Any, None]) -> None:
    # In its caller's context, a loader could find that caller's open transaction.
    task = asyncio.create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def _run_loads(loads: _native.Stream, loader: Callable[..., Awaitable[Any]]) -> None:
    async def run(load: _native.Load) -> None:
        try:
            resolve(load, await loader(*load.key()))
        except Exception as error:
            reject(load, error)

    with suppress(Closed):
        while load := await wait(loads.next()):
            _spawn(run(load))
