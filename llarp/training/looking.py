"""Trains the policy's sight on its own picks, with no label from outside.

A pick that fills the hand shows that the object was in reach, and the patches that then change show where.
Shapes: N picks, P patches, C features of a patch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, nll_loss

from llarp.devices import send
from llarp.policy.memory import PICK
from llarp.policy.policy import Policy
from llarp.policy.sight import Sight
from llarp.policy.vision import COLOURS
from llarp.ranks import Ranks
from llarp.training.rollout import Segment

SPEED = 16
"""Its learning rate, as a multiple of PPO's."""
_PASSES, _OBJECT_PATCHES, _OTHER_PATCHES = 6, 3, 12
_NOTICEABLE = 0.1
"""Of a patch's change in colour, in the encoder's units."""
_THE_ARM = 0.2
"""A patch that changes at more than this share of all picks shows the arm, and not the object."""


def update(
    policy: Policy,
    optimiser: torch.optim.Optimizer,
    segments: Sequence[Segment],
    rng: np.random.Generator,
    ranks: Ranks,
) -> dict[str, float]:
    """Returns `sight_loss`: the cross-entropy of the chances that the policy had given its picks."""
    if (sight := policy.sight) is None:
        return {}
    picks = policy.skill_table.of(PICK)
    tries = [
        (before, after, skill)
        for segment in segments
        for before, after, skill in zip(
            segment.span.steps, segment.trajectory.steps[segment.start + 1 :], segment.skills, strict=False
        )
        if picks[skill] and not before.holding
    ]
    chances = np.array([b.chances_A[skill] if a.holding else 1 - b.chances_A[skill] for b, a, skill in tries])
    count, surprise = np.sum(ranks.gather([len(tries), -np.log(chances.clip(1e-6)).sum().item()]), axis=0)

    lesson = None
    if tries:
        device = sight.trust.device
        lesson = _Lesson(
            torch.stack([before.frame.features for before, _, _ in tries]).float(),
            torch.stack([after.frame.features[:, -COLOURS:] for _, after, _ in tries]).float(),
            send(picks.cumsum()[[skill for _, _, skill in tries]] - 1, device),
            send(np.array([after.holding for _, after, _ in tries]), device),
        )
    for number in range(_PASSES):
        optimiser.zero_grad()
        for weight in sight.parameters():
            weight.grad = torch.zeros_like(weight)
        if lesson:
            # Trust is judged on picks that the patches have not been trained on yet.
            (lesson.naming_loss(sight, rng) + (lesson.trust_loss(sight) if number == 0 else 0)).backward()
        for weight in sight.parameters():
            assert weight.grad is not None
            ranks.add_up(weight.grad)
        optimiser.step()
    optimiser.zero_grad()
    return {"sight_loss": float(surprise / count)} if count else {}


class _Lesson:
    def __init__(self, before_NPC: Tensor, colours_after: Tensor, object_N: Tensor, worked_N: Tensor) -> None:
        self._before_NPC, self._object_N, self._worked_N = before_NPC, object_N, worked_N
        change = (before_NPC[..., -COLOURS:] - colours_after).abs().sum(dim=2) * worked_N[:, None]
        change = change * (change > _NOTICEABLE)
        change = change * ((change > 0).sum(dim=0) <= _THE_ARM * worked_N.sum())
        most, self._where = change.topk(min(_OBJECT_PATCHES, change.shape[1]))
        self._shares = most.square() / most.square().sum(dim=1, keepdim=True).clamp_min(1e-6)

    def naming_loss(self, sight: Sight, rng: np.random.Generator) -> Tensor:
        """The patches that changed are the object. Nearly all patches drawn at random are none."""
        count, patches, _ = self._before_NPC.shape
        rows = torch.arange(count, device=self._where.device)[:, None]
        named = sight.log_probabilities(self._before_NPC[rows, self._where]).transpose(1, 2)
        misses = nll_loss(named, self._object_N[:, None].expand_as(self._where), reduction="none")
        others = send(rng.integers(patches, size=(count, _OTHER_PATCHES)), rows.device)
        nothing = sight.log_probabilities(self._before_NPC[rows, others])[..., -1]
        return (misses * self._shares).sum() / self._shares.sum().clamp_min(1) - nothing.mean()

    def trust_loss(self, sight: Sight) -> Tensor:
        odds = sight(self._before_NPC).gather(1, self._object_N[:, None])[:, 0]
        return binary_cross_entropy_with_logits(odds, self._worked_N.float())
