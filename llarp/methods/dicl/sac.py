"""DICL-SAC: Stable-Baselines3's SAC, whose batches also hold a few forecast transitions.

Shapes: T real steps of an episode, H of them forecast, F features.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import DummyVecEnv

from llarp.methods.dicl.forecaster import Floats, Forecaster
from llarp.methods.dicl.replay import Rewinding
from llarp.methods.dicl.second_step import SecondStep, TwoStepSAC
from llarp.methods.dicl.settings import ACTOR_RATE, CRITIC_RATE, SacSettings
from llarp.methods.dicl.trajectories import make_env
from llarp_base.errors import InputError

Successors = Callable[[Floats, Floats], Floats]
"""From the states TF so far and the true ones HF after them, a guess HF at each of those."""

_TEST_SEED = 2**31 + 1


def simulated(shown: Floats, true: Floats) -> Floats:
    """Marks the control in which the simulator gives each other action's reward and next state."""
    return true


def conditions(forecaster: Forecaster, point: str) -> dict[tuple[str, str], Successors | None]:
    """By a short name and a label."""
    return {
        ("plain", "SAC"): None,
        ("dicl", "DICL-SAC"): lambda shown, true: getattr(forecaster.fit(shown).one_step_ahead(true), point),
        ("same", "next state = this state"): lambda shown, true: np.vstack([shown[-1:], true[:-1]]),
        ("true", "next state = the true one"): lambda shown, true: true,
    }


class JoinedBuffer(ReplayBuffer):
    """A batch of b real transitions gets alpha * b synthetic ones, rounded.

    Its mean loss is then the paper's, mean(real) + alpha * mean(synthetic), over the constant 1 + alpha.
    """

    def __init__(self, *arguments: Any, alpha: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.synthetic = ReplayBuffer(*arguments, **options)
        self._alpha = alpha

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        real = super().sample(batch_size, env)
        extra = round(self._alpha * batch_size)
        if not (extra and self.synthetic.size()):
            return real
        pairs = zip(real[:5], self.synthetic.sample(extra, env)[:5], strict=True)
        return ReplayBufferSamples(*(torch.cat(pair) for pair in pairs))


class Augment(BaseCallback):
    """After each block, adds (s, another action of the policy, r, guessed next s) for some of its steps."""

    def __init__(
        self, settings: SacSettings, successors: Successors, seed: int, simulator: Rewinding | None = None
    ) -> None:
        super().__init__()
        self._simulator = simulator
        self._settings = settings
        self._successors = successors
        self._rng = np.random.default_rng(seed)

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        settings = self._settings
        real = model.replay_buffer
        stretch = self._stretch(real)
        least = settings.context + settings.forecasts
        if model.num_timesteps < settings.synthetic_start or len(stretch) < least:
            return
        shown = int(self._rng.integers(settings.context, len(stretch) - settings.forecasts + 1))
        steps = stretch[shown - 1 : shown - 1 + settings.forecasts]
        guesses_HF = self._successors(real.observations[stretch[:shown], 0], real.observations[steps + 1, 0])
        # The policy has not changed during the block, so it can draw the second actions now.
        for _ in range(settings.draws):
            others = model.predict(real.observations[steps, 0])[0]
            for step, guess, action in zip(steps, guesses_HF, others, strict=True):
                # The series goes on with a new episode, which is no next state to bootstrap from.
                if real.timeouts[step, 0]:
                    continue
                guessed = guess, real.rewards[step], real.dones[step, 0]
                state, reward, ended = self._simulator.instead(step, action) if self._simulator else guessed
                scaled = model.policy.scale_action(action)
                real.synthetic.add(
                    real.observations[step], state[None], scaled, reward, np.array([ended]), [{}]
                )

    def _stretch(self, real: ReplayBuffer) -> NDArray[np.int64]:
        """The consecutive steps that may be shown and forecast."""
        settings = self._settings
        if settings.across:
            return np.arange(max(real.pos - settings.context - settings.forecasts, 0), real.pos)
        block = np.arange(real.pos - settings.block, real.pos)
        return max(np.split(block, np.flatnonzero(real.dones[block, 0]) + 1), key=len)


class _Tests(BaseCallback):
    """The greedy policy's mean return on the same episodes, after each block's updates."""

    def __init__(self, settings: SacSettings) -> None:
        super().__init__()
        self._settings = settings
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps > self._settings.real_start:
            self._on_training_end()

    def _on_training_end(self) -> None:
        name = self._settings.env
        count = self._settings.tests
        with closing(DummyVecEnv([lambda: Monitor(make_env(name, "sac.env"))] * count)) as envs:
            envs.seed(_TEST_SEED)
            self.returns.append(float(np.mean(evaluate_policy(self.model, envs, count)[0])))


class _TwoRates(SAC):
    def _update_learning_rate(self, optimizers: Any) -> None:
        for optimiser in optimizers:
            update_learning_rate(optimiser, ACTOR_RATE if optimiser is self.actor.optimizer else CRITIC_RATE)


def train(
    settings: SacSettings, successors: Successors | None, seed: int, device: str
) -> tuple[SAC, list[float]]:
    """The agent, and the returns of its tests or else its own episodes. No `successors` is plain SAC."""
    make = partial(make_env, settings.env, "sac.env")
    simulator = Rewinding(make(), make()) if successors is simulated else None
    kind = partial(
        _TwoRates, replay_buffer_class=JoinedBuffer, replay_buffer_kwargs={"alpha": settings.alpha}
    )
    augment = successors and Augment(settings, successors, seed, simulator)
    model, returns = _learn(kind, simulator or make(), settings, seed, device, augment)
    if successors and not model.replay_buffer.synthetic.size():
        raise InputError("no episode was as long as sac.context and sac.forecasts together. Lower them.")
    return model, returns


def train_in_two_steps(
    settings: SacSettings, second: SecondStep | None, seed: int, device: str
) -> tuple[SAC, list[float]]:
    """As `train`, in the paper's way."""
    kind = partial(TwoStepSAC, plan=settings, second=second)
    model, returns = _learn(kind, make_env(settings.env, "sac.env"), settings, seed, device)
    if second and not model.windows.starts:
        raise InputError("no episode of sac.context steps was drawn. Lower it, or raise sac.steps.")
    return model, returns


def _learn(
    kind: Callable[..., SAC],
    env: Any,
    settings: SacSettings,
    seed: int,
    device: str,
    augment: Augment | None = None,
) -> tuple[Any, list[float]]:
    with closing(Monitor(env)) as monitored:
        model = kind(
            "MlpPolicy",
            monitored,
            buffer_size=(settings.steps + settings.block) * settings.draws,
            learning_starts=settings.real_start,
            batch_size=settings.batch,
            train_freq=settings.block,
            gradient_steps=settings.block * settings.updates,
            policy_kwargs={"net_arch": [settings.width] * 2},
            seed=seed,
            device=device,
        )
        model.set_logger(Logger(None, []))
        tests = _Tests(settings)
        model.learn(settings.steps, list(filter(None, [augment, tests if settings.tests else None])))
        return model, tests.returns or monitored.get_episode_rewards()
