"""Any Gymnasium environment with an image, a text goal and discrete actions, as the learner takes it."""

import contextlib
import enum
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image

from language_rearrangement.errors import InputError
from llarp.envs.protocol import Array, Info, Observation

MOST_STEPS = 1000
"""Of an episode, for an environment that sets no lower limit itself."""
TRAINING_SEEDS = 1 << 31, 1 << 32
"""Evaluation draws its seeds below these."""


@dataclass(frozen=True)
class Trial:
    """An episode to evaluate on, which is no more than a seed."""

    id: str
    split: str
    seed: int
    instruction: str
    family: str
    scene: str = ""
    flaw: None = None


@dataclass
class _Row:
    seed: int
    number: int
    observation: Mapping[str, Any]
    actions: list[int] = field(default_factory=list)
    success: bool = False
    ended: bool = False


def trials(name: str, count: int, seed: int) -> list[Trial]:
    seeds = np.random.default_rng(seed).choice(TRAINING_SEEDS[0], count, replace=False).tolist()
    split = name.rpartition(":")[2]
    with contextlib.closing(GymnasiumBatch(name, 1, image_size=1, seeds=seeds)) as env:
        texts = [env.reset()[0]["instruction"][0] for _ in seeds]
    return [Trial(f"{split}/{s}", split, s, text, split) for s, text in zip(seeds, texts, strict=True)]


class GymnasiumBatch(VectorEnv[Observation, Array, Array]):
    """Rows play `seeds` in order, or else training seeds at random. They restart on the step after an end."""

    def __init__(self, name: str, num_envs: int, *, image_size: int, seeds: Sequence[int] = ()) -> None:
        self._name, self._size, self._seeds = name, image_size, seeds
        self._envs = [make(name) for _ in range(num_envs)]
        first = self._envs[0]
        if not isinstance(first.action_space, spaces.Discrete):
            raise InputError(f"{name} must have discrete actions, and has {first.action_space}.")
        self._first_action, actions = int(first.action_space.start), int(first.action_space.n)
        self._image_key, self._text_key = _keys(name, _reset(first, 0))
        self.num_envs = num_envs
        self.single_action_space = spaces.Discrete(actions)
        self.action_space = batch_space(self.single_action_space, num_envs)
        listed = getattr(first.unwrapped, "actions", None)
        named = [(name, "") for name in listed.__members__] if isinstance(listed, enum.EnumMeta) else []
        declared = _declared(first)
        self.declares_skills = len(named) != actions == len(declared)
        skills = declared if self.declares_skills else named
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "skills": skills if len(skills) == actions else [(f"action {n}", "") for n in range(actions)],
            "max_episode_steps": int(
                getattr(first.spec, "max_episode_steps", 0)
                or first.metadata.get("max_episode_steps")
                or getattr(first.unwrapped, "max_steps", MOST_STEPS)
            ),
        }
        self._rows: dict[int, _Row] = {}
        self._dealt = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._dealt = 0
        for row in range(self.num_envs):
            self._deal(row)
        return self._observe()

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        for row in range(self.num_envs):
            if self._rows[row].ended:
                self._deal(row)
            else:
                rewards[row], terminated[row], truncated[row] = self._act(row, int(actions[row]))
        observation, info = self._observe()
        return observation, rewards, terminated, truncated, info

    def snapshot(self) -> dict[str, Any]:
        """An episode follows from its seed and its actions so far."""
        rows = [(row.seed, row.number, list(row.actions)) for row in self._rows.values()]
        return {"random": self.np_random.bit_generator.state, "dealt": self._dealt, "rows": rows}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.np_random.bit_generator.state, self._dealt = snapshot["random"], snapshot["dealt"]
        for row, (seed, number, actions) in enumerate(snapshot["rows"]):
            self._rows[row] = _Row(seed, number, _reset(self._envs[row], seed))
            for action in actions:
                self._act(row, action)

    def close_extras(self, **_: Any) -> None:
        for env in self._envs:
            env.close()

    def _deal(self, row: int) -> None:
        number, self._dealt = self._dealt, self._dealt + 1
        seed = (
            self._seeds[number % len(self._seeds)]
            if self._seeds
            else self.np_random.integers(*TRAINING_SEEDS)
        )
        self._rows[row] = _Row(int(seed), number, _reset(self._envs[row], int(seed)))

    def _act(self, row: int, action: int) -> tuple[float, bool, bool]:
        playing = self._rows[row]
        playing.observation, reward, terminated, truncated, info = self._envs[row].step(
            self._first_action + action
        )
        playing.actions.append(action)
        playing.success = bool(info.get("success", info.get("is_success", terminated and float(reward) > 0)))
        truncated = not terminated and (truncated or len(playing.actions) >= MOST_STEPS)
        playing.ended = terminated or truncated
        return float(reward), terminated, truncated

    def _observe(self) -> tuple[Observation, Info]:
        rows = list(self._rows.values())
        images = (Image.fromarray(row.observation[self._image_key]) for row in rows)
        observation = {
            "image": np.stack([np.asarray(image.resize((self._size, self._size))) for image in images]),
            "instruction": tuple(row.observation[self._text_key] for row in rows),
            "holding": np.array([bool(row.observation.get("holding", 0)) for row in rows], np.int64),
        }
        info = {
            "episode_number": np.array([row.number for row in rows]),
            "family": np.array([self._name.rpartition(":")[2]] * len(rows), object),
            "success": np.array([row.success for row in rows]),
            "valid": np.ones(len(rows), bool),
        }
        return observation, info


def make(name: str) -> gymnasium.Env[Any, Any]:
    if name.startswith(("BabyAI-", "MiniGrid-")):
        name = f"minigrid:{name}"
    try:
        env = gymnasium.make(name)
    except ImportError as error:
        raise InputError(f"cannot make {name}: install the package that provides it. ({error})") from error
    except (gymnasium.error.Error, TypeError, ValueError) as error:
        raise InputError(
            f"cannot make {name}: {error} Write env=MODULE:ID to import a module first."
        ) from error
    if any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__) and _shows_codes(env):
        from minigrid.wrappers import RGBImgPartialObsWrapper

        return RGBImgPartialObsWrapper(env)
    return env


def _shows_codes(env: Any) -> bool:
    """MiniGrid's own `image` holds the simulator's code for each cell in view, and no pixels."""
    return bool(env.observation_space["image"].shape[0] == env.unwrapped.agent_view_size)


def _reset(env: gymnasium.Env[Any, Any], seed: int) -> Any:
    # BabyAI prints a line for every level that it draws and rejects.
    with contextlib.redirect_stdout(io.StringIO()):
        return env.reset(seed=seed)[0]


def _keys(name: str, observation: object) -> tuple[str, str]:
    parts = observation if isinstance(observation, Mapping) else {}
    images = [
        key
        for key, part in parts.items()
        if isinstance(part, np.ndarray) and part.dtype == np.uint8 and part.shape[2:] == (3,)
    ]
    texts = [key for key, part in parts.items() if isinstance(part, str)]
    if len(images) != 1 or len(texts) != 1:
        raise InputError(
            f"{name} must observe a dictionary with one text and one uint8 image (height, width, 3). "
            f"Its images are {images}, and its texts {texts}. Register it with a wrapper that makes it so."
        )
    return images[0], texts[0]


def _declared(env: gymnasium.Env[Any, Any]) -> list[tuple[str, str]]:
    """Its `metadata["skills"]`, if that has a (verb, argument) for each action."""
    skills = env.metadata.get("skills")
    pairs = skills if isinstance(skills, Sequence) else ()
    return [(str(s[0]), str(s[1])) for s in pairs if isinstance(s, tuple | list) and len(s) == 2]
