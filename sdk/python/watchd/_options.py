"""The options of a client and of a group, as the native part takes them."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Required, TypedDict


class ClientOptions(TypedDict, total=False):
    timeout: float | timedelta
    """Seconds to wait through start-up, failover and seeding with no headway. The default is 30."""
    read_timeout: float | timedelta
    """Seconds that a read may wait to be proved fresh. The default is 5."""
    tls_ca: str | os.PathLike[str]
    """Use TLS, and trust the authorities in this PEM file. The default is WATCHD_TLS_CA."""
    token: str
    """A token's secret, or "file:" and the path of one. The default is WATCHD_TOKEN."""
    routes: Mapping[str, str]
    """For some of the cluster's addresses, the one to dial instead, as behind a tunnel."""


class GroupOptions(TypedDict, total=False):
    advertise: Required[str]
    """The HOST:PORT at which other members reach this process, and no other."""
    shard_by: str
    """The column that is the shard key. The default is the first of the tables' keys."""
    shard_columns: int
    """How many leading key columns make the shard key."""
    capacity: int
    """The bytes that this member may hold. The default is no limit, or 64 MiB for look-aside."""


def check_names(options: Mapping[str, object], known: type) -> None:
    """A misspelt `where` would otherwise select every row."""
    for name in options.keys() - known.__annotations__.keys():
        raise TypeError(f"there is no option {name!r}: use {', '.join(known.__annotations__)}")


def to_json(options: object) -> str:
    return json.dumps(options, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"an option cannot be of type {type(value).__name__}")


def of_client(endpoints: str | Sequence[str] | None, options: ClientOptions) -> str:
    check_names(options, ClientOptions)
    listed = endpoints if endpoints is None or isinstance(endpoints, str) else ",".join(endpoints)
    return to_json({**options, "endpoints": listed, "routes": dict(options.get("routes", {}))})


def of_group(
    name: str, tables: list[Any], options: GroupOptions, *, look_aside: bool, has_loader: bool
) -> str:
    check_names(options, GroupOptions)
    kind = {"look_aside": look_aside, "has_loader": has_loader}
    return to_json({"name": name, "tables": tables, **kind, **options})
