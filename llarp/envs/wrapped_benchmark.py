"""The benchmark inside Gymnasium wrappers. It keeps its skills' names, its families and its splits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np

from language_rearrangement import Episode
from language_rearrangement.catalogue import STOP
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.task import Task
from language_rearrangement.worlds import World
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.making import make, names_in
from llarp.envs.protocol import Info, Observation
from llarp_base.errors import InputError


def wrapped_world(name: str, kwargs: Mapping[str, Any] | None = None) -> World | None:
    """The benchmark's world, if the environment `name` wraps the benchmark."""
    if len(names_in(name)) > 1:
        return None
    with closing(make(name, kwargs)) as env:
        return env.unwrapped.world if isinstance(env.unwrapped, RearrangementEnv) else None


def wrapped_pools(name: str, kwargs: Mapping[str, Any] | None = None) -> Iterator[Sequence[Episode]]:
    """For each environment in `name` that wraps the benchmark, the episodes that it draws from."""
    for one in names_in(name):
        with closing(make(one, kwargs)) as env:
            if isinstance(env.unwrapped, RearrangementEnv):
                yield env.unwrapped.episodes


class WrappedBenchmark(GymnasiumBatch):
    """Rows play `episodes` in order, or else those that the wrapped environment draws."""

    def __init__(
        self, name: str, num_envs: int, *, image_size: int, episodes: Sequence[Episode] = (), **options: Any
    ) -> None:
        super().__init__(
            name, num_envs, image_size=image_size, seeds=[episode.seed for episode in episodes], **options
        )
        self._episodes = episodes
        self._inner = [cast(RearrangementEnv, one.env.unwrapped) for one in self._envs.values()]
        self.requires_stop = self._inner[0].action_space.contains(STOP)

    @property
    def tasks(self) -> dict[int, Task]:
        """Privileged: each row's goal and state."""
        return {row: env.task for row, env in enumerate(self._inner)}

    def expert_skills(self, rows: Sequence[int]) -> list[int]:
        if self.metadata["skills"] != self._inner[0].metadata["skills"]:
            raise InputError(f"the planner cannot play {self._name}, whose actions are not the benchmark's.")
        return [self._inner[row].task.planner_skill() for row in rows]

    def _deal(self, row: int) -> None:
        if self._episodes:
            self._inner[row].play_only(self._episodes[self._dealt % len(self._episodes)])
        super()._deal(row)

    def _observe(self) -> tuple[Observation, Info]:
        observation, info = super()._observe()
        tasks = [env.task for env in self._inner]
        info["family"] = np.array([task.episode.family for task in tasks], object)
        info["valid"] &= np.array([task.last_valid for task in tasks])
        return observation, info
