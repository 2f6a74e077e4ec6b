"""For actions of several parts, as `MultiDiscrete` has: π(a) = Π_p softmax(W_p MLP(h))(a_p).

Shapes: N steps, P parts, K choices of the largest part, D model width.
"""

import torch
from torch import Tensor, nn

from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.distributions import Factored
from llarp.policy.layers import output_layer, trunk
from llarp.policy.spans import Spans


class FactoredDecoder(nn.Module):
    is_padding_PK: Tensor

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        sizes_P = torch.tensor(policy.interface.parts)
        is_padding_PK = torch.arange(max(policy.interface.parts)) >= sizes_P[:, None]
        width = policy.settings.head_width
        self.trunk = trunk(policy.language.width, width)
        self.actor = output_layer(width, is_padding_PK.numel())
        self.critic = output_layer(width, 1, gain=1.0)
        self.register_buffer("is_padding_PK", is_padding_PK, persistent=False)

    def forward(self, hidden_ND: Tensor, tokens_ND: Tensor, spans: Spans) -> Decision:
        state = self.trunk(hidden_ND)
        logits_NPK = self.actor(state).unflatten(1, self.is_padding_PK.shape)
        by_part_NPK = logits_NPK.masked_fill(self.is_padding_PK, -torch.inf).log_softmax(dim=2)
        return Decision(Factored(by_part_NPK), self.critic(state)[:, 0])
