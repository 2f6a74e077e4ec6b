"""Someone else's actions, as agents see them: skills that count from 0, parts, numbers or offered texts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from llarp.common.interface import Interface
from llarp.envs.protocol import Action, Array
from llarp_base.errors import InputError

MOST_CHOICES = 100_000
"""Of all the parts of an action together."""
_FAR = 1e6
"""Bounds beyond this stand for none."""


class Actions:
    def __init__(self, space: object, env: str) -> None:
        self.space: Any = space
        self.count = 1
        """Of skills."""
        self.interface = Interface()
        """What it says of actions."""
        if isinstance(space, spaces.Discrete):
            self.count = int(space.n)
        elif isinstance(space, spaces.Text):
            self.interface = Interface(offers_texts=True)
        elif isinstance(space, spaces.MultiDiscrete) and space.nvec.size * space.nvec.max() <= MOST_CHOICES:
            self.interface = Interface(parts=tuple(space.nvec.ravel().tolist()))
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.interface = _of_bounds(space.low.ravel().astype(float), space.high.ravel().astype(float))
        else:
            raise InputError(
                f"{env} must have Discrete, MultiDiscrete or Text actions, or a Box of floats, "
                f"and has {space}."
            )

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a number that lacks a bound has None."""
        space = self.space
        if isinstance(space, spaces.Text):
            return {"kind": "Text"}
        if isinstance(space, spaces.Box):
            arrays = {"low": space.low, "high": space.high}
        else:
            arrays = {"start": space.start, "n": space.nvec if self.interface.parts else space.n}
        lists = {
            key: np.where(np.isinf(array), np.array(None), array).tolist() for key, array in arrays.items()
        }
        return {"kind": "Box" if "low" in lists else "Discrete", "dtype": space.dtype.name, **lists}

    @classmethod
    def of_json(cls, stored: Mapping[str, Any], env: str) -> "Actions":
        if stored["kind"] == "Text":
            return cls(spaces.Text(1), env)
        dtype = np.dtype(stored["dtype"]).type
        if stored["kind"] == "Box":
            low, high = (np.array(stored[key], dtype) for key in ("low", "high"))
            bounds = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
            return cls(spaces.Box(*bounds, dtype=dtype), env)
        if isinstance(stored["n"], list):
            return cls(spaces.MultiDiscrete(stored["n"], dtype, start=stored["start"]), env)
        return cls(spaces.Discrete(stored["n"], start=stored["start"]), env)

    def for_env(self, action: Action, offered: Sequence[str] = ()) -> Any:
        space = self.space
        if self.interface.offers_texts:
            return offered[int(np.asarray(action))]
        if not self.interface.action_width:
            return int(space.start) + int(np.asarray(action))
        shaped = np.reshape(action, space.shape).astype(space.dtype)
        return shaped + space.start if self.interface.parts else shaped.clip(space.low, space.high)

    def of_env(self, given: Any, offered: Sequence[str] = ()) -> Action:
        """The inverse of `for_env`. A `ValueError` says that there is no such action."""
        space = self.space
        if self.interface.offers_texts:
            return list(offered).index(given)
        if self.interface.centre:
            numbers = np.reshape(given, space.shape).astype(np.float32)
            if not np.isfinite(numbers).all():
                raise ValueError(f"the action {given} is not finite")
            return list(numbers.ravel().tolist())
        if not space.contains(np.asarray(given, space.dtype)[()]):
            raise ValueError(f"the action {given} is not in {space}")
        counted = np.asarray(given - space.start)
        return list(counted.ravel().tolist()) if self.interface.parts else int(counted)


def checked_action(action: Any, interface: Interface, choices: int) -> Action:
    """From someone else's agent. A `ValueError` says that it is none."""
    given = np.asarray(action.tolist() if hasattr(action, "tolist") else action)
    if given.shape == ((interface.action_width,) if interface.action_width else ()):
        if interface.centre and given.dtype.kind in "iuf" and np.isfinite(given).all():
            return list(given.astype(np.float32).tolist())
        if given.dtype.kind in "biu" and (given >= 0).all() and (given < (interface.parts or choices)).all():
            return list(given.tolist()) if interface.parts else int(given)
    raise ValueError(action)


def random_action(interface: Interface, choices: Array, rng: np.random.Generator) -> Action:
    """Uniform. `choices` are the skills or the offered texts that can be chosen."""
    if interface.parts:
        return list(rng.integers(interface.parts).tolist())
    if interface.centre:
        numbers = interface.centre + interface.radius * rng.uniform(-1, 1, len(interface.centre))
        return list(numbers.astype(np.float32).tolist())
    return int(choices[rng.integers(len(choices))])


def _of_bounds(low: Array, high: Array) -> Interface:
    is_bounded = (low > -_FAR) & (high < _FAR) & (low < high)
    # Around 0, a number such as one from 5 to infinity would be clipped to its bound at every draw.
    start = np.select([low > 0, high < 0], [low + 1, high - 1], 0)
    low = np.where(is_bounded, low, start - 1)
    high = np.where(is_bounded, high, start + 1)
    return Interface(centre=tuple(((low + high) / 2).tolist()), radius=tuple(((high - low) / 2).tolist()))
