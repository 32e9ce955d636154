"""One table's rows at one version."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from . import _native
from ._fresh import Version
from ._values import Key, Value, key_of, text_of

T_co = TypeVar("T_co", covariant=True)


class Rows(Generic[T_co]):
    """A table's rows at one version, in key order. It never changes, and each row is a new copy.

    In a group's read, it has only the rows under the shard key that was asked for.
    """

    __slots__ = ("_decode", "_rows", "_version")

    def __init__(
        self, rows: _native.Rows, version: str, decode: Callable[[dict[str, Any]], T_co] | None
    ) -> None:
        self._rows = rows
        self._version = version
        self._decode = decode

    @property
    def version(self) -> Version:
        """The source held exactly these rows at that version."""
        return Version(self._version)

    def get(self, key: Key) -> T_co | None:
        """The row with this key. A key of several columns is a tuple."""
        native = key if type(key) is int and key.bit_length() < 64 else key_of(key)
        row: T_co | None = self._rows.get(native, self._decode)
        return row

    def find(self, column: str, value: Value) -> list[T_co]:
        """The rows that have this value in `column`, which must be among the table's `indexes`."""
        return self._rows.find(column, text_of(value), self._decode)

    def prefixed(self, prefix: Key) -> list[T_co]:
        """The rows whose leading key columns have these values."""
        return self._rows.prefixed(key_of(prefix), self._decode)

    def __contains__(self, key: Key) -> bool:
        return self._rows.get(key_of(key), None) is not None

    def __iter__(self) -> Iterator[T_co]:
        return (row.decode(self._decode) for row in self._rows)

    def __len__(self) -> int:
        """It counts them."""
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Rows at {self._version}>"
