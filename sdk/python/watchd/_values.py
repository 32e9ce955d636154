"""Python's values as PostgreSQL's text, and back."""

import json
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, TypeAlias
from uuid import UUID

from .errors import InvalidRequest

Value: TypeAlias = str | int | float | Decimal | UUID | date | time | bytes | Enum
Key: TypeAlias = Value | tuple[Value, ...]


# Python has no infinite times, so its least and greatest stand for them.
_NAIVE = {"-infinity": datetime.min.replace(), "infinity": datetime.max.replace()}
_DATES = {text: value.date() for text, value in _NAIVE.items()}
_AWARE = {text: value.replace(tzinfo=UTC) for text, value in _NAIVE.items()}
# By identity, since 9999-12-31 is also a date that tables really have.
_INFINITIES = {id(value): text for kind in (_DATES, _NAIVE, _AWARE) for text, value in kind.items()}


def _with_infinities(
    parse: Callable[[str], date], infinities: Mapping[str, date]
) -> Callable[[str], date]:
    return lambda text: infinities.get(text) or parse(text)


# The native part reads the other kinds itself.
PARSERS: dict[str, Callable[[str], Any]] = {
    "KIND_NUMERIC": Decimal,
    "KIND_UUID": UUID,
    "KIND_JSON": json.loads,
    "KIND_DATE": _with_infinities(date.fromisoformat, _DATES),
    "KIND_TIME": time.fromisoformat,
    "KIND_TIMESTAMP": _with_infinities(datetime.fromisoformat, _NAIVE),
    "KIND_TIMESTAMPTZ": _with_infinities(datetime.fromisoformat, _AWARE),
}


def text_of(value: Value) -> str:
    if type(value) is int or type(value) is str:
        return str(value)
    match value:
        case Enum():
            return text_of(value.value)
        case bool():
            return "true" if value else "false"
        case bytes():
            return "\\x" + value.hex()
        case date() if id(value) in _INFINITIES:
            return _INFINITIES[id(value)]
        case date() | time():
            return value.isoformat()
        case str() | int() | float() | Decimal() | UUID():
            return str(value)
    raise InvalidRequest(f"a key or a column's value cannot be of type {type(value).__name__}")


def key_of(key: Key) -> list[str]:
    return [text_of(value) for value in key] if isinstance(key, tuple) else [text_of(key)]
