"""Privileged policies on symbols, trained offline by behaviour cloning or conservative Q-learning.

Shapes: N transitions, F fields of a state, G width of a goal's embedding, A skills.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss

from language_rearrangement.envs import RearrangementVectorEnv
from llarp.evaluation.agents import Turn
from llarp.methods.kalm.networks import Network, Pointer, Scorer
from llarp.methods.kalm.rollouts import Rollout
from llarp.methods.kalm.settings import OfflineSettings
from llarp.methods.kalm.symbols import Symbols, symbols_of
from llarp.methods.sentences import Embed
from llarp_base.errors import RunError

ALGORITHMS = "bc", "cql"
_REWARD_SCALE = 0.1


class Transitions(NamedTuple):
    goal_N: Tensor
    """Rows of a table of embeddings."""
    states_NF: Tensor
    skills_N: Tensor
    rewards_N: Tensor
    next_states_NF: Tensor
    ended_N: Tensor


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
    embed: Embed,
    settings: OfflineSettings,
    seed: int,
    device: torch.device,
) -> Scorer:
    """`embed` gives a vector for each goal, or for each of its tokens if the network is a pointer."""
    torch.manual_seed(seed)
    goals_NG = torch.from_numpy(embed([rollout.goal for rollout in rollouts])).to(device)
    first_NF = torch.tensor([rollout.states[0] for rollout in rollouts], device=device)
    data = Transitions(*(part.to(device) for part in transitions_of(rollouts)))
    data = data._replace(rewards_N=_REWARD_SCALE * data.rewards_N)
    network = (Pointer if settings.network == "pointer" else Network)(goals_NG).to(device)
    target = copy.deepcopy(network)
    rate, size = (
        (settings.bc_rate, settings.bc_batch)
        if algorithm == "bc"
        else (settings.cql_rate, settings.cql_batch)
    )
    optimiser = torch.optim.Adam(network.parameters(), rate, fused=True)
    for update in range(settings.updates):
        if settings.annealed:
            optimiser.param_groups[0]["lr"] = rate * (1 - update / settings.updates)
        chosen = torch.randint(len(data.goal_N), (size,)).to(device)
        batch = Transitions(*(part[chosen] for part in data))
        goals = goals_NG[batch.goal_N]
        first = first_NF[batch.goal_N]
        scores_NA = network(goals, batch.states_NF, first)
        if algorithm == "bc":
            loss = cross_entropy(scores_NA, batch.skills_N)
        else:
            if update % settings.target_every == 0:
                target.load_state_dict(network.state_dict())
            with torch.no_grad():
                next_q_NA = network(goals, batch.next_states_NF, first)
                next_target_q_NA = target(goals, batch.next_states_NF, first)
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

    def __init__(self, network: Scorer, embed: Embed, env: RearrangementVectorEnv) -> None:
        self._network = network
        self._embed = embed
        self._env = env
        self._first: dict[int, Symbols] = {}

    @torch.no_grad()
    def act(self, turn: Turn) -> list[int]:
        tasks = [self._env.tasks[row] for row in turn.previous_skills]
        goals_NG = torch.from_numpy(self._embed([task.episode.instruction for task in tasks]))
        states = [symbols_of(task.rules, task.state) for task in tasks]
        self._first = {
            row: state if previous is None else self._first[row]
            for (row, previous), state in zip(turn.previous_skills.items(), states, strict=True)
        }
        scores_NA = self._network(goals_NG, torch.tensor(states), torch.tensor(list(self._first.values())))
        return list(scores_NA.argmax(dim=1).tolist())
