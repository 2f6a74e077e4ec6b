"""Where steps are kept: one preallocated tensor for each column, with a slot for each step.

The core's columns are a frame's `features`, `holding`, and `previous_skill` (-1 at an episode's
start), with action masks `forbidden`, and for the MLP adapter `pooled features`. Extensions add their own.
Shapes: N steps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device


class StepStore:
    """Memory only. A slot belongs to a trajectory, and is free again once nothing refers to that."""

    def __init__(self) -> None:
        self.columns: dict[str, Tensor] = {}
        self.free: list[int] = []
        self._capacity = 0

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
        self.store.free += self

    def copy_from(self, start: int) -> "Slots":
        """New slots with the same steps."""
        other = Slots(self.store)
        other += self.store.claim(len(self) - start)
        for column in self.store.columns.values():
            new_N, old_N = to_device(np.array([other, self[start:]], np.int64), column.device)
            column.index_copy_(0, new_N, column.index_select(0, old_N))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Slots":
        """An episode that is copied without its policy gets slots of its own in the same store."""
        if (store := memo.get(id(self.store), self.store)) is self.store:
            return self.copy_from(0)
        other = Slots(store)
        other += self
        return other


class Steps(dict[str, Tensor]):
    """Some steps, by column. A column is gathered from the store when it is first read."""

    def __init__(self, store: StepStore, slot_N: Tensor) -> None:
        super().__init__()
        self._store = store
        self._slot_N = slot_N

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._store.columns[name].index_select(0, self._slot_N)
        return self[name]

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
