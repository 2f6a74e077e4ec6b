"""Trains the policy's sight on its own picks, with no label from outside.

A pick that fills the hand shows that the object was in reach, and the patches that then change show where it
was. A pick that fails shows that the patch most like the object was something else.
Shapes: N picks, P patches, C features of a patch, E examples, O objects, L labels (the objects, then none).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from llarp.policy.memory import PICK
from llarp.policy.policy import Policy
from llarp.policy.sight import Sight
from llarp.policy.vision import COLOURS
from llarp.ranks import Ranks
from llarp.training.rollout import Segment

SPEED = 8
"""Its learning rate, as a multiple of PPO's."""
_PASSES, _BATCH, _MOST_EXAMPLES = 16, 512, 60_000
_OBJECT_PATCHES, _RANDOM_PATCHES = 3, 3
_NOTICEABLE = 0.1
"""Of a patch's change in colour, in the encoder's units."""
_THE_ARM = 0.2
"""A patch that changes at more than this share of all picks shows the arm, and not the object."""


class _Picks(NamedTuple):
    before_NPC: Tensor
    colours_after: Tensor
    object_N: Tensor
    worked_N: Tensor


class Looking:
    """Keeps the newest examples: each a patch, and the labels that it may have."""

    def __init__(self, policy: Policy, sight: Sight, optimiser: torch.optim.Optimizer, ranks: Ranks) -> None:
        self._sight, self._optimiser, self._ranks = sight, optimiser, ranks
        self._is_pick = policy.skill_table.of(PICK)
        self._patches_EC = sight.moments_2C.new_zeros(0, sight.moments_2C.shape[1])
        self._labels_EL = sight.moments_2C.new_zeros(0, len(sight.trust_O) + 1, dtype=torch.bool)
        self.inherited_O = torch.zeros_like(sight.examples_O)
        """The examples that an earlier run has already taught it with."""

    def update(self, segments: Sequence[Segment], rng: np.random.Generator) -> dict[str, float]:
        """Returns `sight_loss`: the cross-entropy of the chances that it gave this rollout's picks."""
        sight, picks = self._sight, self._picks(segments)
        with torch.no_grad():
            # Trust is judged by these scores, which come from before the picks are learned from.
            best_NO, where_NO = sight.log_probabilities(picks.before_NPC)[..., :-1].max(dim=1)
            tally = [len(best_NO), self._trust_loss(picks, best_NO).item()]
            self._keep_examples(picks, where_NO.gather(1, picks.object_N[:, None])[:, 0], rng)
            self._measure()
        count, surprise = np.sum(self._ranks.gather(tally), axis=0).tolist()

        weights = list(sight.parameters())
        for number in range(_PASSES):
            loss = self._naming_loss(rng)
            if number == 0:
                loss = loss + self._trust_loss(picks, best_NO) / max(count, 1)
            gradients = torch.cat(
                [g.flatten() for g in torch.autograd.grad(loss, weights, materialize_grads=True)]
            )
            self._ranks.add_up(gradients)
            self._optimiser.zero_grad()
            for weight, gradient in zip(weights, gradients.split([w.numel() for w in weights]), strict=True):
                weight.grad = gradient.view_as(weight)
            self._optimiser.step()
        self._optimiser.zero_grad()
        return {"sight_loss": surprise / count} if count else {}

    def snapshot(self) -> dict[str, Tensor]:
        return {"patches": self._patches_EC, "labels": self._labels_EL}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        device = self._patches_EC.device
        self._patches_EC, self._labels_EL = tensors["patches"].to(device), tensors["labels"].to(device)

    def _picks(self, segments: Sequence[Segment]) -> _Picks:
        """Those made with an empty hand."""
        tries = [
            (before.frame.features, after.frame.features[:, -COLOURS:], skill, after.holding)
            for s in segments
            for before, after, skill in zip(
                s.span.steps, s.trajectory.steps[s.start + 1 :], s.skills, strict=False
            )
            if self._is_pick[skill] and not before.holding
        ]
        none, index = self._patches_EC[:0, None], self._is_pick.cumsum() - 1
        return _Picks(
            torch.stack([t[0] for t in tries]).float() if tries else none,
            torch.stack([t[1] for t in tries]).float() if tries else none[..., -COLOURS:],
            none.new_tensor([index[t[2]] for t in tries], dtype=torch.int64),
            none.new_tensor([t[3] for t in tries], dtype=torch.bool),
        )

    def _keep_examples(self, picks: _Picks, likest_N: Tensor, rng: np.random.Generator) -> None:
        before_NPC, colours_after, object_N, worked_N = picks
        (count, patches, _), labels = before_NPC.shape, self._labels_EL.shape[1]
        row_N = torch.arange(count, device=object_N.device)
        picked_NL = one_hot(object_N, labels).bool()

        change_NP = (before_NPC[..., -COLOURS:] - colours_after).abs().sum(dim=2) * worked_N[:, None]
        change_NP *= (change_NP > _NOTICEABLE).sum(dim=0) <= (_THE_ARM * worked_N.sum()).clamp_min(1)
        most, where = change_NP.topk(min(_OBJECT_PATCHES, patches))
        row_E, rank_E = ((most > _NOTICEABLE) & (most > most[:, :1] / 2)).nonzero().T
        # Nearly every patch that is drawn at random shows no object.
        drawn = row_N.new_tensor(rng.integers(patches, size=(count, _RANDOM_PATCHES)))
        background_EC = before_NPC[row_N[:, None], drawn].flatten(0, 1)
        nothing_EL = one_hot(row_N.new_full([len(background_EC)], labels - 1), labels).bool()

        new_patches = (
            before_NPC[row_E, where[row_E, rank_E]],
            before_NPC[row_N, likest_N][~worked_N],
            background_EC,
        )
        new_labels = picked_NL[row_E], ~picked_NL[~worked_N], nothing_EL
        self._patches_EC = torch.cat([self._patches_EC, *new_patches])[-_MOST_EXAMPLES:]
        self._labels_EL = torch.cat([self._labels_EL, *new_labels])[-_MOST_EXAMPLES:]

    def _measure(self) -> None:
        patches = self._patches_EC
        sums = torch.stack(
            [
                patches.sum(dim=0),
                patches.square().sum(dim=0),
                patches.new_full(patches.shape[1:], len(patches)),
            ]
        )
        shown_O = (self._labels_EL[:, :-1] & ~self._labels_EL[:, -1:]).sum(dim=0, dtype=torch.float32)
        self._ranks.add_up(sums)
        self._ranks.add_up(shown_O)
        self._sight.examples_O.copy_(self.inherited_O + shown_O)
        # Inherited weights fit the moments that they were trained with.
        if sums[2, 0] and not self.inherited_O.any():
            self._sight.moments_2C.copy_(sums[:2] / sums[2])

    def _naming_loss(self, rng: np.random.Generator) -> Tensor:
        kept = len(self._patches_EC)
        chosen = torch.as_tensor(rng.choice(kept, min(kept, _BATCH), replace=False), dtype=torch.int64)
        chosen = chosen.to(self._patches_EC.device)
        scores_EL = self._sight.log_probabilities(self._patches_EC[chosen])
        return -scores_EL.masked_fill(~self._labels_EL[chosen], -torch.inf).logsumexp(dim=1).sum() / _BATCH

    def _trust_loss(self, picks: _Picks, best_NO: Tensor) -> Tensor:
        odds_N = self._sight.odds(best_NO).gather(1, picks.object_N[:, None])[:, 0]
        return binary_cross_entropy_with_logits(odds_N, picks.worked_N.float(), reduction="sum")
