"""Naming tables, their rows and their columns."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack, overload

from ._options import check_names
from ._rows import Rows
from ._values import Key, Value, key_of, text_of
from .errors import InvalidRequest

T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R_co = TypeVar("R_co", covariant=True)

Columns: TypeAlias = dict[str, Any]
Decode: TypeAlias = Callable[[Columns], Any] | None


class TableOptions(TypedDict, total=False):
    where: Mapping[str, Value | Collection[Value | None] | None]
    """For each column, its value or a list of alternatives. None is NULL."""
    prefix: Key
    """Only the keys whose leading columns have these values."""
    columns: Sequence[str]
    """Only these, with the key's and the indexes'."""
    indexes: Sequence[str]
    """The columns that `Rows.find` takes."""
    shared: bool
    """In a group: the table has no shard key, and every read sees all of it."""
    shard_by: str
    """In a group: the column in which this table has the shard key."""


class Selection(Generic[R_co]):
    """One table from `table`, or several from `tables`. `R_co` is what a read of it gives."""

    def __init__(self, options: list[Columns], decoders: list[Decode], is_tuple: bool) -> None:
        self._options = options
        self._decoders = decoders
        self._is_tuple = is_tuple

    def _wrap(self, version: str, held: list[Any]) -> R_co:
        rows: Any
        if self._is_tuple:
            rows = tuple(map(Rows, held, [version] * len(held), self._decoders))
        else:
            rows = Rows(held[0], version, self._decoders[0])
        result: R_co = rows
        return result


@overload
def table(name: str, *, row: type[T], **options: Unpack[TableOptions]) -> Selection[Rows[T]]: ...
@overload
def table(name: str, **options: Unpack[TableOptions]) -> Selection[Rows[Columns]]: ...
def table(name: str, *, row: type | None = None, **options: Unpack[TableOptions]) -> Selection[Any]:
    """A table, spelled as in SQL. Its rows are dicts, or `row`: a dataclass or a pydantic model."""
    check_names(options, TableOptions)
    conditions = options.get("where", {})
    described = {
        "name": name,
        "conditions": {column: _alternatives(values) for column, values in conditions.items()},
        "prefix": key_of(options["prefix"]) if "prefix" in options else None,
        "columns": options.get("columns", []),
        "indexes": options.get("indexes", []),
        "shared": options.get("shared", False),
        "shard_by": options.get("shard_by"),
    }
    return Selection([described], [None if row is None else _decoder(row)], is_tuple=False)


@overload
def tables(a: Selection[A], b: Selection[B], /) -> Selection[tuple[A, B]]: ...
@overload
def tables(a: Selection[A], b: Selection[B], c: Selection[C], /) -> Selection[tuple[A, B, C]]: ...
@overload
def tables(*each: Selection[Any] | str) -> Selection[tuple[Any, ...]]: ...
def tables(*each: Selection[Any] | str) -> Selection[Any]:
    """Several tables, which are read as a tuple, always at one version."""
    parts = [selection_of(part) for part in each]
    options = [described for part in parts for described in part._options]
    return Selection(options, [decode for part in parts for decode in part._decoders], True)


def selection_of(what: Selection[Any] | str, **options: Any) -> Selection[Any]:
    if isinstance(what, str):
        return table(what, **options)
    if not isinstance(what, Selection) or options:
        raise InvalidRequest(
            "give a table's name and its options, or watchd.table(...), or watchd.tables(...)"
        )
    return what


def _alternatives(values: Any) -> list[str | None]:
    several = values if isinstance(values, list | tuple | set | frozenset) else [values]
    return [None if value is None else text_of(value) for value in several]


def _decoder(row: type) -> Decode:
    if hasattr(row, "model_validate"):
        validate: Decode = row.model_validate
        return validate
    if not dataclasses.is_dataclass(row):
        raise InvalidRequest(f"row must be a dataclass or a pydantic model, not {row!r}")
    names = [field.name for field in dataclasses.fields(row) if field.init]
    return lambda columns: row(**{name: columns[name] for name in names if name in columns})
