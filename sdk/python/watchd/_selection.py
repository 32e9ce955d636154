"""Naming tables, their rows and their columns."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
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
def table(
    name: str, *, row: Callable[..., T], **options: Unpack[TableOptions]
) -> Selection[Rows[T]]: ...
@overload
def table(name: str, **options: Unpack[TableOptions]) -> Selection[Rows[Columns]]: ...
def table(
    name: str, *, row: Callable[..., Any] | None = None, **options: Unpack[TableOptions]
) -> Selection[Any]:
    """A table, spelled as in SQL. Its rows are dicts, or what `row` makes of those.

    `row` is a dataclass, a pydantic model or a function.
    """
    check_names(options, TableOptions)
    conditions = options.get("where", {})
    if not isinstance(conditions, Mapping):
        raise InvalidRequest("where must be a dict of columns and values: {} selects every row")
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
    is_several = isinstance(values, Collection) and not isinstance(
        values, str | bytes | Mapping | Enum
    )
    return [None if it is None else text_of(it) for it in (values if is_several else [values])]


def _decoder(row: Any) -> Decode:
    """No default stands in for a column: after a rename, `banned = False` would be wrong."""
    if hasattr(row, "model_validate"):

        def validate(columns: Columns) -> Any:
            model = row.model_validate(columns)
            _refuse_missing(row.model_fields.keys() - model.model_fields_set)
            return model

        return validate
    if isinstance(row, type) and dataclasses.is_dataclass(row):
        names = {field.name for field in dataclasses.fields(row) if field.init}

        def construct(columns: Columns) -> Any:
            _refuse_missing(names - columns.keys())
            return row(**{name: columns[name] for name in names})

        return construct
    if not callable(row):
        raise InvalidRequest(
            f"row must be a dataclass, a pydantic model or a function, not {row!r}"
        )
    decode: Decode = row
    return decode


def _refuse_missing(fields: set[str]) -> None:
    if fields:
        raise LookupError(
            f"it has no column for {', '.join(sorted(fields))}. If that column comes or goes, "
            "give row= a function of the row's dict"
        )
