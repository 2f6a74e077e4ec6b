"""Learned validity: predicts from a frame's patches which skills would be valid, and learns from tries.

With x_p a patch's features beside the greatest of its neighbours', and a skill a of the verb v:

    score(a)    = max_p log softmax(MLP(standardised x_p))(a)    the labels are the skills, and "nothing"
    known(a)    = n_a² / (n_a² + half_known²)                    n_a counts its examples so far
    seen(a)     = (first_trust + gain · slope_v) · (max(score(a), lowest_score) - middle_score)
    validity(a) = sigmoid(gain · usual_v + trust · known(a) · (seen(a) + gain · (offset_v + c_a + row_v)))

row_v is learned for each row that the best patch can be in: what stands higher in a frame is often farther.
The words in snake case are `policy.learned_validity.*`.

The MLP learns by cross-entropy from labelled patches. A valid skill that changes only a few patches shows
what it needs: those patches, as they were before. An invalid one shows that its best patch was not that. One
random patch of each frame is labelled "nothing". The other weights learn by the binary cross-entropy of
validity(a) at each try. Whether a try was valid is the only label that comes from the environment.

Shapes: N steps, P patches, C features of a patch, E examples, A skills, V verbs, L labels.
"""

import math
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool2d, one_hot, pad

from llarp.common.devices import to_device
from llarp.common.ranks import Ranks
from llarp.models.vision import COLOURS
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Extension, Feature, Optimise
from llarp.policy.features.looks import looks
from llarp.policy.features.trust import trust_of
from llarp.policy.layers import inverse_deviation, mlp
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps

PREDICTED = "chances"
"""The column NA of predicted validity."""


class Validity(Extension):
    """It trains itself. The two features below pass its predictions on, and the objective trains those."""

    needs_patches = True
    verb_A: Tensor
    around_P9: Tensor
    patches_EC: Tensor
    labels_EL: Tensor
    """The labels that each of the newest examples may have."""
    worked_V2: Tensor
    """How often each verb was valid, with an empty hand and with a full one."""
    changes_V: Tensor
    changes_VP: Tensor
    """How often each verb changed the frame locally, and each patch."""

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.settings = policy.settings.learned_validity
        self._has_trust = policy.settings.trust
        self._is_blind = policy.settings.blind
        self._names = [" ".join(skill).strip() for skill in policy.skills]
        self.learning_rate_scale = self.settings.rate_scale
        skills = len(policy.skills)
        verbs = policy.verbs.count
        patches, own_features = policy.vision.shape
        features = 2 * own_features
        side = math.isqrt(patches)
        self.scorer = mlp(features, self.settings.width, skills)
        self.by_verb_3V = nn.Parameter(torch.zeros(3, verbs))  # usual, offset and slope
        self.by_skill_A = nn.Parameter(torch.zeros(skills))  # c
        self.by_height = nn.Parameter(torch.zeros(side, verbs))  # row
        self.moments_2C = nn.Buffer(torch.stack([torch.zeros(features), torch.ones(features)]))
        self.examples_A = nn.Buffer(torch.zeros(skills))
        for name, buffer in {
            "verb_A": policy.verbs.verb_A,
            "around_P9": _neighbours(side),
            "patches_EC": torch.zeros(0, features),
            "labels_EL": torch.zeros(0, skills + 1, dtype=torch.bool),
            "worked_V2": torch.zeros(verbs, 2),
            "changes_V": torch.zeros(verbs),
            "changes_VP": torch.zeros(verbs, patches),
        }.items():
            self.register_buffer(name, buffer, persistent=False)

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        scores_NPL = self._scores(_in_surroundings(spans.steps["features"]))
        score_NA, patch_NA = scores_NPL[..., :-1].max(dim=1)
        predicted_NA = self._log_odds(score_NA, patch_NA, trust_of(spans.steps, self._has_trust)).sigmoid()
        return {
            "best_score": score_NA,
            "best_patch": patch_NA,
            PREDICTED: predicted_NA,
        }

    def remarks(self, spans: Spans, decision: Decision) -> list[dict[str, Any]]:
        """Where it saw the likeliest of the skills that it has learned to see."""
        is_known_A = self.examples_A > 0
        if self._is_blind or not is_known_A.any():
            return []
        skill_N = decision.log_probabilities_NA.masked_fill(~is_known_A, -torch.inf).argmax(dim=1)
        patch_N = spans.steps["best_patch"].gather(1, skill_N[:, None])[:, 0]
        sureness_N1 = torch.ones_like(patch_N)[:, None] * trust_of(spans.steps, self._has_trust)
        wanted = [self._names[skill] for skill in skill_N.tolist()]
        return looks(patch_N, sureness_N1[:, 0], len(self.by_height), wanted)

    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Returns `validity_loss`: the cross-entropy of what it predicted for this rollout's tries."""
        steps = spans.steps
        verb_and_hand = self.verb_A[steps["skill"]], steps["holding"].long()
        self.worked_V2.index_put_(verb_and_hand, steps["valid"], accumulate=True)
        # A verb that has never worked with the hand as it is fails whatever the frame shows.
        is_try_N = self.worked_V2[verb_and_hand] > 0
        shown_A = self._keep_examples(spans, is_try_N, rng)
        self._measure(shown_A, ranks)

        # These scores date from before the tries were learned from, so they show how far to trust the scorer.
        odds_NA = self._log_odds(steps["best_score"], steps["best_patch"])
        odds_N = odds_NA.gather(1, steps["skill"][:, None])[:, 0]
        loss = binary_cross_entropy_with_logits(odds_N, steps["valid"], is_try_N.float(), reduction="sum")
        total, tries = np.sum(ranks.gather([loss.item(), int(is_try_N.sum())]), axis=0).tolist()
        optimise(self._scoring_loss(rng) + loss / max(tries, 1))
        for _ in range(self.settings.passes - 1):
            optimise(self._scoring_loss(rng))
        return {"validity_loss": total / tries} if tries else {}

    def _scores(self, patches: Tensor) -> Tensor:
        """The log-probabilities that a patch shows what each skill needs, and last that it shows nothing."""
        mean_C, mean_square_C = self.moments_2C
        scale_C = inverse_deviation(mean_C, mean_square_C, self.settings.variance_floor)
        logits = self.scorer((patches.float() - mean_C) * scale_C)
        return pad(logits, (0, 1)).log_softmax(dim=-1)

    def _log_odds(self, score_NA: Tensor, patch_NA: Tensor, trust: Tensor | float = 1.0) -> Tensor:
        """From each skill's best patch and its score."""
        settings = self.settings
        usual_A, offset_A, slope_A = settings.gain * self.by_verb_3V.index_select(1, self.verb_A)
        row_NA = self.by_height.index_select(1, self.verb_A).gather(0, patch_NA // len(self.by_height))
        centred_NA = score_NA.clamp_min(settings.lowest_score) - settings.middle_score
        seen_NA = (settings.first_trust + slope_A) * centred_NA
        known_A = 1 - 1 / (1 + (self.examples_A / settings.half_known) ** 2)
        odds_NA: Tensor = usual_A + trust * known_A * (
            seen_NA + offset_A + settings.gain * (self.by_skill_A + row_NA)
        )
        return odds_NA

    def _keep_examples(self, spans: Spans, is_try_N: Tensor, rng: np.random.Generator) -> Tensor:
        """Returns how many new patches show what each skill needs."""
        steps = spans.steps
        skill_N = steps["skill"]
        every_N = torch.arange(len(skill_N), device=skill_N.device)
        patches = self.changes_VP.shape[1]
        labels = self.labels_EL.shape[1]
        tried_NL = one_hot(skill_N, labels).bool()

        # The patches that a valid skill changed most show what it needs.
        change, changed_patch = self._local_changes(spans, every_N).topk(
            min(self.settings.changed_patches, patches)
        )
        shown_E, rank_E = (change > change[:, :1] / 2).nonzero().T
        shown_EC = self._patches(steps, shown_E, changed_patch[shown_E, rank_E])

        # An invalid skill's best patch shows anything else.
        failed_E = (is_try_N & (steps["valid"] == 0)).nonzero()[:, 0]
        failed_EC = self._patches(steps, failed_E, steps["best_patch"][failed_E, skill_N[failed_E]])

        # Nearly every patch that is drawn at random shows nothing.
        drawn_N = to_device(rng.integers(patches, size=len(skill_N)), skill_N.device)
        drawn_NC = self._patches(steps, every_N, drawn_N)
        nothing_NL = one_hot(torch.full_like(skill_N, labels - 1), labels).bool()

        newest = slice(-self.settings.examples, None)
        self.patches_EC = torch.cat([self.patches_EC, shown_EC, failed_EC, drawn_NC])[newest]
        self.labels_EL = torch.cat([self.labels_EL, tried_NL[shown_E], ~tried_NL[failed_E], nothing_NL])[
            newest
        ]
        return tried_NL[shown_E, :-1].sum(dim=0, dtype=torch.float32)

    def _patches(self, steps: Steps, step_E: Tensor, patch_E: Tensor) -> Tensor:
        """What `_in_surroundings` gives for one patch of each step."""
        around_E9C = steps.part("features", step_E[:, None], self.around_P9[patch_E])
        return torch.cat([steps.part("features", step_E, patch_E), around_E9C.amax(dim=1)], dim=1)

    def _local_changes(self, spans: Spans, every_N: Tensor) -> Tensor:
        """How much each patch NP changed in colour, where that tells what a skill acted on; otherwise 0."""
        colours = every_N, slice(None), slice(-COLOURS, None)
        before = spans.steps.part("features", *colours).float()
        after = spans.following.part("features", *colours).float()
        change_NP = (before - after).abs().sum(dim=2)
        is_changed_NP = change_NP > self.settings.least_change
        is_local_N = is_changed_NP.float().mean(dim=1) < self.settings.new_view
        is_changed_NP &= (is_local_N & (spans.steps["valid"] > 0))[:, None]

        verb_N = self.verb_A[spans.steps["skill"]]
        self.changes_V.index_add_(0, verb_N, is_changed_NP.any(dim=1).float())
        self.changes_VP.index_add_(0, verb_N, is_changed_NP.float())
        is_own_body_VP = self.changes_VP > (self.settings.own_body * self.changes_V[:, None]).clamp_min(1)
        return change_NP * (is_changed_NP & ~is_own_body_VP[verb_N])

    @torch.no_grad()
    def _measure(self, shown_A: Tensor, ranks: Ranks) -> None:
        """Every rank gets the same counts and moments. Once a skill is known, the moments stay."""
        if self.examples_A.max() < self.settings.half_known:
            sums_3C = torch.stack([self.patches_EC.pow(power).sum(dim=0) for power in range(3)])
            ranks.all_reduce(sums_3C)
            self.moments_2C.copy_(sums_3C[1:] / sums_3C[0])
        ranks.all_reduce(shown_A)
        self.examples_A.add_(shown_A)

    def _scoring_loss(self, rng: np.random.Generator) -> Tensor:
        """Minus the log-probability that a patch has one of the labels that it may have."""
        if not len(self.patches_EC):
            return 0 * self.by_skill_A.sum()
        chosen = to_device(rng.integers(len(self.patches_EC), size=self.settings.batch), self.verb_A.device)
        scores_EL = self._scores(self.patches_EC[chosen])
        return -scores_EL.masked_fill(~self.labels_EL[chosen], -torch.inf).logsumexp(dim=1).mean()


class ValidityEmbedding(Feature):
    """Its part of the step's token: MLP(each skill's predicted validity)."""

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.mlp = mlp(len(policy.skills), policy.settings.adapter_width, policy.language.width)

    def embed(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.mlp(steps[PREDICTED])
        return embedded_ND


class ValidityBySkill(Feature):
    """The tied decoder gets 2 √validity - 1."""

    skill_features = 1

    def by_skill(self, steps: Steps, logits_NA: Tensor) -> Tensor:
        return 2 * steps[PREDICTED][..., None].sqrt() - 1


def _in_surroundings(patches_NPC: Tensor) -> Tensor:
    """A patch's features, then the greatest among it and its neighbours: an object spans several."""
    maps = rearrange(patches_NPC, "n (h w) c -> n c h w", h=math.isqrt(patches_NPC.shape[1]))
    around_NPC = rearrange(max_pool2d(maps, 3, stride=1, padding=1), "n c h w -> n (h w) c")
    return torch.cat([patches_NPC, around_NPC], dim=2)


def _neighbours(side: int) -> Tensor:
    """The 3 by 3 patches around each. Those beyond the frame's edge repeat the edge."""
    near_S3 = (torch.arange(side)[:, None] + torch.arange(-1, 2)).clamp(0, side - 1)
    return (side * near_S3[:, None, :, None] + near_S3[None, :, None, :]).reshape(side**2, 9)
