"""One unbroken `watchd watch` in the client's pod, whose every line is judged."""

import json
import threading
import time

from bank import Bank
from namespace import Namespace
from verdict import Failure, wait_for

CLIENT = ["exec", "client", "--", "watchd"]
TOKEN = "--token=file:/etc/watchd/token"


class Consumer:
    def __init__(self, namespace: Namespace) -> None:
        self.bank = Bank()
        self.progress_lines = 0
        self._failure: Exception | None = None
        self._advanced_at = time.monotonic()
        self._pause_max = 0.0
        # The test judges pauses itself.
        watch = ["watch", "accounts", "counter", TOKEN, "--timeout=1h"]
        self._watch = namespace.spawn("consumer", *CLIENT, *watch)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._watch.stdout
        try:
            for text in self._watch.stdout:
                self._take(text)
            raise Failure("the watch ended: see consumer.log")
        except Exception as failure:
            self._failure = failure

    def _take(self, text: str) -> None:
        line, before = json.loads(text), self.bank.transfers
        self.bank.apply(line)
        self.progress_lines += line["type"] == "progress"
        if self.bank.transfers > before:
            now = time.monotonic()
            self._pause_max = max(self._pause_max, now - self._advanced_at)
            self._advanced_at = now

    def reach(self, transfers: int) -> None:
        """Waits until the copy has these transfers, and raises what the checker has found."""

        def is_there() -> bool:
            if self._failure:
                raise self._failure
            return self.bank.transfers >= transfers

        wait_for(f"the consumer to have {transfers} transfers", is_there, seconds=120)

    def take_longest_pause(self) -> float:
        """The longest that it saw no new transfer, since the last call."""
        longest, self._pause_max = self._pause_max, 0.0
        return longest
