"""Frames of someone else's environment: its cameras' as it is played, or its own renderings afterwards."""

import sys
from collections import defaultdict
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from llarp.config.settings import MachineSettings
from llarp.envs.forking import in_a_fork
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.protocol import Array, Info, Observation, interface_of
from llarp.evaluation import animation
from llarp.evaluation.agents import as_batch
from llarp.evaluation.runner import Played
from llarp.evaluation.spec import UNSEEN_IMAGE_SIZE

_RENDERING_SECONDS = 300


class Filming:
    """Stands in for a `GymnasiumBatch`, and keeps the frames of its first `episodes`, by their number."""

    def __init__(self, env: Any, episodes: int, most_steps: int = animation.MOST_STEPS) -> None:
        self._env = env
        self._episodes = episodes
        self._most_steps = most_steps
        self.frames: dict[int, list[Array]] = defaultdict(list)
        """Of its cameras side by side."""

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
                cameras = list(map(Image.fromarray, self._env.frames(row)))
                alike = [np.asarray(frame.resize(cameras[0].size)) for frame in cameras]
                self.frames[number].append(np.hstack(alike))


def rendered(
    played: Played, settings: MachineSettings, most_steps: int = animation.MOST_STEPS
) -> list[Array]:
    """An episode's start and first steps, played again. An `InputError` says why they cannot be drawn."""
    episode = played.episode
    keywords = {**(settings.env_kwargs or {}), "render_mode": "rgb_array"}

    def frames() -> list[Array]:
        made = GymnasiumBatch(
            str(settings.env),
            1,
            image_size=UNSEEN_IMAGE_SIZE,
            seeds=[episode.seed],
            splits=[episode.split],
            kwargs=keywords,
        )
        with closing(made) as env:
            env.reset()
            drawn = [_square(env.rendering(0))]
            for skill in played.skills[:most_steps]:
                env.step(as_batch({0: skill}, 1, interface_of(env)))
                drawn.append(_square(env.rendering(0)))
            return drawn

    # On a server without OpenGL a renderer may abort its process. On a Mac it may not survive a fork.
    return in_a_fork(frames, _RENDERING_SECONDS) if sys.platform == "linux" else frames()


def _square(rendering: Array) -> Array:
    return np.asarray(ImageOps.pad(Image.fromarray(rendering).convert("RGB"), (animation.SIZE,) * 2))
