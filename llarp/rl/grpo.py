"""GRPO (Shao et al., 2024): groups play one episode, and are their own baseline, so there is no critic.

It uses only what any user's objective can. Shapes: T time, B environments, G groups, K members of one.
"""

import dataclasses
from typing import Any

from torch import Tensor

from llarp import PPO, Decision, Rollout, Spans


class GRPO(PPO):
    def __init__(self, policy: Any, settings: Any, ranks: Any) -> None:
        super().__init__(
            policy, dataclasses.replace(settings, value_weight=0, normalise_advantages=False), ranks
        )
        self.group_size = settings.group_size

    def advantages(self, rollout: Rollout) -> Tensor:
        """Every step of an episode gets its return, standardised within its group."""
        returns_GK = (rollout["reward"] * rollout["acted"]).sum(dim=0).view(-1, self.settings.group_size)
        spread_G1 = returns_GK.std(dim=1, keepdim=True)
        advantage_B = ((returns_GK - returns_GK.mean(dim=1, keepdim=True)) / (spread_G1 + 1e-4)).flatten()
        return rollout["acted"] * advantage_B

    def losses(self, spans: Spans, decision: Decision) -> dict[str, Tensor]:
        return {name: term for name, term in super().losses(spans, decision).items() if name != "value_loss"}

    def update(self, *arguments: Any, **options: Any) -> dict[str, float]:
        found = super().update(*arguments, **options)
        return {name: figure for name, figure in found.items() if name != "explained_variance"}
