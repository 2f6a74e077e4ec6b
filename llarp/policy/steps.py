"""Where steps are kept: one preallocated tensor for each column, with a slot for each step.

The core's columns are a frame's `features`, `holding`, and `previous_skill` (-1 at an episode's
start), and those below where an environment has them. Extensions add their own.
Shapes: N steps.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FORBIDDEN = "forbidden"
VECTOR = "vector"
PREVIOUS_ACTION = "previous_action"
TEXT_SUMMARY = "text_summary"
MORE_FEATURES = "more_features"
"""Those of the cameras after the first."""


class StepStore:
    """Memory only. A slot is free again once no trajectory holds it."""

    def __init__(self) -> None:
        self.columns: dict[str, Tensor] = {}
        self.free: list[int] = []
        self._capacity = 0
        self._sharers: Counter[int] = Counter()
        """How many trajectories hold a slot besides the first."""

    def reserve(self, count: int) -> None:
        """Make sure that so many slots are free. Those in use keep their numbers."""
        if (short := count - len(self.free)) > 0:
            before = self._capacity
            self._capacity = self._capacity + max(short, self._capacity // 2)
            self.free[:0] = reversed(range(before, self._capacity))
            for name, old in self.columns.items():
                self.columns[name] = self._allocated(old)
                self.columns[name][:before] = old

    def claim(self, count: int) -> list[int]:
        self.reserve(count)
        return [self.free.pop() for _ in range(count)]

    def share(self, slots: Sequence[int]) -> None:
        self._sharers.update(slots)

    def release(self, slots: Sequence[int]) -> None:
        shared = self._sharers.keys() & slots
        self.free += [slot for slot in slots if slot not in shared] if shared else slots
        for slot in shared:
            self._sharers[slot] -= 1
            if not self._sharers[slot]:
                del self._sharers[slot]

    def write(self, name: str, slot_N: Tensor, column: Tensor) -> None:
        if name not in self.columns:
            self.columns[name] = self._allocated(column)
        self.columns[name].index_copy_(0, slot_N, column)

    @torch.inference_mode(False)
    def _allocated(self, like: Tensor) -> Tensor:
        """A tensor from inference mode could never be written to outside it."""
        column = like.new_empty(self._capacity, *like.shape[1:])
        # Steps from before the first mask have nothing forbidden.
        return column.zero_() if column.dtype == torch.bool else column


class Slots(list[int]):
    """Those of one trajectory's steps, in order."""

    def __init__(self, store: StepStore) -> None:
        super().__init__()
        self.store = store

    def __del__(self) -> None:
        self.store.release(self)

    def shared_from(self, start: int) -> "Slots":
        """Copies would take the square of an episode whose instruction keeps changing."""
        other = Slots(self.store)
        other += self[start:]
        self.store.share(other)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Slots":
        """An episode that is copied without its policy stays in the same store."""
        if (store := memo.get(id(self.store), self.store)) is self.store:
            return self.shared_from(0)
        other = Slots(store)
        other += self
        return other


class Steps(dict[str, Tensor]):
    """Some steps, by column. A column is gathered from the store when it is first read."""

    def __init__(self, store: StepStore, slot_N: Tensor) -> None:
        super().__init__()
        self._store = store
        self._slot_N = slot_N
        self.count = len(slot_N)

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._store.columns[name].index_select(0, self._slot_N)
        return self[name]

    def has(self, name: str) -> bool:
        return name in self._store.columns

    def part(self, name: str, step_K: Tensor, *index: Tensor | slice) -> Tensor:
        """`self[name][step_K, *index]`, without gathering the rest of a large column."""
        return self._store.columns[name][(self._slot_N[step_K], *index)]

    def write(self, columns: Mapping[str, Tensor]) -> None:
        for name, column in columns.items():
            self._store.write(name, self._slot_N, column)
        self.update(columns)

    def where(self, chosen_N: Tensor) -> "Steps":
        some = Steps(self._store, self._slot_N[chosen_N])
        some.update((name, column[chosen_N]) for name, column in self.items())
        return some
