"""What a watch gives. Apply them in order, and at each `Progress` your copy equals the source.

`table` is the name as you spelled it. `key` has each key column's text, and two keys are equal
exactly when their texts are.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeAlias

from ._fresh import Version
from ._selection import Decode


@dataclass(frozen=True, slots=True)
class Resync:
    """Replace your copy of the table with the rows that follow."""

    table: str
    reason: str
    detail: str


@dataclass(frozen=True, slots=True)
class Schema:
    """The table's columns with their SQL types, before its first row and when they change."""

    table: str
    columns: dict[str, str]
    key: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Row:
    """A row of a snapshot. After a `Repair`, a row to insert or replace."""

    table: str
    key: tuple[str, ...]
    row: Any


@dataclass(frozen=True, slots=True)
class SnapshotEnd:
    """The snapshot is whole."""

    table: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """A change. Each comes once, in the order of version and ordinal."""

    version: Version
    ordinal: int
    xid: int
    time: datetime
    old: Any = None
    """The row before an update or a delete, if the watch asked for it."""


@dataclass(frozen=True, slots=True)
class Insert(Event):
    table: str
    key: tuple[str, ...]
    row: Any


@dataclass(frozen=True, slots=True)
class Update(Event):
    table: str
    key: tuple[str, ...]
    row: Any


@dataclass(frozen=True, slots=True)
class Delete(Event):
    table: str
    key: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Truncate(Event):
    table: str


@dataclass(frozen=True, slots=True)
class Progress:
    """All that was asked for now equals the source. To resume, pass `cursor` as `after`."""

    version: Version
    cursor: str


@dataclass(frozen=True, slots=True)
class Alter:
    """With `patch`: for every row that you hold, drop, rename all at once, and add."""

    table: str
    version: Version
    drop: list[str]
    rename: dict[str, str]
    add: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Repair:
    """With `patch`: the `Row`s and `Remove`s up to the next progress mend your copy."""

    table: str
    reason: str
    detail: str
    missed: Literal["nothing", "updates", "anything"]
    """The events that do not come."""


@dataclass(frozen=True, slots=True)
class Remove:
    """After a `Repair`, a row to delete if you hold it."""

    table: str
    key: tuple[str, ...]


Signal: TypeAlias = (
    Resync
    | Schema
    | Row
    | SnapshotEnd
    | Insert
    | Update
    | Delete
    | Truncate
    | Progress
    | Alter
    | Repair
    | Remove
)

_CLASSES: dict[str, type[Signal]] = {
    "resync": Resync,
    "schema": Schema,
    "row": Row,
    "snapshot_end": SnapshotEnd,
    "insert": Insert,
    "update": Update,
    "delete": Delete,
    "truncate": Truncate,
    "progress": Progress,
    "alter": Alter,
    "repair": Repair,
    "remove": Remove,
}


def _signal_of(record: dict[str, Any], decoders: dict[str, Decode]) -> Signal:
    fields = {name: _field(name, value, record, decoders) for name, value in record.items()}
    return _CLASSES[fields.pop("type")](**fields)


def _field(name: str, value: Any, record: dict[str, Any], decoders: dict[str, Decode]) -> Any:
    match name:
        case "row" | "old":
            return value.decode(decoders[record["table"]])
        case "add":
            return value.decode(None)
        case "key":
            return tuple(value)
        case "columns" | "rename":
            return dict(value)
        case "version":
            return Version(value)
        case "time":
            return datetime.fromisoformat(value)
    return value
