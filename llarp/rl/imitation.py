"""Behaviour cloning on an expert's rollouts. The critic and the entropy bonuses stay as in PPO."""

from torch import Tensor

from llarp.policy.spans import Spans
from llarp.rl.ppo import PPO


class Imitation(PPO):
    def policy_loss(self, spans: Spans, log_probability_N: Tensor) -> Tensor:
        return -log_probability_N
