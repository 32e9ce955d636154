"""Awaits native calls. They are polled on the event loop's thread, which a socket wakes."""

import asyncio
import itertools
from typing import TypeVar
from weakref import WeakKeyDictionary

from . import _native

T = TypeVar("T")

_numbers = itertools.count()


class _Waiters:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _native.Wakeups()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for number in self.wakeups.take():
            future = self.futures.get(number)
            if future is not None and not future.done():
                future.set_result(None)


_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def wait(call: "_native.Call[T]") -> T:
    loop = asyncio.get_running_loop()
    waiters = _by_loop.get(loop) or _by_loop.setdefault(loop, _Waiters(loop))
    number = next(_numbers)
    while isinstance(result := call.poll(waiters.wakeups, number), _native.Wakeups):
        woken = waiters.futures[number] = loop.create_future()
        try:
            await woken
        except BaseException:
            call.cancel()
            raise
        finally:
            del waiters.futures[number]
    return result
