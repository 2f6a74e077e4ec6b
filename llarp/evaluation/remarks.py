"""What a policy had in mind at a step, for the report. Shapes: N steps, A skills."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.tied import NAME_LOGITS
from llarp.policy.decoders.words import Spelled
from llarp.policy.model import LLaRP
from llarp.policy.spans import Spans

_TOP_CHOICES = 3


def top_choices(decision: Decision) -> list[list[tuple[int, float]]]:
    """The likeliest skills of each step, among those whose probability is known."""
    log_probabilities_NA = decision.log_probabilities_NA
    if isinstance(spelled := decision.distribution, Spelled):
        log_probabilities_NA = log_probabilities_NA.masked_fill(~spelled.is_exact_NA, -torch.inf)
    return [
        [
            (int(s), round(float(np.exp(row[s])), 3))
            for s in np.argsort(-row)[:_TOP_CHOICES]
            if row[s] > -np.inf
        ]
        for row in log_probabilities_NA.cpu().numpy()
    ]


def remarks(policy: LLaRP, spans: Spans, decision: Decision, skills: Sequence[Any]) -> list[dict[str, Any]]:
    """For each step its `value`, and what its decoder and its extensions say."""
    found: list[dict[str, Any]] = [{"value": round(value, 3)} for value in decision.values_N.tolist()]
    if NAME_LOGITS in decision.extras:
        for remark, logits_A, skill in zip(found, decision.extras[NAME_LOGITS].tolist(), skills, strict=True):
            verb = policy.skills[skill][0]
            rivals = [number for number, (its, name) in enumerate(policy.skills) if its == verb and name]
            if rivals:
                remark["named"] = policy.skills[max(rivals, key=logits_A.__getitem__)][1]
    if policy.settings.words.reasoning_tokens:
        for remark, line in zip(found, spans.lines, strict=True):
            remark["reasoning"] = policy.language.tokeniser.decode(line.reasoning).strip()
    for extension in policy.extensions.values():
        for remark, own in zip(found, extension.remarks(spans, decision), strict=False):
            remark |= own | remark
    return found
