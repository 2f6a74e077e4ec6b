"""What the tied decoder gets beside the hidden state: features f(a) of each skill, and a step's summary.

With q(a) the model's own choice among a's verb, which is the softmax of `tied.py`'s first(a), shared evenly
by names with one first token:

    f(a)    = each feature's `by_skill`
    summary = entropy_gain · the entropy of q, for each verb
              each feature's `summarise`
              Σ_a q(a) f(a), for each verb

The summary has no entry for a name. Shapes: N steps, A skills, V verbs, F features of a skill.
"""

import torch
from torch import Tensor, nn

from llarp.policy.decoders.groups import log_softmax_within
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.steps import Steps
from llarp_base.errors import InputError


class Evidence(nn.Module):
    """It has no weights."""

    same_first_token_A: Tensor

    def __init__(self, policy: PolicyDescription, same_first_token_A: Tensor) -> None:
        super().__init__()
        self._entropy_gain = policy.settings.tied.entropy_gain
        self._by_skill: list[Feature] = [feature for feature in policy.features if feature.skill_features]
        self._by_step: list[Feature] = [feature for feature in policy.features if feature.summary_width]
        self.verbs = policy.verbs
        self.register_buffer("same_first_token_A", same_first_token_A, persistent=False)
        self.features = sum(feature.skill_features for feature in self._by_skill)
        of_features = sum(feature.summary_width for feature in self._by_step)
        self.summary_width = policy.verbs.count * (1 + self.features) + of_features

    def forward(self, first_NA: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
        """Returns f and the summary."""
        logits_NA = first_NA + log_softmax_within(self.same_first_token_A, torch.zeros_like(first_NA))
        said = [
            _checked(x, x.by_skill(steps, logits_NA), *logits_NA.shape, x.skill_features)
            for x in self._by_skill
        ]
        features_NAF = torch.cat([logits_NA.new_zeros(*logits_NA.shape, 0), *said], dim=2)

        wanted_NA = log_softmax_within(self.verbs.verb_A, logits_NA).exp()
        entropy_NV = self.verbs.totals(torch.special.entr(wanted_NA))
        expected_NVF = self.verbs.totals(wanted_NA[..., None] * features_NAF)
        summaries = [_checked(x, x.summarise(steps), len(logits_NA), x.summary_width) for x in self._by_step]
        summary = torch.cat([self._entropy_gain * entropy_NV, *summaries, expected_NVF.flatten(1)], dim=1)
        return features_NAF, summary


def _checked(feature: Feature, numbers: Tensor, *shape: int) -> Tensor:
    if numbers.shape != shape:
        name = type(feature).__name__
        raise InputError(f"{name} must give the tied decoder {shape}, and gave {tuple(numbers.shape)}.")
    return numbers.float()
