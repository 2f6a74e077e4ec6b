"""What else an environment observes, in the step's token.

    vector          MLP(asinh(vector))      asinh leaves small numbers as they are, and tames large ones
    last action     W (action - centre) / radius, for actions that are numbers or parts
    text            W mean(LM(text))        only where steps do not pass the model's first layer

Elsewhere a step's text stands in the sequence, word for word. Shapes: N steps, D model width.
"""

import torch
from torch import Tensor, nn

from llarp.policy.description import PolicyDescription
from llarp.policy.layers import mlp
from llarp.policy.steps import Steps

VECTOR = "vector"
PREVIOUS_ACTION = "previous_action"
TEXT_SUMMARY = "text_summary"


class VectorEmbedding(nn.Module):
    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.mlp = mlp(policy.interface.vector, policy.settings.adapter_width, policy.language.width)

    def forward(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.mlp(steps[VECTOR].asinh())
        return embedded_ND


class ActionEmbedding(nn.Module):
    centre: Tensor
    radius: Tensor

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        interface = policy.interface
        halves = [size / 2 for size in interface.parts]
        self.register_buffer("centre", torch.tensor(interface.centre or halves), persistent=False)
        self.register_buffer("radius", torch.tensor(interface.radius or halves), persistent=False)
        self.layer = nn.Linear(interface.action_width, policy.language.width, bias=False)
        # As large as the embedding of a previous skill.
        nn.init.normal_(self.layer.weight, std=0.1 / interface.action_width**0.5)

    def forward(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.layer((steps[PREVIOUS_ACTION] - self.centre) / self.radius)
        return embedded_ND * (steps["previous_skill"] >= 0)[:, None]


class TextEmbedding(nn.Module):
    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.layer = nn.Linear(policy.language.width, policy.language.width)

    def forward(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.layer(steps[TEXT_SUMMARY])
        return embedded_ND
