"""Trajectories to forecast, played or read from a file. Shapes: T steps, F features, U actuators."""

import zipfile
import zlib
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from llarp.methods.dicl.forecaster import Floats
from llarp.methods.dicl.settings import DataSettings
from llarp_base.errors import InputError
from llarp_base.storage import user_path

Policy = Callable[[Floats], Floats]
MOST_BYTES = 1 << 30
_PERIODS = (8, 24)
_STRENGTH = 0.7
_NOISE = 0.1


class Trajectory(NamedTuple):
    states_TF: Floats
    actions_TU: Floats
    rewards_T: Floats


def make_env(name: str, setting: str, **options: Any) -> gymnasium.Env[Any, Any]:
    try:
        env = gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"cannot make {setting}={name}: {error}") from error
    observations = env.observation_space
    actions = env.action_space
    if not (isinstance(observations, Box) and isinstance(actions, Box) and actions.is_bounded()) or (
        len(observations.shape) != 1 or len(actions.shape) != 1
    ):
        raise InputError(
            f"{setting} needs vectors as observations and bounded ones as actions, unlike {name}."
        )
    return env


def trajectories(data: DataSettings, steps: int, seed: int, policy: Policy | None = None) -> list[Trajectory]:
    """Without a file or a `policy`, each is a gait of its own."""
    if data.file:
        return _read(data.file, data.trajectories, steps)
    # A robot that falls would end its trajectory before the forecast begins.
    falls = data.env.startswith(("Ant", "Hopper", "Humanoid-", "Walker2d"))
    options = {"terminate_when_unhealthy": False} if falls else {}
    with closing(make_env(data.env, "data.env", max_episode_steps=steps + 1, **options)) as env:
        rngs = (np.random.default_rng([seed, n]) for n in range(data.trajectories))
        return [_play(env, steps, policy or _gait(env.action_space, steps, rng), rng) for rng in rngs]


def _gait(space: Any, steps: int, rng: np.random.Generator) -> Policy:
    """With no feedback: the actuators swing with one period, each in its own phase, with noise."""
    phase_TU = 2 * np.pi * (np.arange(steps)[:, None] / rng.uniform(*_PERIODS) + rng.random(len(space.low)))
    swing_TU = (_STRENGTH * np.sin(phase_TU) + rng.normal(0, _NOISE, phase_TU.shape)).clip(-1, 1)
    actions = iter(space.low + (space.high - space.low) * (swing_TU + 1) / 2)
    return lambda _: next(actions)


def _play(env: Any, steps: int, policy: Policy, rng: np.random.Generator) -> Trajectory:
    states = [env.reset(seed=int(rng.integers(2**31)))[0]]
    actions = []
    rewards = []
    for _ in range(steps):
        actions.append(policy(states[-1]))
        state, reward, terminated, _, _ = env.step(actions[-1].astype(env.action_space.dtype))
        states.append(state)
        rewards.append(reward)
        if terminated and len(rewards) < steps:
            raise InputError(
                f"data.env ended after {len(rewards)} of {steps} steps. Give your own as data.file."
            )
    return Trajectory(*(np.array(part, float) for part in (states[:-1], actions, rewards)))


def _read(file: str, count: int, steps: int) -> list[Trajectory]:
    try:
        with zipfile.ZipFile(user_path(file)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        with np.load(user_path(file), allow_pickle=False) as stored:
            arrays = (
                []
                if size > MOST_BYTES
                else [stored[key].astype(float) for key in ("states", "actions", "rewards")]
            )
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise InputError(
            f"{file} must be from numpy.savez, with numbers in states, actions and rewards ({error})."
        ) from error
    if not arrays:
        raise InputError(f"{file} holds more than the limit of {MOST_BYTES >> 20:,} MiB.")
    states, actions, rewards = [array[None] for array in arrays] if arrays[0].ndim == 2 else arrays
    actions = actions[..., None] if actions.ndim == 2 else actions
    rewards = rewards[..., 0] if rewards.shape[2:] == (1,) else rewards
    if not (
        states.ndim == actions.ndim == 3
        and states.size
        and states.shape[:2] == actions.shape[:2] == rewards.shape
    ):
        raise InputError(
            f"{file}: states and actions must be trajectories by steps by features, and rewards "
            f"trajectories by steps. They are {', '.join(str(array.shape) for array in arrays)}."
        )
    if len(states) < count or states.shape[1] < steps:
        raise InputError(
            f"{file} has {len(states)} trajectories of {states.shape[1]} steps, and the settings need "
            f"{count} of {steps}. Lower data.trajectories, data.context, data.horizon or data.rest."
        )
    chosen = [array[:count, :steps] for array in (states, actions, rewards)]
    if not all(np.isfinite(array).all() for array in chosen):
        raise InputError(f"{file} has a value that is not finite.")
    return [Trajectory(*parts) for parts in zip(*chosen, strict=True)]
