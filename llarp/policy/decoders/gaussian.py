"""For actions that are numbers. With centre c and radius r of the environment's bounds:

    π = Normal(c + r · W MLP(h), r · exp(s)),    V = w · MLP(h)

s is learned, and is the same at every step. exp(s) starts at `policy.gaussian.first_deviation`. By default
the deviation starts at 1, as is usual, but within r / 3 and r. The environment clips what is out of bounds.
Shapes: N steps, P numbers of an action, D model width.
"""

import math

import torch
from torch import Tensor, nn

from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.distributions import Gaussian
from llarp.policy.layers import output_layer, trunk
from llarp.policy.spans import Spans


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
        first = policy.settings.gaussian.first_deviation
        shares = [first or 1 / min(max(radius, 1), 3) for radius in interface.radius]
        self.log_deviation_P = nn.Parameter(torch.tensor([math.log(share) for share in shares]))
        self.register_buffer("centre_P", torch.tensor(interface.centre), persistent=False)
        self.register_buffer("radius_P", torch.tensor(interface.radius), persistent=False)

    def forward(self, hidden_ND: Tensor, tokens_ND: Tensor, spans: Spans) -> Decision:
        state = self.trunk(hidden_ND)
        mean_NP = self.centre_P + self.radius_P * self.actor(state)
        deviation_NP = (self.radius_P * self.log_deviation_P.exp()).expand_as(mean_NP)
        return Decision(Gaussian(mean_NP, deviation_NP), self.critic(state)[:, 0])
