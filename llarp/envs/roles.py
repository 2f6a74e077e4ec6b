"""Finds out by trial what someone else's wrappers are for. See docs/environments.md.

A wrapper that clips, scales or adds a bonus pays more when it is paid more. One that does not sets the task.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium
import numpy as np

from llarp.envs.game import Game, Roles
from llarp.envs.layers import layers
from llarp.envs.observations import Seen
from llarp.envs.protocol import Action
from llarp.envs.seeds import stream

_STEPS = 200
_STEPS_OF_A_GAME = 10_000
_MOST_LIVES = 20
_PRIZE = 1e6
"""Larger than any bonus."""


class Playable(Protocol):
    """A `CheckedEnv`."""

    env: gymnasium.Env[Any, Any]
    game: Game

    def reset(self, seed: int | None) -> Seen: ...

    def step(self, action: Action) -> Any: ...

    def give_up(self, seen: Seen) -> None: ...

    def random_action(self, seen: Seen, rng: np.random.Generator) -> Action: ...


def roles_in(env: Playable) -> Roles:
    """This spoils `env`."""
    stack = layers(env.env)
    # Gymnasium's own set no task, unless they are given a function for the reward.
    unknown = [
        depth
        for depth, layer in enumerate(stack[:-1])
        if isinstance(layer, gymnasium.RewardWrapper) or not _is_gymnasiums(type(layer).step)
    ]
    has_own_reset = not all(_is_gymnasiums(type(layer).reset) for layer in stack[:-1])
    may_have_lives = has_own_reset and _passes_resets_on(env)
    return Roles(next((depth for depth in unknown if _sets_the_task(env, depth)), -1), may_have_lives)


def _is_gymnasiums(method: Callable[..., Any]) -> bool:
    return str(getattr(method, "__module__", "")).startswith("gymnasium.")


def _passes_resets_on(env: Playable) -> bool:
    """A wrapper for lives does once the game has ended. One that restores a snapshot never does."""
    rng = stream(0, "roles")
    # What breaks the contract is named when it is played.
    with contextlib.suppress(Exception):
        env.give_up(env.reset(0))
        seen = env.reset(None)
        lives = 0
        # One that counts the lives itself takes no notice of giving up.
        for _ in range(_STEPS_OF_A_GAME):
            if env.game.was_reset or lives == _MOST_LIVES:
                break
            stepped = env.step(env.random_action(seen, rng))
            lives += stepped.ended
            seen = env.reset(None) if stepped.ended else stepped.seen
        return env.game.was_reset
    return True


def _sets_the_task(env: Playable, depth: int) -> bool:
    """Plays at random, while the wrapper gets a prize or a fine in place of each reward."""
    wrapper, beneath = layers(env.env)[depth : depth + 2]
    outer_step: Callable[..., Any] = wrapper.step
    inner_step: Callable[..., Any] = beneath.step
    rng = stream(0, "roles")
    paid: dict[float, list[float]] = {_PRIZE: [], -_PRIZE: []}
    offer = 0.0
    withheld: list[Any] = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        observation, reward, *rest = inner_step(*args, **kwargs)
        withheld.append(reward)
        return observation, offer, *rest

    def outer(*args: Any, **kwargs: Any) -> Any:
        nonlocal offer
        offer = float(rng.choice(list(paid)))
        withheld.clear()
        observation, reward, *rest = outer_step(*args, **kwargs)
        if withheld:
            paid[offer].append(float(reward))
        return observation, withheld[-1] if withheld else reward, *rest

    vars(wrapper)["step"], vars(beneath)["step"] = outer, inner
    try:
        seen = env.reset(0)
        for number in range(1, _STEPS):
            stepped = env.step(env.random_action(seen, rng))
            seen = env.reset(number) if stepped.ended else stepped.seen
        return any(prized <= fined for prized in paid[_PRIZE] for fined in paid[-_PRIZE])
    except Exception:  # To stumble over such a reward, as a logarithm does, it must have read it.
        return False
    finally:
        vars(wrapper)["step"], vars(beneath)["step"] = outer_step, inner_step
