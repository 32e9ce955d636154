"""Prints the reads a second from a view and from Redis. The `languages` benchmark runs it."""

import asyncio
import json
import sys
import time
from collections.abc import Iterator

import redis
import redis.asyncio

import watchd

MODE, WATCHD, REDIS = sys.argv[1:4]
ROWS = int(sys.argv[4])
SECONDS = float(sys.argv[5])
FRESH = watchd.within(1.0)
BATCH = 100
# A prime, so that the ids cover the table in no useful order.
STRIDE = 7919

rates: dict[str, float] = {}


def batches(name: str) -> Iterator[list[int]]:
    began = time.perf_counter()
    count = 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        # Row 1 is the one that the benchmark keeps changing.
        yield [2 + (count + at) * STRIDE % (ROWS - 1) for at in range(BATCH)]
        count += BATCH
    rates[name] = count / elapsed


def blocking() -> None:
    view = watchd.connect(WATCHD).view("t")
    for ids in batches("watchd"):
        for id in ids:
            row = view.read(FRESH).get(id)
            assert row is not None and row["n"] == id % 1000
    view.close()
    peer = redis.Redis.from_url(f"redis://{REDIS}")
    for ids in batches("redis"):
        for id in ids:
            value = peer.get(str(id))
            assert isinstance(value, bytes) and int(value) == id % 1000


async def awaiting() -> None:
    view = await (await watchd.aio.connect(WATCHD)).view("t")
    for ids in batches("watchd"):
        for id in ids:
            row = (await view.read(FRESH)).get(id)
            assert row is not None and row["n"] == id % 1000
    view.close()
    async with redis.asyncio.Redis.from_url(f"redis://{REDIS}") as peer:
        for ids in batches("redis"):
            for id in ids:
                value = await peer.get(str(id))
                assert isinstance(value, bytes) and int(value) == id % 1000


if MODE == "blocking":
    blocking()
else:
    asyncio.run(awaiting())
print(json.dumps(rates))
