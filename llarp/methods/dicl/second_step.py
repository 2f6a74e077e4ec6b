"""DICL-SAC as its authors' code runs it: synthetic transitions get an optimiser step of their own.

That step has its own random numbers, so a seed gives every condition the same starts, batches and noise.
Shapes: T steps of a window, F features, B transitions in a batch, U actuators.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor
from torch.nn.functional import mse_loss

from llarp.methods.dicl.forecaster import Floats, Forecaster, hindcast
from llarp.methods.dicl.settings import ACTOR_RATE, CRITIC_RATE, SacSettings

REAL = "real second step"


class SecondStep(NamedTuple):
    """What it learns from."""

    guess: Callable[[Floats, Floats], Floats]
    """From a window's states TF and the true ones TF after them, a guess at each of those."""
    other_actions: bool = True


def conditions(forecaster: Forecaster, point: str) -> dict[tuple[str, str], SecondStep | None]:
    """By a short name and a label."""
    return {
        ("plain", "SAC"): None,
        ("real", REAL): SecondStep(lambda states, true: true, other_actions=False),
        ("dicl", "DICL-SAC"): SecondStep(lambda states, true: hindcast(forecaster, states, point)),
        ("same", "next state = this state"): SecondStep(lambda states, true: states),
        ("true", "next state = the true one"): SecondStep(lambda states, true: true),
    }


class Windows:
    """The synthetic buffer. An episode has one window, which is forecast once and serves every draw of it."""

    def __init__(self, real: Any, length: int, second: SecondStep, seed: int) -> None:
        self._real = real
        self._length = length
        self._second = second
        self._rng = np.random.default_rng(seed)
        self._actions = np.zeros_like(real.actions[:, 0])
        self._guesses = np.zeros_like(real.observations[:, 0])
        self._start_by_episode: dict[int, int] = {}
        self.starts: list[int] = []
        """Of each window that was drawn, as often as it was."""

    def keep_other_actions(self, steps: slice, others: Floats) -> None:
        self._actions[steps] = others if self._second.other_actions else self._real.actions[steps, 0]

    def draw(self) -> None:
        """Add the window of any finished episode that is long enough."""
        real = self._real
        ends = np.flatnonzero(real.dones[:, 0]) + 1
        lengths = np.diff(ends, prepend=0)
        if not (long := np.flatnonzero(lengths >= self._length)).size:
            return
        episode = int(self._rng.choice(long))
        if episode not in self._start_by_episode:
            stop = ends[episode] - self._rng.integers(lengths[episode] - self._length + 1)
            steps = slice(stop - self._length, stop)
            true_TF = real.next_observations[steps, 0]
            self._guesses[steps] = self._second.guess(real.observations[steps, 0], true_TF)
            self._start_by_episode[episode] = steps.start
        self.starts.append(self._start_by_episode[episode])

    def sample(self, count: int) -> ReplayBufferSamples:
        steps = self._rng.choice(self.starts, count) + self._rng.integers(self._length, size=count)
        batch: ReplayBufferSamples = self._real._get_samples(steps)
        to_torch = self._real.to_torch
        return batch._replace(
            actions=to_torch(self._actions[steps]), next_observations=to_torch(self._guesses[steps])
        )


class TwoStepSAC(SAC):
    """Stable-Baselines3 collects the steps. Its update cannot weigh a batch, so this one takes its place."""

    def __init__(self, *arguments: Any, plan: SacSettings, second: SecondStep | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._plan = plan
        self.windows = second and Windows(self.replay_buffer, plan.context, second, options["seed"])
        self._second_noise = torch.Generator(self.device).manual_seed(options["seed"] + 1)
        self._actor_weights = [*self.actor.parameters(), self.log_ent_coef]
        self._critic_weights: list[Tensor] = list(self.critic.parameters())
        self._target_weights: list[Tensor] = list(self.critic_target.parameters())
        groups: list[dict[str, Any]] = [
            {"params": self.actor.parameters(), "lr": ACTOR_RATE},
            {"params": [self.log_ent_coef]},
        ]
        self._actor_optimiser = torch.optim.Adam(groups, CRITIC_RATE, fused=True)
        self._critic_optimiser = torch.optim.Adam(self._critic_weights, CRITIC_RATE, fused=True)

    def collect_rollouts(self, *arguments: Any, **options: Any) -> Any:
        collected = super().collect_rollouts(*arguments, **options)
        real: Any = self.replay_buffer
        block = slice(self.num_timesteps - self._plan.block, self.num_timesteps)
        # Plain SAC draws them too, so that it goes on to explore with the same noise.
        others = self.policy.scale_action(self.predict(real.observations[block, 0])[0])
        if self.windows:
            # Until learning starts, actions are random, and there is no policy to draw another.
            is_random = self.num_timesteps <= self.learning_starts
            self.windows.keep_other_actions(block, real.actions[block, 0] if is_random else others)
        return collected

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        plan = self._plan
        real: Any = self.replay_buffer
        extra = round(plan.alpha * batch_size)
        for _ in range(gradient_steps):
            self._step(real.sample(batch_size))
            if self.windows and self._n_updates % plan.interval == 0:
                self.windows.draw()
            if self.windows and self.windows.starts and self.num_timesteps > plan.synthetic_start:
                self._step(self.windows.sample(extra), extra / batch_size, self._second_noise)
            with torch.no_grad():
                torch._foreach_lerp_(self._target_weights, self._critic_weights, self.tau)
            self._n_updates += 1

    def _step(
        self, batch: ReplayBufferSamples, weight: float = 1, rng: torch.Generator | None = None
    ) -> None:
        """One step of Adam for the critics, and then one for the actor and the temperature."""
        log_temperature: Any = self.log_ent_coef
        temperature = log_temperature.detach().exp()
        actions_BU, log_probability_B1 = self._act(batch.observations, rng)
        with torch.no_grad():
            next_actions_BU, next_log_probability_B1 = self._act(batch.next_observations, rng)
            next_value_B1 = torch.minimum(*self.critic_target(batch.next_observations, next_actions_BU))
            soft_value_B1 = next_value_B1 - temperature * next_log_probability_B1
            target_B1 = batch.rewards + self.gamma * (1 - batch.dones) * soft_value_B1
        first, second = self.critic(batch.observations, batch.actions)
        critic_loss = (mse_loss(first, target_B1) + mse_loss(second, target_B1)) / 2
        _descend(self._critic_optimiser, self._critic_weights, weight * critic_loss)

        value_B1 = torch.minimum(*self.critic(batch.observations, actions_BU))
        actor_loss = (temperature * log_probability_B1 - value_B1).mean()
        entropy = -log_probability_B1.detach().mean()
        temperature_loss = log_temperature * (entropy - float(self.target_entropy))
        _descend(self._actor_optimiser, self._actor_weights, weight * (actor_loss + temperature_loss))

    def _act(self, states_BF: Tensor, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """A draw from the squashed Gaussian, and its log probability."""
        mean_BU, log_deviation_BU, _ = self.actor.get_action_dist_params(states_BF)
        noise_BU = torch.randn(mean_BU.shape, generator=rng, device=self.device)
        actions_BU = torch.tanh(mean_BU + log_deviation_BU.exp() * noise_BU)
        gaussian_BU = -(noise_BU**2 + math.log(2 * math.pi)) / 2 - log_deviation_BU
        return actions_BU, (gaussian_BU - torch.log(1 - actions_BU**2 + 1e-6)).sum(dim=1, keepdim=True)


def _descend(optimiser: torch.optim.Adam, weights: list[Any], loss: Tensor) -> None:
    """Naming the weights spares the actor's loss the critics' gradients."""
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient.contiguous()
    optimiser.step()
