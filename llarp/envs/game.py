"""The task beneath its wrappers, which may clip or scale its rewards, and cut its episodes into lives."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from llarp.envs.layers import layers


class Roles(NamedTuple):
    """What an environment's wrappers are for. `roles.py` finds that out."""

    payer: int = -1
    """The depth of the layer that sets the task."""
    may_have_lives: bool = False


class _StartsOver(BaseException):
    """Stops a reset on its way to the task. No wrapper's `except Exception` may swallow it."""


class Game:
    """Listens to every layer's `step` and to the task's `reset`, which it replaces on that one instance."""

    def __init__(self, env: gymnasium.Env[Any, Any], roles: Roles) -> None:
        self._env = env
        self._stack = layers(env)
        for layer in self._stack:
            if isinstance(layer, wrappers.AtariPreprocessing):
                # Its reset begins a new game, so nothing could go on after a life.
                layer.terminal_on_life_loss = False

        self._payer = roles.payer % len(self._stack)
        self._may_have_lives = roles.may_have_lives
        self._forget_steps()
        self.steps = [0] * len(self._stack)
        """By depth, those that each layer has taken in this episode."""
        self.received: list[Any] = [None] * len(self._stack)
        """By depth, the latest action."""
        self._is_running = False
        self.was_reset = False
        self._refuses_reset = False
        self._gives_up = False

        self._task_reset = env.unwrapped.reset
        self._own_steps: list[Callable[..., Any]] = [layer.step for layer in self._stack]
        vars(env.unwrapped)["reset"] = self._heard_reset
        for depth, layer in enumerate(self._stack):
            vars(layer)["step"] = partial(self._heard_step, depth)

    def close(self) -> None:
        """Stops listening, since an environment's maker may hand out the same instance again."""
        vars(self._env.unwrapped)["reset"] = self._task_reset
        for layer, step in zip(self._stack, self._own_steps, strict=True):
            vars(layer)["step"] = step

    def reset(self, seed: int | None) -> Any:
        self.was_reset = False
        returned = self._env.reset(seed=seed)
        self._forget_steps()
        self.steps = [0] * len(self._stack)
        return returned

    @property
    def goes_on(self) -> bool:
        """Whether the last reset has only begun the next life."""
        return self._may_have_lives and self._is_running and not self.was_reset

    def give_up(self, action: Any) -> None:
        """Ends the game with this step, so that a wrapper for lives passes the next reset on."""
        self._gives_up = True
        self._env.step(action)
        self._gives_up = False

    def next_life(self) -> Any:
        """After a termination, what `reset` returns if that only ended a life. Otherwise None."""
        if not (self._is_running and self._may_have_lives):
            return None
        self._refuses_reset = True
        try:
            return self._env.reset()
        except _StartsOver:
            # A wrapper has ended the episode for good, as one does that sets a goal.
            self._may_have_lives = False
            return None
        finally:
            self._refuses_reset = False

    def take_reward(self, terminated: bool) -> float | None:
        """What the task has paid since the last call. None if it took no step, or pays no plain number."""
        paid, ended = self._paid, self._terminated
        self._forget_steps()
        # A goal may be too far for the probe to reach. No clipping or scaling changes a reward's sign.
        for depth in range(self._payer if terminated else 0):
            if ended[depth] and not ended[depth + 1]:
                given, got = _total(paid[depth]), _total(paid[depth + 1])
                if given is not None and np.sign(given) != np.sign(got or 0):
                    return given
        return _total(paid[self._payer])

    def _forget_steps(self) -> None:
        self._paid: list[list[Any]] = [[] for _ in self._stack]
        self._terminated = [False] * len(self._stack)

    def _heard_reset(self, *args: Any, **kwargs: Any) -> Any:
        if self._refuses_reset:
            raise _StartsOver
        returned = self._task_reset(*args, **kwargs)
        self.was_reset = True
        self._is_running = True
        return returned

    def _heard_step(self, depth: int, /, action: Any, *args: Any, **kwargs: Any) -> Any:
        self.steps[depth] += 1
        self.received[depth] = action
        # A step that calls itself has summed those rewards already.
        before = self._paid[depth]
        returned = self._own_steps[depth](action, *args, **kwargs)
        if not (isinstance(returned, tuple | list) and len(returned) == 5):
            return returned  # `CheckedEnv` names what breaks the contract.
        observation, reward, terminated, truncated, info = returned
        if depth == len(self._stack) - 1:
            if self._gives_up:
                terminated = truncated = True
            self._is_running = not (_is_set(terminated) or _is_set(truncated))
        self._paid[depth] = [*before, reward]
        self._terminated[depth] = _is_set(terminated)
        return observation, reward, terminated, truncated, info


def _total(rewards: list[Any]) -> float | None:
    """None if there are none, or they are no plain numbers."""
    plain = [np.asarray(reward, object).squeeze()[()] for reward in rewards]
    return float(sum(plain)) if plain and all(isinstance(reward, Real) for reward in plain) else None


def is_won(terminated: bool, own_reward: float) -> bool:
    """Success, where a task does not report it. `own_reward` is that of the last step."""
    return bool(terminated and own_reward > 0)


def _is_set(flag: Any) -> bool:
    return flag if isinstance(flag, bool) else bool(np.any(flag))
