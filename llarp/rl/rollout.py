"""One rank's experience between two updates. Shapes: T time, B environments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llarp.common.devices import to_device
from llarp.models.attention import Integers, ragged
from llarp.policy.spans import Spans, Trajectory


@dataclass
class Segment:
    """The part of one episode that falls inside a rollout: `length` steps from its step `start`."""

    trajectory: Trajectory
    start: int
    row: int
    time: int
    length: int = 0


class Finished(NamedTuple):
    family: str
    success: bool | None
    """None for a task that is scored by its return."""
    steps: int
    reward: float
    efficiency: float
    was_demonstrated: bool
    """Whether the expert took any of its steps."""


class Rollout:
    """Its `columns` are tensors TB on the policy's device:

    - `acted` is 1 at a step. Each row has its own time, which skips one place after an episode's end, and
      there it is 0, as it is after the row's last step. `terminated` and `valid` are 0 or 1 as well.
    - `task` is its place among several environments in `env`, and otherwise 0.
    - `skill`, `log_probability`, `reward` and `value`. There is one more time of values than of steps, and
      whatever a step led to has its value at the next time, even if the episode was cut short there.
    """

    def __init__(self, length: int, rows: int, device: torch.device, action_width: int = 0) -> None:
        """With an `action_width`, each `skill` is so many numbers."""
        self.length = length
        self.rows = rows
        self.device = device
        names = "acted", "terminated", "valid", "task", "reward", "log_probability", "value"
        self.columns = {name: torch.zeros(length + 1, rows, device=device) for name in names}
        self.columns["skill"] = torch.zeros(length + 1, rows, dtype=torch.int64, device=device)
        if action_width:
            self.columns["skill"] = torch.zeros(length + 1, rows, action_width, device=device)
        self.segments: list[Segment] = []
        self.finished: list[Finished] = []
        self.steps = self.invalid = 0
        self.numbers: dict[str, list[float]] = {}
        """For each number in the environment's `info`, its sum over the steps, and how many had it."""
        self._noted: dict[str, list[tuple[Integers, Integers, Any]]] = {}

    def note(self, time_R: Integers, row_R: Integers, **columns: Tensor | NDArray[Any]) -> None:
        """They are in the columns once it is closed. Writing them at every step would keep a GPU waiting."""
        for name, entries_R in columns.items():
            self._noted.setdefault(name, []).append((time_R, row_R, entries_R))

    def close(self) -> None:
        """It becomes as long as its segments need."""
        self.length = max(segment.time + segment.length for segment in self.segments)
        for name, empty in self.columns.items():
            self.columns[name] = empty.new_zeros(self.length + 2, *empty.shape[1:])
        for name, noted in self._noted.items():
            times, rows, entries = zip(*noted, strict=True)
            time_N, row_N = to_device(np.stack([np.concatenate(times), np.concatenate(rows)]), self.device)
            if isinstance(entries[0], Tensor):
                entries_N = torch.cat(entries)
            else:
                entries_N = to_device(np.concatenate(entries, dtype=np.float32), self.device)
            self.columns[name][time_N, row_N] = entries_N
        # The one place more was for an episode that had only just started.
        self.columns = {name: column[:-1] for name, column in self.columns.items()}
        self._noted = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def spans(self, segments: Sequence[Segment]) -> Spans:
        """Their `steps` also have this rollout's columns."""
        start, row, time, length = np.array([(s.start, s.row, s.time, s.length) for s in segments]).T
        spans = Spans([segment.trajectory for segment in segments], start, start + length)
        segment_N, offset_N = ragged(length)
        time_N, row_N = to_device(np.stack([time[segment_N] + offset_N, row[segment_N]]), self.device)
        spans.steps.update((name, column[time_N, row_N]) for name, column in self.columns.items())
        return spans
