"""Keeps a copy of one table, and prints it whenever it is complete at a new version.

Usage: follow.py TABLE HOST:PORT...
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator

import grpc

from watchd.v1.gateway_pb2 import GatewayServiceWatchRequest, Selection, Signal
from watchd.v1.gateway_pb2_grpc import GatewayServiceStub

Rows = dict[tuple[str, ...], dict[str, object]]

TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
# A node that hangs is noticed by these pings.
OPTIONS = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]


def apply(rows: Rows, signals: list[Signal]) -> None:
    # No signal has both a `row` and an `add`.
    pieces = b""
    for signal in signals:
        if signal.type == Signal.TYPE_PIECE:
            pieces += signal.row + signal.add
        elif signal.type in (Signal.TYPE_ROW, Signal.TYPE_INSERT, Signal.TYPE_UPDATE):
            rows[tuple(signal.key)], pieces = json.loads(pieces + signal.row), b""
        elif signal.type == Signal.TYPE_DELETE:
            # In a repair, the row may be absent.
            rows.pop(tuple(signal.key), None)
        elif signal.type == Signal.TYPE_ALTER:
            added, pieces = json.loads(pieces + signal.add), b""
            for key, row in rows.items():
                kept = (name for name in row if name not in signal.drop)
                rows[key] = {signal.rename.get(name, name): row[name] for name in kept} | added
        elif signal.type == Signal.TYPE_TRUNCATE:
            rows.clear()
        elif signal.type == Signal.TYPE_SCHEMA:
            nulls = dict.fromkeys(column.name for column in signal.columns)
            rows.update({key: nulls | row for key, row in rows.items()})
        elif signal.type == Signal.TYPE_RESYNC:
            print("resync:", signal.reason, file=sys.stderr)
            rows.clear()


def follow(table: str, nodes: list[str]) -> Iterator[tuple[str, Rows]]:
    """Yields each version, with the rows that the source held at it."""
    rows: Rows = {}
    request = GatewayServiceWatchRequest(selections=[Selection(table=table)], patch=True)
    for node in itertools.cycle(nodes):
        # What comes after the last progress is sent again, so it must not outlive its stream.
        staged: list[Signal] = []
        try:
            with grpc.insecure_channel(node, OPTIONS) as channel:
                for message in GatewayServiceStub(channel).Watch(request):
                    for signal in message.signals:
                        staged.append(signal)
                        if signal.type == Signal.TYPE_PROGRESS:
                            apply(rows, staged)
                            request.after, staged = signal.cursor, []
                            yield signal.version, rows
        except grpc.RpcError as error:
            if error.code() not in TRANSIENT:
                raise
            print(f"{node}: {error.details()}", file=sys.stderr)
        time.sleep(0.2)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for version, rows in follow(sys.argv[1], sys.argv[2:]):
        print(json.dumps({"version": version, "rows": list(rows.values())}), flush=True)
