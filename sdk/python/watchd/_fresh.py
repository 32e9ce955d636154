"""Versions, and how fresh a read must be."""

import re
from datetime import timedelta

from ._native import Fresh as Fresh
from .errors import InvalidRequest

ANY = Fresh._parse("any")
"""Whatever version is held. It is consistent, and may be old."""

LINEARIZABLE = Fresh._parse("linearizable")
"""Every commit that was visible when the read began."""

POSITION_SQL = (
    "SELECT pg_current_wal_insert_lsn() || '@' || extract(epoch FROM pg_postmaster_start_time())"
)
"""Run it after your COMMIT, on the same connection, and pass its answer to `written`."""

_VERSION = re.compile(r"[\s\ufeff]*([0-9a-f]{1,16})-([0-9a-f]{16})\s*", re.IGNORECASE)


class Version:
    """The source's state after some commit. Store it and send it as its `str`.

    Versions of different histories, as from before and after a restore, are not ordered: every
    comparison of them is false.
    """

    __slots__ = ("_history", "_lsn")

    def __init__(self, text: str) -> None:
        parts = _VERSION.fullmatch(text)
        if parts is None:
            raise InvalidRequest(f"{text!r} is not a version: pass the text of an answer's version")
        self._history = int(parts[1], 16)
        self._lsn = int(parts[2], 16)

    def __str__(self) -> str:
        return f"{self._history:x}-{self._lsn:016x}"

    def __repr__(self) -> str:
        return f"Version('{self}')"

    def __hash__(self) -> int:
        return hash((self._history, self._lsn))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Version) and self <= other <= self

    def __le__(self, other: "Version") -> bool:
        if not isinstance(other, Version):
            return NotImplemented
        return self._history == other._history and self._lsn <= other._lsn

    def __lt__(self, other: "Version") -> bool:
        return self <= other and self._lsn != other._lsn


def within(age: float | timedelta) -> Fresh:
    """Every commit that was visible this many seconds before the read began."""
    return Fresh._within(age.total_seconds() if isinstance(age, timedelta) else age)


def at_least(version: Version | str) -> Fresh:
    """This version or a later one."""
    # The text may come from a request, and must not be able to say "any".
    return Fresh._parse(str(version if isinstance(version, Version) else Version(version)))


def written(position: str) -> Fresh:
    """Your own commit, after which `POSITION_SQL` gave this position."""
    if "/" not in position:
        raise InvalidRequest(f"that is not a log position: after your COMMIT, run {POSITION_SQL}")
    return Fresh._parse(position)
