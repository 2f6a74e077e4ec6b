"""Episodes as the policy has seen them, and batches of their steps.

Shapes: B spans, N steps in them all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llarp.common.devices import to_device
from llarp.models.attention import Integers, ragged
from llarp.policy.instruction import Instruction
from llarp.policy.layout import Choice, Line
from llarp.policy.steps import Slots, Steps


@dataclass(eq=False)
class Trajectory:
    text: str
    instruction: Instruction
    slots: Slots
    state: dict[str, NDArray[Any]] = field(default_factory=dict)
    """What extensions keep through the episode. It is saved in checkpoints."""
    lines: list[Line] = field(default_factory=list)
    """The words of each step, unless the layout is plain."""
    forgotten: int = 0
    """The steps of a long episode that came before its first slot."""
    last_skill: int = -1
    holding: bool = False
    """Both are of the step that is being observed. Reading its columns would wait for the GPU."""
    training_seed: int | None = None
    """Only an episode of training has one."""

    def training_rng(self, purpose: str) -> np.random.Generator | None:
        """For what is to vary between the episodes of training. The same purpose gets the same draws."""
        if self.training_seed is None:
            return None
        return np.random.default_rng([self.training_seed, *purpose.encode()])


class Spans:
    """What decoders, extensions and objectives get: a batch of steps, as tensors.

    A span is the steps `start` to `stop` of one trajectory. Its earlier steps are their context.
    """

    def __init__(self, trajectories: Sequence[Trajectory], start_B: Integers, stop_B: Integers) -> None:
        self.trajectories = trajectories
        self.start_B = start_B
        self.stop_B = stop_B
        self.instructions = [trajectory.instruction for trajectory in trajectories]
        self._device = self.instructions[0].hidden_TD.device

    @classmethod
    def latest(cls, trajectories: Sequence[Trajectory]) -> "Spans":
        stop_B = np.array([len(trajectory.slots) for trajectory in trajectories])
        return cls(trajectories, stop_B - 1, stop_B)

    @cached_property
    def steps(self) -> Steps:
        if (self.stop_B - self.start_B == 1).all():
            # As at every step of acting.
            bounds = zip(self.trajectories, self.start_B.tolist(), strict=True)
            return self._at([[trajectory.slots[start] for trajectory, start in bounds]])
        return self._between(self.start_B, self.stop_B)

    @cached_property
    def context(self) -> Steps:
        """All steps from each episode's start to its span's end."""
        return self._between(0 * self.start_B, self.stop_B)

    @cached_property
    def preceding(self) -> Steps:
        """The step before each of `steps`. For an episode's first, it is that step again."""
        bounds = zip(self.trajectories, self.start_B, self.stop_B, strict=True)
        return self._at((t.slots[:1] + t.slots)[start:stop] for t, start, stop in bounds)

    @cached_property
    def following(self) -> Steps:
        """The step after each of `steps`. Where there is none (`is_followed_N`), it is that step again."""
        bounds = zip(self.trajectories, self.start_B + 1, self.stop_B + 1, strict=True)
        return self._at((t.slots + t.slots[-1:])[start:stop] for t, start, stop in bounds)

    @cached_property
    def is_followed_N(self) -> Tensor:
        span_N, offset_N = ragged(self.stop_B - self.start_B)
        left_B = np.array([len(trajectory.slots) for trajectory in self.trajectories]) - self.start_B
        return to_device(offset_N + 1 < left_B[span_N], self._device)

    @cached_property
    def span_N(self) -> Tensor:
        """Which span each of `steps` is in."""
        return to_device(ragged(self.stop_B - self.start_B)[0], self._device)

    @cached_property
    def in_context_N(self) -> Tensor:
        """Where each of `steps` is in `context`."""
        span_C, step_C = ragged(self.stop_B)
        return to_device(np.flatnonzero(step_C >= self.start_B[span_C]), self._device)

    @cached_property
    def pooled_ND(self) -> Tensor:
        """The pooled embedding of each step's instruction."""
        # Unlike plain indexing, index_select adds up its gradients in a fixed order.
        return torch.stack([one.pooled_D for one in self.instructions]).index_select(0, self.span_N)

    @property
    def lines(self) -> list[Line]:
        """The words of each of `steps`."""
        bounds = zip(self.trajectories, self.start_B, self.stop_B, strict=True)
        return [line for trajectory, start, stop in bounds for line in trajectory.lines[start:stop]]

    @cached_property
    def choices(self) -> list[Choice]:
        """Where the answers that `steps` have been given chose a token, if they are spelled."""
        return [Choice(step, *choice) for step, line in enumerate(self.lines) for choice in line.choices]

    def since(self, first_B: Integers) -> Steps:
        """All steps from each episode's step `first_B` to its span's end."""
        if not first_B.any():
            return self.context
        return self.steps if (first_B == self.start_B).all() else self._between(first_B, self.stop_B)

    def with_instructions(self, instructions: Sequence[Instruction]) -> "Spans":
        """The same steps with their instructions prefilled again. The trajectories stay as they are."""
        pairs = zip(self.trajectories, instructions, strict=True)
        spans = Spans([replace(t, instruction=new) for t, new in pairs], self.start_B, self.stop_B)
        spans.steps = self.steps
        return spans

    def __len__(self) -> int:
        return len(self.trajectories)

    def _between(self, start_B: Integers, stop_B: Integers) -> Steps:
        bounds = zip(self.trajectories, start_B.tolist(), stop_B.tolist(), strict=True)
        return self._at(trajectory.slots[start:stop] for trajectory, start, stop in bounds)

    def _at(self, slots: Iterable[list[int]]) -> Steps:
        slot_N = to_device(np.fromiter(chain.from_iterable(slots), np.int64), self._device)
        return Steps(self.trajectories[0].slots.store, slot_N)
