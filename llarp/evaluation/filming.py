"""Frames of someone else's environment as it is played: its cameras', or else its own renderings."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from llarp.config.settings import MachineSettings
from llarp.envs.making import with_traceback
from llarp.envs.protocol import Array, Info, Observation, interface_of
from llarp.evaluation import animation
from llarp.evaluation.agents import as_batch
from llarp.evaluation.runner import Played
from llarp_base.errors import InputError

_Settings = TypeVar("_Settings", bound=MachineSettings)
_UNSEEN_IMAGE_SIZE = 16


class Filming:
    """Stands in for a `GymnasiumBatch`, and keeps the frames of its first `episodes`, by their number."""

    def __init__(self, env: Any, episodes: int, most_steps: int = animation.MOST_STEPS) -> None:
        self._env = env
        self._episodes = episodes
        self._most_steps = most_steps
        self.frames: dict[int, list[Array]] = defaultdict(list)
        """Of its cameras side by side, or else its renderings."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        observation, info = self._env.reset(seed=seed, options=options)
        self._note(info)
        return observation, info

    def step(self, actions: Array) -> Any:
        stepped = self._env.step(actions)
        self._note(stepped[-1])
        return stepped

    def _note(self, info: Info) -> None:
        for row, number in enumerate(info["episode_number"].tolist()):
            if number < self._episodes and len(self.frames[number]) <= self._most_steps:
                self.frames[number].append(self._frame(row))

    def _frame(self, row: int) -> Array:
        if interface_of(self._env).cameras:
            frames = list(map(Image.fromarray, self._env.frames(row)))
            return np.hstack([frame.resize(frames[0].size) for frame in frames])
        try:
            rendering = Image.fromarray(self._env.rendering(row)).convert("RGB")
        except Exception as error:  # Someone else's renderer can fail in any way.
            raise InputError(f"the environment cannot render: {with_traceback(error)}") from error
        return np.asarray(ImageOps.pad(rendering, (animation.SIZE, animation.SIZE)))


def able_to_render(settings: _Settings) -> _Settings:
    return replace(settings, env_kwargs={**(settings.env_kwargs or {}), "render_mode": "rgb_array"})


def rendered(played: Played, make_env: animation.MakeEnv) -> list[Array]:
    """It is played again, in an environment that is `able_to_render`."""
    with closing(Filming(make_env([played.episode], 1, _UNSEEN_IMAGE_SIZE), episodes=1)) as env:
        env.reset()
        for skill in played.skills[: animation.MOST_STEPS]:
            env.step(as_batch({0: skill}, 1, interface_of(env)))
        return env.frames[0]
