"""A member with a bug that the harness must find: it gives an answer again for half a second."""

import time
from typing import Any

from member import Cache, Group, serve

import watchd

TIME_TO_LIVE_NS = 500_000_000


class MemoizingCache(Cache):
    def __init__(self) -> None:
        self.answers: dict[tuple[Group, int], dict[str, Any]] = {}

    def read(self, group: Group, key: int, fresh: watchd.Fresh) -> dict[str, Any]:
        now = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        known = self.answers.get((group, key))
        if known is not None and now - known["served"] < TIME_TO_LIVE_NS:
            return {**known, "served": now}
        answer = self.answers[group, key] = super().read(group, key, fresh)
        return answer


if __name__ == "__main__":
    serve(MemoizingCache())
