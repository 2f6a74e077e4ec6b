"""Environments that play by a script, so that every contestant gets the very same episodes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from llarp.envs.protocol import Array
from llarp.envs.restarting import Stepped, step_on


class Scripted:
    """For `steps` steps, ignores the skills it is given and plays the planner's, or else random ones."""

    def __init__(self, env: Any, follow_planner: bool, steps: int) -> None:
        self.env = env
        self._follow_planner = follow_planner
        self._steps = steps
        self.num_envs = env.num_envs
        self.metadata = env.metadata
        self.works_elsewhere = env.works_elsewhere
        self.look_ahead = env.look_ahead
        self.restart = env.restart
        self.close = env.close
        self.snapshot = env.snapshot
        self.restore = env.restore
        self._script: Iterator[Array] = iter(())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Plays the whole script once beforehand, so that the planner's time is not measured."""
        script = list(
            np.random.default_rng(0).integers(len(self.metadata["skills"]), size=(self._steps, self.num_envs))
        )
        if self._follow_planner:
            self.env.reset(seed=seed)
            for skills in script:
                skills[:] = self.env.expert_skills(range(self.num_envs))
                step_on(self.env, skills)
        self._script = iter(script)
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.env.step(next(self._script))

    def step_on(self, actions: Any) -> Stepped:
        return step_on(self.env, next(self._script))
