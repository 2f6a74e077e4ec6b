"""For actions of several parts, as `MultiDiscrete` has: π(a) = Π_p softmax(W_p MLP(h))(a_p).

Shapes: N steps, P parts, K choices of the largest part, D model width.
"""

import torch
from torch import Tensor, nn

from llarp.policy.decoders.base import Decision, divergence_of, entropy_of, gumbel_max
from llarp.policy.description import PolicyDescription
from llarp.policy.layers import output_layer, trunk
from llarp.policy.spans import Spans


class Parts(Decision):
    """Its extras have the log-probabilities `by_part`, NPK."""

    def log_probability(self, skill_N: Tensor) -> Tensor:
        return self.extras["by_part"].gather(2, skill_N.long()[..., None]).sum(dim=(1, 2))

    def entropy(self) -> Tensor:
        return entropy_of(self.extras["by_part"]).sum(dim=1)

    def divergence(self, other: Decision) -> Tensor:
        return divergence_of(self.extras["by_part"], other.extras["by_part"]).sum(dim=1)

    def draw(self, uniform: Tensor) -> Tensor:
        return gumbel_max(self.extras["by_part"], uniform.view_as(self.extras["by_part"]))

    def likeliest(self) -> Tensor:
        return self.extras["by_part"].argmax(dim=2)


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
        # To the rest of the policy, there is one skill.
        certain_N1 = hidden_ND.new_zeros(len(hidden_ND), 1)
        return Parts(certain_N1, self.critic(state)[:, 0], by_part=by_part_NPK)
