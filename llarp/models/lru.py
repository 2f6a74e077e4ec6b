"""A bounded store for what the frozen backbones have computed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, ItemsView, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

_ENTRY_OVERHEAD = 1024


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V", bound=_Sized)


class LRUCache(Generic[V]):
    """Keeps the most recently used values, up to `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self.max_bytes = max_bytes
        self.nbytes = 0

    def fetch(self, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[V]]) -> list[V]:
        """One value per key. `compute` gets one position in `keys` for each distinct missing key."""
        missing = {key: position for position, key in enumerate(keys) if key not in self._values}
        if missing:
            for key, value in zip(missing, compute(list(missing.values())), strict=True):
                self._values[key] = value
                self.nbytes += value.nbytes + _ENTRY_OVERHEAD
        for key in keys:
            self._values.move_to_end(key)
        found = [self._values[key] for key in keys]
        while self.nbytes > self.max_bytes:
            self.nbytes -= self._values.popitem(last=False)[1].nbytes + _ENTRY_OVERHEAD
        return found

    def items(self) -> ItemsView[Hashable, V]:
        """The least recently used first."""
        return self._values.items()

    @contextmanager
    def left_as_it_is(self) -> Iterator[None]:
        before = dict(self._values)
        yield
        self.replace(before)

    def replace(self, values: Mapping[Hashable, V]) -> None:
        self._values = OrderedDict(values)
        self.nbytes = sum(value.nbytes + _ENTRY_OVERHEAD for value in values.values())
