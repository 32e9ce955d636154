"""What the blocking and the asyncio classes share: the calls that never wait."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from . import _native
from ._options import to_json
from ._selection import Selection, selection_of
from .signals import Signal, _signal_of

T_co = TypeVar("T_co", covariant=True)


class Closing:
    """Closed by `close`, at the end of a `with`, or when it is collected."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class BaseClient(Closing):
    def __init__(self, client: _native.Client) -> None:
        self._client = client

    def metrics(self) -> str:
        """This client's metrics, in Prometheus's text format."""
        return self._client.metrics()

    def close(self) -> None:
        """Closes its views and watches too. Its groups stop as in a crash, so leave them first."""
        self._client.close()

    def _watch(
        self, what: Selection[Any] | str, after: str | None, patch: bool, old: bool
    ) -> tuple[_native.Stream, Callable[[Any], Signal]]:
        selection = selection_of(what)
        options = {"tables": selection._options, "after": after, "patch": patch, "old": old}
        names = [described["name"] for described in selection._options]
        decoders = dict(zip(names, selection._decoders, strict=True))
        return self._client.watch(to_json(options)), partial(_signal_of, decoders=decoders)


class BaseView(Closing, Generic[T_co]):
    def __init__(self, view: _native.View, selection: Selection[T_co]) -> None:
        self._view = view
        self._selection = selection
        # A version and its rows, which are given again while the view stays there.
        self._latest: tuple[str, T_co] | None = None

    def close(self) -> None:
        """Stops following the source. Rows that were read stay usable."""
        self._latest = None
        self._view.close()

    def _keep(self, snapshot: list[Any]) -> T_co:
        version, *held = snapshot
        latest = self._latest = (version, self._selection._wrap(version, held))
        return latest[1]


class BaseStream(Closing, Generic[T_co]):
    def __init__(self, stream: _native.Stream, convert: Callable[[Any], T_co]) -> None:
        self._stream = stream
        self._convert = convert
        self._is_closed = False
        # An item that cannot be converted stays here, so that no later progress passes over it.
        self._item: Any = None

    def close(self) -> None:
        """Ends the iteration, even one that is waiting."""
        self._is_closed = True
        self._stream.close()

    def _take(self) -> T_co:
        converted = self._convert(self._item)
        self._item = None
        return converted
