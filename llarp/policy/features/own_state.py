"""Own state: the last action and the hand, in the step's token.

    gain · (E_skill[last skill] + E_hand[holding])
    W (last action - centre) / radius                     as well, for actions that are numbers or parts

The tied decoder gets state_gain · (the last verb, is it the start, ±1 for the hand).
Shapes: N steps, V verbs, D model width.
"""

import torch
from torch import Tensor, nn

from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.features.history import last_skill, signed_hand
from llarp.policy.steps import PREVIOUS_ACTION, Steps


class OwnState(Feature):
    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self._gain = policy.settings.own_state_gain
        self._summary_gain = policy.settings.tied.state_gain
        self.verbs = policy.verbs
        self.summary_width = policy.verbs.count + 2
        self.previous_skill = nn.Embedding(1 + len(policy.skills), policy.language.width)
        self.holding = nn.Embedding(2, policy.language.width)
        # About the size of the frame's share, so that neither drowns the other at the start.
        for table in (self.previous_skill, self.holding):
            nn.init.normal_(table.weight, std=0.1)

    def embed(self, steps: Steps) -> Tensor:
        # An episode's first step has -1.
        skill_ND: Tensor = self.previous_skill(steps["previous_skill"] + 1)
        hand_ND: Tensor = self.holding(steps["holding"].long())
        return self._gain * (skill_ND + hand_ND)

    def summarise(self, steps: Steps) -> Tensor:
        is_start_N1 = steps["previous_skill"][:, None] < 0
        last_verb_NV = self.verbs.totals(last_skill(steps, len(self.verbs.verb_A)).float())
        return self._summary_gain * torch.cat([last_verb_NV, is_start_N1, signed_hand(steps)], dim=1)


class LastAction(Feature):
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

    def embed(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.layer((steps[PREVIOUS_ACTION] - self.centre) / self.radius)
        return embedded_ND * (steps["previous_skill"] >= 0)[:, None]
