"""The calls that block their thread. They release the GIL while they wait, and Ctrl-C ends them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import iscoroutine
from typing import Any, Self, TypeVar, Unpack, overload

from . import _native
from ._fresh import Fresh, Version
from ._member import Answer, BaseGroup, RangeChange, change_of, reject, resolve, unpickle
from ._options import ClientOptions, GroupOptions, of_client, of_group, to_json
from ._rows import Rows
from ._selection import Columns, Selection, TableOptions, selection_of
from ._shared import BaseClient, BaseStream, BaseView
from ._values import Key, key_of
from .errors import Closed, Forked, InvalidRequest
from .signals import Signal

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


def connect(
    endpoints: str | Sequence[str] | None = None, **options: Unpack[ClientOptions]
) -> "Client":
    """Connects to any nodes' HOST:PORT. The default is WATCHD_ENDPOINT, or else 127.0.0.1:7400."""
    return Client(_native.Client.connect(of_client(endpoints, options)).wait())


class Client(BaseClient):
    """A connection to a cluster. Threads may share it, but a forked process needs its own."""

    def barrier(self) -> Version:
        """A version that covers every commit that was visible before this call."""
        return Version(self._client.barrier().wait())

    @overload
    def view(self, what: Selection[R], /) -> "View[R]": ...
    @overload
    def view(
        self, what: str, /, *, row: Callable[..., T], **options: Unpack[TableOptions]
    ) -> "View[Rows[T]]": ...
    @overload
    def view(self, what: str, /, **options: Unpack[TableOptions]) -> "View[Rows[Columns]]": ...
    def view(self, what: Selection[Any] | str, /, **options: Any) -> "View[Any]":
        """Keeps tables in memory, and returns once they are loaded. See `table` for the options."""
        selection = selection_of(what, **options)
        return View(self._client.view(to_json(selection._options)).wait(), selection)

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
    def group(
        self,
        name: str,
        what: Selection[R],
        *,
        look_aside: bool = False,
        **options: Unpack[GroupOptions],
    ) -> "Group[R]": ...
    @overload
    def group(
        self, name: str, what: str, *, look_aside: bool = False, **options: Unpack[GroupOptions]
    ) -> "Group[Rows[Columns]]": ...
    def group(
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
        return Group(self._client.group(described).wait(), options["advertise"], selection._wrap)

    def look_aside_sql(
        self,
        name: str,
        what: Selection[Any] | str,
        loader: Callable[..., tuple[T, str]],
        *,
        threads: int = 8,
        **options: Unpack[GroupOptions],
    ) -> "Group[T]":
        """Joins a cache group that keeps what your own query returns for each shard key.

        `loader` is given the key's columns as text. It reads only that key's rows of these tables,
        and returns its value and `pg_current_snapshot()::text` from the same statement.
        It runs on so many `threads`, so give its query a timeout. Its value is kept pickled.
        """
        described = of_group(
            name, selection_of(what)._options, options, look_aside=True, has_loader=True
        )
        group: Group[T] = Group(
            self._client.group(described).wait(), options["advertise"], unpickle
        )
        # On the reader's thread, a loader could see that thread's uncommitted writes.
        for _ in range(max(threads, 1)):
            threading.Thread(target=_run_loads, args=(group._loads, loader), daemon=True).start()
        return group


class View(BaseView[R_co]):
    """Tables in memory. Every read equals the source at one version."""

    def read(self, fresh: Fresh) -> R_co:
        """The rows, as fresh as asked. What cannot be proved in time raises `Stale`."""
        latest = self._latest
        if latest is not None and self._view.is_at(latest[0], fresh):
            return latest[1]
        return self._keep(self._view.read(fresh).wait())

    def changed(self, since: Version) -> R_co:
        """The rows, once the view has moved on from that version."""
        return self._keep(self._view.changed(str(since)).wait())


class Stream(BaseStream[R_co]):
    """An iterator that waits. An exception does not end it: ask again to keep waiting."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R_co:
        try:
            if self._item is None:
                self._item = self._stream.next().wait()
        except Closed:
            if not self._is_closed:
                raise
        if self._item is None or self._is_closed:
            raise StopIteration
        return self._take()


class Group(BaseGroup[R_co]):
    """This process as a member of a cache group. It leaves at the end of a `with`."""

    @overload
    def read(self, key: Key, fresh: Fresh) -> Answer[R_co]: ...
    @overload
    def read(self, key: Key, fresh: Fresh, compute: Callable[[R_co], T]) -> Answer[T]: ...
    def read(
        self, key: Key, fresh: Fresh, compute: Callable[[R_co], Any] = lambda held: held
    ) -> Answer[Any]:
        """What `compute` makes of a shard key's rows, if this member owns them. Else `NotOwner`.

        Ownership is checked again afterwards, and `compute` may then be called again. So leave
        effects to the caller, under the answer's epoch.
        """
        texts = key_of(key)
        while True:
            version, epoch, *held = self._group.read(texts, fresh).wait()
            try:
                value = compute(self._wrap(version, held))
            except Exception:
                # A refusal is an answer too, and only an owner may give it.
                if self._still_serves(texts, epoch):
                    raise
                continue
            if iscoroutine(value):
                value.close()
                raise InvalidRequest("compute is async, and this group blocks: use watchd.aio")
            if self._still_serves(texts, epoch):
                return Answer(value, Version(version), epoch)

    def ready(self) -> None:
        """Waits until this member serves its share of the ranges."""
        self._group.ready().wait()

    def changes(self) -> Stream[RangeChange]:
        """The ranges that this member has, and then each that it gains or loses."""
        return Stream(self._group.changes(), change_of)

    def leave(self) -> None:
        """Serves each of its ranges until another member has loaded and taken it, and leaves."""
        self._group.leave().wait()
        self._stop_loading()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # What is closed or inherited has nothing to hand over.
        with suppress(Closed, Forked):
            self.leave()


def _run_loads(loads: _native.Stream, loader: Callable[..., Any]) -> None:
    with suppress(Closed):
        while load := loads.next().wait():
            try:
                resolve(load, loader(*load.key()))
            except Exception as error:
                reject(load, error)
