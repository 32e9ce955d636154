"""What the blocking and the asyncio members of a cache group share."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from . import _native
from ._fresh import Version

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Answer(Generic[T_co]):
    """A value, and the version of the source that it reflects."""

    value: T_co
    version: Version
    epoch: int | None
    """The fencing token, which rises with each owner of a key. None if no member had loaded it."""


@dataclass(frozen=True, slots=True)
class Range:
    """One of a group's ranges. Its bounds have the text of each column of the shard key."""

    start: list[str]
    end: list[str] | None
    owner: str | None
    epoch: int


class RangeChange(NamedTuple):
    """A range that this member begins or ceases to serve."""

    kind: Literal["gained", "lost"]
    range: Range


def change_of(item: list[Any]) -> RangeChange:
    return RangeChange(item[0], Range(**item[1]))


def unpickle(_version: str, held: list[Any]) -> Any:
    return pickle.loads(held[0])


def resolve(load: _native.Load, loaded: Any) -> None:
    match loaded:
        case (value, str(snapshot)):
            load.resolve(pickle.dumps(value), snapshot)
        case _:
            load.reject("it must return its value and the text of pg_current_snapshot()")


def reject(load: _native.Load, error: BaseException) -> None:
    load.reject(f"{type(error).__name__}: {error}")


class BaseGroup(Generic[T_co]):
    def __init__(
        self, group: _native.Group, address: str, wrap: Callable[[str, list[Any]], T_co]
    ) -> None:
        self._group = group
        self._wrap = wrap
        self._loads = group.take_loads()
        self.address = address
        """What this member advertises."""

    def is_ready(self) -> bool:
        """For a readiness probe: true from when it first serves its share, until it leaves."""
        return self._group.is_ready()

    def ranges(self) -> list[Range]:
        """The group's ranges in key order. Empty while this member has no session."""
        return [Range(**fields) for fields in self._group.ranges()]

    def _still_serves(self, key: list[str], epoch: int | None) -> bool:
        return epoch is None or self._group.serves(key, epoch)

    def _stop_loading(self) -> None:
        if self._loads is not None:
            self._loads.close()
