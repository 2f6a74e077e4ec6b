"""The running statistics of wrappers such as `NormalizeObservation`.

A policy only understands observations under the statistics that it was trained with. So they are a value of
their own, which a task's instances share, a policy is saved with, and an evaluation holds still.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from llarp.envs.layers import layers
from llarp_base.errors import InputError

Moments = dict[str, dict[str, Any]]
"""By normaliser: its `mean`, `var` and `count`. They are arrays and numbers in play, and JSON in a file."""
_FIELDS = "mean", "var", "count"
_DEPTH = 4
"""Of the containers that are searched, which may hold themselves."""


@dataclass
class Statistics:
    moments: Moments = field(default_factory=dict)
    """Replaced, and never changed in place. A normaliser that it lacks keeps its own."""
    is_running: bool = False


class Normalisers:
    """Whatever has the three fields: a wrapper, or what it holds, also in dictionaries, lists and tuples."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        # One that its author has frozen needs nothing from us.
        self._wrappers = [layer for layer in layers(env)[:-1] if getattr(layer, "update_running_mean", True)]
        self._found: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.as_made: Moments = {}
        self.find_more()

    def find_more(self) -> bool:
        """Whether there are new ones. A wrapper may make them once it has seen an observation."""
        self._found = {}
        for wrapper in self._wrappers:
            for path, fields in _holders(vars(wrapper)):
                name = " ".join([type(wrapper).__name__, *path[1:]])
                self._found[f"{name} {len(self._found)}" if name in self._found else name] = wrapper, fields
        known = self.as_made
        self.as_made = self.moments() | known
        return len(self.as_made) > len(known)

    def moments(self) -> Moments:
        return {name: _copied(fields) for name, (_, fields) in self._found.items()}

    def begin_episode(self) -> None:
        """`NormalizeReward` would carry a truncated episode's return into the next, which no seed repeats."""
        for wrapper, _ in self._found.values():
            if isinstance(wrapper, gymnasium.wrappers.NormalizeReward):
                wrapper.discounted_reward = np.zeros(1)

    @contextlib.contextmanager
    def under(self, statistics: Statistics) -> Iterator[None]:
        for name, (wrapper, fields) in self._found.items():
            fields.update(_copied(statistics.moments.get(name, self.as_made[name])))
            if hasattr(wrapper, "update_running_mean"):
                wrapper.update_running_mean = statistics.is_running
        yield
        if statistics.is_running:
            statistics.moments = self.moments()


class Held(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The normalisers beneath it stay at `moments`, as they do in an evaluation."""

    def __init__(self, env: gymnasium.Env[Any, Any], moments: Moments) -> None:
        super().__init__(env)
        self._statistics = Statistics(moments)
        self._normalisers = Normalisers(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._normalisers.under(self._statistics):
            returned = self.env.reset(seed=seed, options=options)
        if self._normalisers.find_more():
            return self.reset(seed=seed, options=options)
        if lacking := of_observations(self._statistics.moments).keys() - self._normalisers.as_made.keys():
            raise InputError(f"the policy was trained with {min(lacking)}, which this environment lacks.")
        return returned

    def step(self, action: Any) -> Any:
        with self._normalisers.under(self._statistics):
            return self.env.step(action)


def _holders(held: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each one's fields, and the keys that lead to it."""
    fields = held if isinstance(held, dict) else getattr(held, "__dict__", {})
    if isinstance(fields, dict) and fields.keys() >= set(_FIELDS) and not isinstance(held, gymnasium.Env):
        yield path, fields
    if isinstance(held, dict | list | tuple) and len(path) < _DEPTH:
        for key, part in held.items() if isinstance(held, dict) else enumerate(held):
            yield from _holders(part, (*path, str(key)))


def _copied(fields: Mapping[str, Any]) -> dict[str, Any]:
    """In the types that JSON gives back, so that a resumed run rounds alike."""
    arrays = {key: np.asarray(fields[key]) for key in _FIELDS}
    return {
        key: array.astype(float if array.dtype.kind == "f" else int) if array.ndim else array.item()
        for key, array in arrays.items()
    }


def as_json(moments: Moments) -> Moments:
    return {name: {key: np.asarray(x).tolist() for key, x in its.items()} for name, its in moments.items()}


def of_task(by_task: Mapping[str, Moments], split: str) -> Moments:
    """In a task that is new to it, a policy still needs the scale that it knows."""
    return by_task.get(split) or next(iter(by_task.values()), {})


def taken_over(own: Moments, others: Moments) -> Moments:
    """`own`, with those of `others` that are of the same kind of normaliser and have the same size."""
    alike = (n for n in own if n in others and np.shape(others[n]["mean"]) == np.shape(own[n]["mean"]))
    return own | {name: _copied(others[name]) for name in alike}


def of_observations(moments: Moments) -> Moments:
    return {name: its for name, its in moments.items() if "Reward" not in name}
