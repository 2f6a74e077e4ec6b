"""Privileged policies on symbols, trained offline by behaviour cloning or conservative Q-learning.

Shapes: N transitions, F fields of a state, G width of a goal's embedding, A skills.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, smooth_l1_loss

from language_rearrangement import SKILLS
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.errors import RunError
from llarp.evaluation.agents import Turn
from llarp.methods.kalm.rollouts import Rollout
from llarp.methods.kalm.settings import OfflineSettings
from llarp.methods.kalm.symbols import OFFSETS, SIZES, symbols_of
from llarp.methods.sentences import Sentences

ALGORITHMS = "bc", "cql"
_WIDTH = 256
_REWARD_SCALE = 0.1


class Transitions(NamedTuple):
    goal_N: Tensor
    """Rows of a table of embeddings."""
    states_NF: Tensor
    skills_N: Tensor
    rewards_N: Tensor
    next_states_NF: Tensor
    ended_N: Tensor


class Network(nn.Module):
    """An MLP on the one-hot state and the standardised goal."""

    mean_G: Tensor
    spread: Tensor

    def __init__(self, goals_NG: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean_G", goals_NG.mean(dim=0))
        self.register_buffer("spread", (goals_NG - self.mean_G).std() + 1e-3)
        first = nn.Linear(sum(SIZES) + goals_NG.shape[1], _WIDTH)
        self.layers = nn.Sequential(
            first, nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, len(SKILLS))
        )
        self.register_buffer("offsets_F", torch.from_numpy(OFFSETS))

    def forward(self, goals_NG: Tensor, states_NF: Tensor) -> Tensor:
        one_hot = goals_NG.new_zeros(len(goals_NG), sum(SIZES)).scatter_(
            1, states_NF + self.get_buffer("offsets_F"), 1
        )
        scores_NA: Tensor = self.layers(torch.cat([one_hot, (goals_NG - self.mean_G) / self.spread], dim=1))
        return scores_NA


def transitions_of(rollouts: Sequence[Rollout]) -> Transitions:
    """Only success ends the return. A rollout that was cut is bootstrapped."""
    steps = [
        (n, r.states[t], r.skills[t], r.rewards[t], r.states[t + 1], r.success and t == len(r.skills) - 1)
        for n, r in enumerate(rollouts)
        for t in range(len(r.skills))
    ]
    return Transitions(*map(torch.tensor, zip(*steps, strict=True)))


def cql_loss(
    q_NA: Tensor, next_q_NA: Tensor, next_target_q_NA: Tensor, batch: Transitions, gamma: float, weight: float
) -> Tensor:
    """Double DQN's Huber loss, plus `weight` times logsumexp Q(s, .) - Q(s, a), which is a cross-entropy."""
    later_N = next_target_q_NA.gather(1, next_q_NA.argmax(dim=1, keepdim=True))[:, 0]
    target_N = batch.rewards_N + gamma * later_N * ~batch.ended_N
    taken_N = q_NA.gather(1, batch.skills_N[:, None])[:, 0]
    return smooth_l1_loss(taken_N, target_N) + weight * cross_entropy(q_NA, batch.skills_N)


def train(
    algorithm: str,
    rollouts: Sequence[Rollout],
    embed: Sentences,
    settings: OfflineSettings,
    seed: int,
    device: torch.device,
) -> Network:

    torch.manual_seed(seed)
    goals_NG = torch.from_numpy(embed([rollout.goal for rollout in rollouts])).to(device)
    data = Transitions(*(part.to(device) for part in transitions_of(rollouts)))
    data = data._replace(rewards_N=_REWARD_SCALE * data.rewards_N)
    network = Network(goals_NG).to(device)
    target = copy.deepcopy(network)
    rate, size = (
        (settings.bc_rate, settings.bc_batch)
        if algorithm == "bc"
        else (settings.cql_rate, settings.cql_batch)
    )
    optimiser = torch.optim.Adam(network.parameters(), rate, fused=True)
    for update in range(settings.updates):
        chosen = torch.randint(len(data.goal_N), (size,)).to(device)
        batch = Transitions(*(part[chosen] for part in data))
        goals = goals_NG[batch.goal_N]
        scores_NA = network(goals, batch.states_NF)
        if algorithm == "bc":
            loss = cross_entropy(scores_NA, batch.skills_N)
        else:
            if update % settings.target_every == 0:
                target.load_state_dict(network.state_dict())
            with torch.no_grad():
                next_q_NA, next_target_q_NA = (
                    network(goals, batch.next_states_NF),
                    target(goals, batch.next_states_NF),
                )
            loss = cql_loss(
                scores_NA, next_q_NA, next_target_q_NA, batch, settings.gamma, settings.cql_weight
            )
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
    if not loss.isfinite():
        raise RunError(f"the loss is not finite. Lower offline.{algorithm}_rate, in another run.dir.")
    return network.cpu()


class OfflineAgent:
    """Takes the skill with the highest score."""

    def __init__(self, network: Network, embed: Sentences, env: RearrangementVectorEnv) -> None:
        self._network, self._embed, self._env = network, embed, env

    @torch.no_grad()
    def act(self, turn: Turn) -> list[int]:
        tasks = [self._env.tasks[row] for row in turn.previous_skills]
        goals_NG = torch.from_numpy(self._embed([task.episode.instruction for task in tasks]))
        states_NF = torch.from_numpy(np.array([symbols_of(task.rules, task.state) for task in tasks]))
        return list(self._network(goals_NG, states_NF).argmax(dim=1).tolist())
