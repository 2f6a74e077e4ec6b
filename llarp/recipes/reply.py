"""The reply as a feature: which part of the model's own answer (`replier.py`) a step goes by.

With an empty hand, it is every place at which the reply names a thing, and each thing's empty line.
With a full hand, it is the held line
of the argument that filled it: after `pick pear` that is "… the pear to the", whose next word is the pear's
place, however many objects the instruction has. A thing that the reply did not name is a second guess at its
first, and gets that one's line.

With late entry, a step with a full hand enters from its held line's residual stream. In the tied decoder, the
reply has reply_share of a name's logit. With h_k the hidden states that the step goes by, it says

    replied(a) = log Σ_k weight_k · softmax(first(· | h_k))(a)

So with an empty hand that is about 0 for each thing that the reply names, in whatever place.

Shapes: N steps, B instructions, K lines, D model width, A skills.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device
from llarp.common.interface import names_of
from llarp.models.attention import KVCache
from llarp.policy.decoders.naming import Naming
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps
from llarp.recipes.hand import filled_by
from llarp.recipes.replier import Lines, Replier
from llarp.recipes.settings import Settings

HAS_LINE = "has_held_line"
ENTRY = "held_line_entry"
"""ND: the held line's last residual stream, at the layer where steps enter."""
HIDDEN = "reply_hidden"
"""N2KD: the hidden states whose next word the step goes by: where things are named, and after lines."""
LOG_WEIGHT = "reply_log_weight"
"""N2K: how much each of those counts."""


class Reply(Feature):
    needs_output_layer = True

    def __init__(self, policy: PolicyDescription, settings: Settings) -> None:
        super().__init__()
        names = names_of(policy.skills)
        self._name_of_skill = [names.index(name) if name else 0 for _, name in policy.skills]
        self._share = settings.tied.reply_share
        self._replier = Replier(settings.reply, names, policy.language)
        self.premises = [dataclasses.asdict(settings.reply), names]

    def prefill(self, cache: KVCache, hidden_BD: Tensor) -> dict[str, Tensor]:
        return self._replier(cache, hidden_BD)._asdict()

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        reply = Lines(
            *(torch.stack([one.read_on[part] for one in spans.instructions]) for part in Lines._fields)
        )
        device = reply.name_K.device
        fillers = list(map(filled_by, spans.trajectories))
        has_line_N = to_device(np.array([skill is not None for skill in fillers]), device)
        held_N = to_device(np.array([self._name_of_skill[skill or 0] for skill in fillers]), device)

        # Of equals, argmax takes the first.
        line_N = (reply.name_K == held_N[:, None]).int().argmax(dim=1)
        is_line_NK = line_N[:, None] == torch.arange(reply.name_K.shape[1], device=device)
        hidden_NKD = torch.where(has_line_N[:, None, None], reply.held_hidden_KD, reply.empty_hidden_KD)
        of_lines_NK = torch.where(has_line_N[:, None], is_line_NK.log(), reply.log_weight_K)
        of_naming_NK = reply.log_weight_K.masked_fill(has_line_N[:, None], -torch.inf)
        return {
            HAS_LINE: has_line_N,
            ENTRY: reply.held_entry_KD[torch.arange(len(line_N), device=device), line_N],
            HIDDEN: torch.stack([reply.naming_KD, hidden_NKD], dim=1),
            LOG_WEIGHT: torch.stack([of_naming_NK, of_lines_NK], dim=1),
        }

    def entry(self, stream_ND: Tensor, steps: Steps) -> Tensor:
        return torch.where(steps[HAS_LINE][:, None], steps[ENTRY], stream_ND)

    def name_logits(self, logits_N2A: Tensor, naming: Naming, steps: Steps) -> Tensor:
        prior_2A = naming.prior()
        # The prior is over what follows the prompt. A line is followed by something else, so it is put back.
        of_step_N2A = logits_N2A + prior_2A * steps[HAS_LINE][:, None, None]
        return of_step_N2A.lerp(self._replied(naming, prior_2A, steps), self._share)

    @torch.no_grad()
    def _replied(self, naming: Naming, prior_2A: Tensor | float, steps: Steps) -> Tensor:
        logits_N2K2A = naming(steps[HIDDEN])
        logits_N2K2A[:, 0] -= prior_2A
        log_probabilities = logits_N2K2A - logits_N2K2A[..., :1, :].logsumexp(dim=4, keepdim=True)
        return (log_probabilities + steps[LOG_WEIGHT][..., None, None]).logsumexp(dim=(1, 2))
