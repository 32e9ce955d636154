"""How the test fails, and how it waits."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Failure(Exception):
    """Something that must hold did not."""


class CommandError(Failure):
    """A command exited with an error. While waiting, that only means 'not yet'."""

    def __init__(self, what: str, stderr: str) -> None:
        super().__init__(f"{what} failed: {stderr}")
        self.stderr = stderr


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def wait_for(what: str, attempt: Callable[[], T | None], seconds: float = 300) -> T:
    """Returns the first true result of `attempt`."""
    deadline = time.monotonic() + seconds
    while True:
        last_error = ""
        try:
            if result := attempt():
                return result
        except CommandError as error:
            last_error = f": {error}"
        require(time.monotonic() < deadline, f"waited {seconds} s for {what}{last_error}")
        time.sleep(0.5)
