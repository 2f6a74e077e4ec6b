"""A step of training, in which a row whose episode ends starts its next at once."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from llarp.envs.protocol import Array, Env, Info, Observation


class Stepped(NamedTuple):
    observation: Observation
    """What the next skills are chosen from. In a row that has ended, that is the start of a new episode."""
    rewards: Array
    terminated: Array
    truncated: Array
    info: Info
    """Of the step, and so of the old episode."""
    last: Observation
    """What the step led to, in the `truncated` rows alone."""


def step_on(env: Env, actions: Array) -> Stepped:
    """An environment in other processes has its own, which takes one exchange."""
    stepped: Stepped = env.step_on(actions) if hasattr(env, "step_on") else step_and_restart(env, actions)
    return stepped


def step_and_restart(env: Env, actions: Array) -> Stepped:
    observation, rewards, terminated, truncated, info = env.step(actions)
    truncated = truncated & ~terminated
    last = rows_of(observation, np.flatnonzero(truncated).tolist())
    if (terminated | truncated).any():
        observation = env.restart()
    return Stepped(observation, rewards, terminated, truncated, info, last)


def rows_of(observation: Observation, rows: Sequence[int]) -> Observation:
    """Copies."""
    return {
        key: column[rows] if isinstance(column, np.ndarray) else tuple(column[row] for row in rows)
        for key, column in (observation.items() if rows else ())
    }


def joined(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The rows of several observations, or of several infos."""
    parts = [part for part in parts if part]
    # Only some may have a mask. The others' rows allow everything.
    for like in [part["action_mask"][0] for part in parts if "action_mask" in part][:1]:
        parts = [{"action_mask": [[True] * len(like)] * len(part["holding"])} | part for part in parts]
    columns = {key: [*chain(*(part[key] for part in parts))] for key in (parts[0] if parts else ())}
    return {
        key: tuple(rows) if isinstance(rows[0], str | tuple | dict) else np.array(rows)
        for key, rows in columns.items()
    }
