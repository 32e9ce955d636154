"""Copies of PostgreSQL tables that know when they are right.

    client = watchd.connect("localhost:7400")
    users = client.view("users", indexes=["email"])
    now = users.read(watchd.LINEARIZABLE)
    now.get(42), now.find("email", "ann@example.com"), now.version

These calls block. `watchd.aio` has the same ones for asyncio.
"""

import pkgutil

from . import aio, asgi, signals
from ._blocking import Client, Group, Stream, View, connect
from ._fresh import ANY, LINEARIZABLE, POSITION_SQL, Fresh, Version, at_least, within, written
from ._member import Answer, Range, RangeChange
from ._rows import Rows
from ._selection import Selection, table, tables
from .errors import (
    BadRow,
    BadTable,
    Closed,
    Denied,
    Forked,
    InvalidRequest,
    LeaseLapsed,
    LoaderFailed,
    NeedsFix,
    NotOwner,
    Stale,
    TryAgain,
    Unavailable,
    WatchdError,
)

# Stubs that are generated from the gRPC protocol are `watchd.v1`, wherever you keep them.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "ANY",
    "LINEARIZABLE",
    "POSITION_SQL",
    "Answer",
    "BadRow",
    "BadTable",
    "Client",
    "Closed",
    "Denied",
    "Forked",
    "Fresh",
    "Group",
    "InvalidRequest",
    "LeaseLapsed",
    "LoaderFailed",
    "NeedsFix",
    "NotOwner",
    "Range",
    "RangeChange",
    "Rows",
    "Selection",
    "Stale",
    "Stream",
    "TryAgain",
    "Unavailable",
    "Version",
    "View",
    "WatchdError",
    "aio",
    "asgi",
    "at_least",
    "connect",
    "signals",
    "table",
    "tables",
    "within",
    "written",
]
