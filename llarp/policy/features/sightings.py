"""Sightings: what was predicted to be valid just after each skill's last use, such as `nav sofa`.

A skill that was tried there counts as 0. It keeps those of the K skills that were used last, the latest
first, since those of all skills would take their square at every step.

With led_to(a, b) that prediction for b, the tied decoder gets for each skill a and each verb v

    sighting_gain · Σ_{b of the verb v} q'(b) · led_to(a, b)

q' is the model's own choice among a verb's skills, with done_discount off the logit of each that has changed
the hand. So the sum is high for `nav sofa` if an object that is still wanted was seen there. With more verbs
than most_sightings it gets the mean of those sums, or its weights would grow with the square of the verbs.

Shapes: N steps, A skills, K of them that are remembered, S sums.
"""

import torch
from torch import Tensor

from llarp.policy.decoders.groups import log_softmax_within
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.features import history
from llarp.policy.features.validity import PREDICTED
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps

SIGHTED_AFTER = "sighted_after"
"""The column NK of skills. A place that is still empty has -1."""
SIGHTED = "sighted"
"""The column NKA: what each of those led to."""


class Sightings(Feature):
    share_AS: Tensor
    """Of each skill in each sum."""

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        skills = len(policy.skills)
        verbs = policy.verbs.count
        self.settings = policy.settings.tied
        self.verbs = policy.verbs
        self._kept = min(skills, self.settings.most_sightings or skills)
        is_by_verb = verbs <= (self.settings.most_sightings or verbs)
        share_AS = policy.verbs_AV if is_by_verb else torch.full((skills, 1), 1 / verbs)
        self.register_buffer("share_AS", share_AS, persistent=False)
        self.skill_features = share_AS.shape[1]

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        steps = spans.steps
        last_N = steps["previous_skill"]
        predicted_NA = steps[PREDICTED].bfloat16()
        skills = predicted_NA.shape[1]
        skill_NK = history.carried(spans, SIGHTED_AFTER, last_N.new_full([self._kept], -1))
        sighted_NKA = history.carried(spans, SIGHTED, predicted_NA.new_zeros(self._kept, skills))

        # The last skill comes first. Those before its old place move back by one, or all if it had none.
        stays_NK = (skill_NK == last_N[:, None]).cumsum(dim=1)[:, :-1] > 0
        skill_NK = torch.cat([last_N[:, None], skill_NK[:, 1:].where(stays_NK, skill_NK[:, :-1])], dim=1)
        newest_N1A = (predicted_NA * (last_N >= 0)[:, None])[:, None]
        earlier_NKA = sighted_NKA[:, 1:].where(stays_NK[..., None], sighted_NKA[:, :-1])
        sighted_NKA = torch.cat([newest_N1A, earlier_NKA], dim=1)

        is_there_NK = steps["history"][..., history.LATEST].gather(1, skill_NK.clamp_min(0))
        is_tried_NKA = is_there_NK[..., None] & history.last_skill(steps, skills)[:, None]
        return {SIGHTED_AFTER: skill_NK, SIGHTED: sighted_NKA.masked_fill_(is_tried_NKA, 0)}

    def by_skill(self, steps: Steps, logits_NA: Tensor) -> Tensor:
        is_done_NA = steps["history"][..., history.CHANGED_HAND]
        discounted_NA = logits_NA - self.settings.done_discount * is_done_NA
        still_wanted_NA = log_softmax_within(self.verbs.verb_A, discounted_NA).exp()
        still_wanted_NAS = still_wanted_NA[..., None] * self.share_AS
        sums_NKS = steps[SIGHTED].float() @ still_wanted_NAS
        # An empty place adds nothing.
        skill_NKS = steps[SIGHTED_AFTER].clamp_min(0)[..., None].expand_as(sums_NKS)
        sums_NAS = torch.zeros_like(still_wanted_NAS).scatter_add_(1, skill_NKS, sums_NKS)
        return self.settings.sighting_gain * sums_NAS
