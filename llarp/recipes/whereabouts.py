"""Whereabouts: where the thing in the hand has been left before, by the episode's own skills.

After `pick apple`, `place sofa` and `pick apple`, every skill with the argument `sofa` is marked. So a second
guess at the apple's place can go somewhere new. The tied decoder gets that mark, and takes left_discount off
the logit of a thing that has been put down.

Shapes: N steps, A skills, L times that a thing was left.
"""

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device
from llarp.models.attention import Integers
from llarp.policy.decoders.groups import numbered
from llarp.policy.decoders.naming import Naming
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import Steps
from llarp.recipes.hand import filled_by
from llarp.recipes.settings import Settings

LEFT_THERE = "left_there"
"""The column NA: the thing that is held has been left at this skill's argument."""
WAS_LEFT = "was_left"
"""The column NA: the thing that this skill takes has been left somewhere."""
_LEFT = "whereabouts.left"
"""In an episode's state, L2: a thing, and the first skill with the argument at which it was left."""
_HELD = "whereabouts.held"
"""Likewise: the thing that was held a step ago, or -1."""
_NOTHING_L2 = np.zeros((0, 2), np.int64)


class Whereabouts(Feature):
    """It has no `begin`, so what it knows outlasts a change of instruction."""

    skill_features = 1

    def __init__(self, policy: PolicyDescription, settings: Settings) -> None:
        super().__init__()
        self._discount = settings.tied.left_discount
        self._arguments = [argument for _, argument in policy.skills]
        self._place_A = numbered(self._arguments).numpy()

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        was_left_NA, is_place_NA = np.zeros((2, len(spans), len(self._place_A)), bool)
        for step, trajectory in enumerate(spans.trajectories):
            thing_L, place_L = self._updated(trajectory).T
            was_left_NA[step, thing_L] = True
            if (held := filled_by(trajectory)) is not None:
                is_place_NA[step, place_L[thing_L == held]] = True
        device = spans.steps["holding"].device
        left_there_NA = is_place_NA.take(self._place_A, axis=1)
        return {WAS_LEFT: to_device(was_left_NA, device), LEFT_THERE: to_device(left_there_NA, device)}

    def by_skill(self, steps: Steps, logits_NA: Tensor) -> Tensor:
        return steps[LEFT_THERE][..., None].float()

    def name_logits(self, logits_N2A: Tensor, naming: Naming, steps: Steps) -> Tensor:
        first_NA, last_NA = logits_N2A.unbind(1)
        return torch.stack([first_NA - self._discount * steps[WAS_LEFT], last_NA], dim=1)

    def _updated(self, trajectory: Trajectory) -> Integers:
        state = trajectory.state
        left_L2 = state.get(_LEFT, _NOTHING_L2)
        held_before = int(state.get(_HELD, -1))
        filler = filled_by(trajectory)
        held = -1 if filler is None else filler
        if held_before not in (-1, held) and self._arguments[trajectory.last_skill]:
            left_L2 = np.unique([*left_L2, (held_before, self._place_A[trajectory.last_skill])], axis=0)
        state[_LEFT] = left_L2
        state[_HELD] = np.array(held)
        return left_L2
