"""After how many of the agent's steps someone else's episode runs out of time, by what it declares.

Any layer may declare a limit, which counts that layer's steps. Beneath a wrapper that repeats each action
four times, a `TimeLimit` of 40 leaves the agent 10:

    limit = min over the layers of ceil(declared · the agent's steps so far / the layer's steps so far)
"""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from llarp.envs.layers import declaring_depth, layers


class Limits:
    """Those of the episode that has just begun. `steps` are each layer's so far, by depth."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        stack = layers(env)
        task = len(stack) - 1
        stated = declaring_depth(stack, "max_episode_steps"), env.metadata.get("max_episode_steps")
        found = [stated, (task, getattr(env.unwrapped, "max_steps", None)), (task, _of_ale(env.unwrapped))]
        for depth, layer in enumerate(stack):
            if isinstance(layer, gymnasium.wrappers.TimeLimit):
                found.append((depth, layer._max_episode_steps))
        self._declared = _numbers(found)
        self._stated = _numbers([stated])

    def lowest(self, steps: Sequence[int]) -> int | None:
        """One that the episode has outlived is none. Some count one step more than they declare."""
        limits = (
            math.ceil(most * steps[0] / steps[depth]) if steps[depth] else most
            for depth, most in self._declared
            if steps[depth] <= most + 1
        )
        return min(limits, default=None)

    def is_up(self, steps: Sequence[int]) -> bool:
        """The metadata's limit holds even if the environment leaves it to its caller."""
        return any(steps[depth] >= most for depth, most in self._stated)


def _numbers(found: Sequence[tuple[int, object]]) -> list[tuple[int, int]]:
    return [
        (depth, int(most))
        for depth, most in found
        if isinstance(most, int | float | np.integer | np.floating) and 1 <= most < 1e9
    ]


def _of_ale(game: Any) -> float | None:
    """ALE counts frames, and a step skips some: a number of them, or any from a range."""
    if not (hasattr(game, "ale") and hasattr(game, "_frameskip")):
        return None
    return float(game.ale.getInt("max_num_frames_per_episode") / np.min(game._frameskip))
