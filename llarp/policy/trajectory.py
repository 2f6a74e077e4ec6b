"""All that a policy knows of an episode: the instruction, the frames, its own skills and its hand."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llarp.policy.language import Instruction
from llarp.policy.memory import Floats, Memory
from llarp.policy.vision import Frame


class Step(NamedTuple):
    frame: Frame
    holding: bool
    previous_skill: int
    """-1 on an episode's first step."""
    chances_A: Floats
    """Of each pick working, as the policy's sight judged at the time. The rest is `Memory.recall`'s."""
    marks_AM: Floats
    advice_A: Floats
    matters_A: Floats


@dataclass
class Trajectory:
    text: str
    instruction: Instruction
    memory: Memory
    steps: list[Step] = field(default_factory=list)

    def append(self, frame: Frame, holding: bool, previous_skill: int, chances_A: Floats) -> None:
        if self.steps:
            self.memory.note(previous_skill, self.steps[-1].holding, holding)
        previous = previous_skill if self.steps else -1
        self.steps.append(Step(frame, holding, previous, chances_A, *self.memory.recall(chances_A)))

    def snapshot(self) -> tuple[dict[str, Any], Tensor]:
        """JSON values and features, from which `Actor.restore` makes this trajectory again."""
        steps = [(s.frame.digest, s.holding, s.previous_skill, s.chances_A.tolist()) for s in self.steps]
        record = {
            "text": self.text,
            "batch": self.instruction.batch,
            "named": self.memory.named_A.tolist(),
            "steps": steps,
        }
        return record, torch.stack([step.frame.features for step in self.steps])


class Span(NamedTuple):
    """The steps `start` to `stop` of a trajectory. The earlier ones are their context."""

    trajectory: Trajectory
    start: int
    stop: int

    @property
    def steps(self) -> Sequence[Step]:
        return self.trajectory.steps[self.start : self.stop]

    def with_instruction(self, instruction: Instruction) -> "Span":
        """The same steps under a fresh reading of the instruction. The trajectory is left as it is."""
        return self._replace(trajectory=replace(self.trajectory, instruction=instruction))
