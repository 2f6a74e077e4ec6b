"""For actions that are numbers. With centre c and radius r of the environment's bounds:

    π = Normal(c + r · W MLP(h), r · exp(s)),    V = w · MLP(h)

s is learned, and is the same at every step. The environment clips what lies outside its bounds.
Shapes: N steps, P numbers of an action, D model width.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.layers import output_layer, trunk
from llarp.policy.spans import Spans

_FIRST_LOG_DEVIATION = -0.5
_MOST_UNIFORM = 1 - 1e-12


class Numbers(Decision):
    """Its extras have `mean` and `deviation`, both NP."""

    def log_probability(self, skill_N: Tensor) -> Tensor:
        by_number_NP: Tensor = _normal(self).log_prob(skill_N)
        return by_number_NP.sum(dim=1)

    def entropy(self) -> Tensor:
        by_number_NP: Tensor = _normal(self).entropy()
        return by_number_NP.sum(dim=1)

    def divergence(self, other: Decision) -> Tensor:
        return kl_divergence(_normal(self), _normal(other)).sum(dim=1)

    def draw(self, uniform: Tensor) -> Tensor:
        standard_NP: Tensor = torch.special.ndtri(uniform.clamp_max(_MOST_UNIFORM)).float()
        return self.extras["mean"] + self.extras["deviation"] * standard_NP

    def likeliest(self) -> Tensor:
        return self.extras["mean"]


class GaussianDecoder(nn.Module):
    centre_P: Tensor
    radius_P: Tensor

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        interface = policy.interface
        width = policy.settings.head_width
        self.trunk = trunk(policy.language.width, width)
        self.actor = output_layer(width, len(interface.centre))
        self.critic = output_layer(width, 1, gain=1.0)
        self.log_deviation_P = nn.Parameter(torch.full([len(interface.centre)], _FIRST_LOG_DEVIATION))
        self.register_buffer("centre_P", torch.tensor(interface.centre), persistent=False)
        self.register_buffer("radius_P", torch.tensor(interface.radius), persistent=False)

    def forward(self, hidden_ND: Tensor, tokens_ND: Tensor, spans: Spans) -> Decision:
        state = self.trunk(hidden_ND)
        mean_NP = self.centre_P + self.radius_P * self.actor(state)
        deviation_NP = (self.radius_P * self.log_deviation_P.exp()).expand_as(mean_NP)
        # To the rest of the policy, there is one skill.
        certain_N1 = hidden_ND.new_zeros(len(hidden_ND), 1)
        return Numbers(certain_N1, self.critic(state)[:, 0], mean=mean_NP, deviation=deviation_NP)


def _normal(decision: Decision) -> Normal:
    return Normal(decision.extras["mean"], decision.extras["deviation"], validate_args=False)
