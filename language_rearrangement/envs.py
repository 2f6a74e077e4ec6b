"""The benchmark as Gymnasium environments, batched and single. See docs/benchmark.md."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from language_rearrangement.catalogue import MAX_STEPS, SKILLS, SKILLS_WITH_STOP
from language_rearrangement.dealing import Dealer
from language_rearrangement.episodes.generator import evaluation_episodes, training_episodes
from language_rearrangement.episodes.record import MAX_INSTRUCTION_CHARACTERS, Episode
from language_rearrangement.sentence_space import Sentence
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds import Frames, World
from language_rearrangement.worlds.builtin import BuiltinWorld
from llarp_base.errors import InputError, unknown

Observation = dict[str, Any]
Info = dict[str, Any]
Array = NDArray[Any]
_Deal = tuple[int, int | None]
"""An episode's index, and the seed to play it under in place of its own."""

MAX_IMAGE_SIZE = 2048
_LENIENT_SHARE = 2 / 3
_DRAW = "all", "needed", "none"
_METADATA = {"render_modes": ["rgb_array"], "render_fps": 2, "max_episode_steps": MAX_STEPS}


class RearrangementVectorEnv(VectorEnv[Observation, Array, Array]):
    """`num_envs` episodes at once. A row that has ended restarts on its next step, which ignores its skill.

    With `shuffle`, rows draw episodes and starting spots at random. Without it they take the episodes in
    order, each under its own seed, and begin again after the last.

    `draw="needed"` leaves out the frames that no skill is chosen from: an episode's last if it terminated,
    and those of episodes that are taken in order once more. The row then keeps the frame that it had.
    With the option `group_size`, `reset` gives so many neighbouring rows the very same episode. With
    `reset_mask`, it restarts only those rows. `max_episode_steps` is Gymnasium's name for `max_steps`.
    Without `copy`, an observation's frames hold only until the next step.
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        split: str = "train",
        episodes: Sequence[Episode] | None = None,
        shuffle: bool = True,
        world: World | None = None,
        image_size: int = 224,
        reward: str = "paper",
        require_stop: bool = False,
        patience: int | None = None,
        max_steps: int | None = None,
        max_episode_steps: int | None = None,
        max_invalid: int | None = None,
        render_mode: str | None = None,
        draw: str = "all",
        forgiven: int = 0,
        copy: bool = True,
    ) -> None:
        self._world: World = world or BuiltinWorld()
        if episodes is None:
            scenes = self._world.scenes()
            episodes = (
                training_episodes(scenes=scenes)
                if split == "train"
                else evaluation_episodes(split, scenes=scenes)
            )
        if num_envs < 1 or not episodes:
            raise InputError("an environment needs at least one row and one episode.")
        if not 1 <= image_size <= MAX_IMAGE_SIZE:
            raise InputError(f"image_size must be from 1 to {MAX_IMAGE_SIZE}, not {image_size}.")
        if render_mode not in (None, "rgb_array"):
            raise unknown("render mode", render_mode, ["rgb_array"])
        if draw not in _DRAW:
            raise unknown("draw", draw, _DRAW)
        max_steps = min(
            (steps for steps in (max_steps, max_episode_steps) if steps is not None), default=MAX_STEPS
        )
        self._draw = draw
        self._shuffle = shuffle
        self._copies = copy
        self._options = TaskOptions(
            reward=reward,
            require_stop=require_stop,
            patience=patience,
            max_steps=max_steps,
            max_invalid=max_invalid,
            forgiven=forgiven,
        )
        self._forgiven = forgiven
        self._world.open(num_envs, image_size)
        self._dealer = Dealer(episodes, shuffle, self._world.simulators)
        self.works_elsewhere = self._world.simulators > 0 and draw != "none"

        skills = SKILLS_WITH_STOP if require_stop else SKILLS
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.metadata = _METADATA | {
            "max_episode_steps": max_steps,
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "skills": [(skill.verb, skill.argument) for skill in skills],
        }
        self.single_action_space = spaces.Discrete(len(skills))
        self.single_observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (image_size, image_size, 3), np.uint8),
            instruction=Sentence(MAX_INSTRUCTION_CHARACTERS),
            holding=spaces.Discrete(2),
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

        self.tasks: dict[int, Task] = {}
        """Privileged: each row's goal and state."""
        self._frames: Frames = np.zeros((num_envs, image_size, image_size, 3), np.uint8)
        self._indices: dict[int, int] = {}
        self._ready: dict[_Deal, tuple[Task, Frames | None]] = {}
        """Coming episodes, with their first frames."""
        self._looked_ahead: tuple[int, int] | None = None
        self._ended = np.zeros(num_envs, bool)
        self._numbers = np.zeros(num_envs, np.int64)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        options = options or {}
        mask = self._reset_mask(options)
        super().reset(seed=seed)
        if seed is not None:
            self._dealer.restart()
        self._looked_ahead = None
        rows = np.flatnonzero(mask).tolist()
        undrawn = self._begin(rows, options.get("group_size", 1))
        self._ended[mask] = False
        observation, info = self._observe(undrawn)
        return observation, info | {key: mask.copy() for key in info if key.startswith("_")}

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        if not self.tasks:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        skills = np.asarray(actions)
        if not self.action_space.contains(skills):
            raise InputError(f"actions must be {self.num_envs} of {self.single_action_space}, not {actions}.")
        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        changed = self._begin(np.flatnonzero(self._ended).tolist())
        for row in np.flatnonzero(~self._ended).tolist():
            task = self.tasks[row]
            before = task.state
            task.forgiven = self._forgiven
            rewards[row], terminated[row], truncated[row] = task.step(int(skills[row]))
            if task.state != before and not (terminated[row] and self._draw == "needed"):
                changed.append(row)
        self._ended = terminated | truncated
        observation, info = self._observe(changed)
        return observation, rewards, terminated, truncated, info

    def restart(self) -> Observation:
        """Start the next episode in each row that has ended, so that the next step is one of every row."""
        rows = np.flatnonzero(self._ended).tolist()
        self._ended[:] = False
        self._draw_frames(self._begin(rows))
        return self._observation()

    def look_ahead(self, episodes: int) -> list[str]:
        """The instructions of so many coming episodes for each row, which it sets up and draws now.

        It changes nothing but the time that their starts take.
        """
        if self._looked_ahead != (now := (self._dealer.dealt, episodes)):
            dealer = self._dealer.copy()
            rng = deepcopy(self.np_random)
            deals = [dealer.deal(row, rng) for row in range(episodes * self.num_envs)]
            new = {row: deal for row, deal in enumerate(deals) if deal not in self._ready}
            ready = self._ready | self._made_ready(new)
            self._ready = {deal: ready[deal] for deal in deals}
            self._looked_ahead = now
        return [task.episode.instruction for task, _ in self._ready.values()]

    def play_only(self, episodes: Sequence[Episode]) -> None:
        """From the next `reset` on, in order, and each under its own seed."""
        self._dealer = Dealer(episodes, shuffle=False, simulators=0)
        self._ready = {}
        self._looked_ahead = None

    def set_progress(self, share: float) -> None:
        """As so much of training is done, fewer mistakes are `forgiven`, and in its last third none."""
        left = max(1 - share / _LENIENT_SHARE, 0)
        self._forgiven = math.ceil((self._options.forgiven + 1) ** left) - 1

    def expert_skills(self, rows: Sequence[int]) -> list[int]:
        """Privileged: the planner's next skill in each of `rows`."""
        return [self.tasks[row].planner_skill() for row in rows]

    def render(self) -> tuple[Frames, ...] | None:
        return tuple(self._frames.copy()) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        self._world.close()

    def snapshot(self) -> dict[str, Any]:
        """The whole state as JSON values. An episode follows from its index, seed and skills so far."""
        return {
            "pool": self._dealer.fingerprint(),
            "random": self.np_random.bit_generator.state,
            "dealt": self._dealer.dealt,
            "stays": list(self._dealer.stays.items()),
            "seeds": list(self._dealer.seeds.items()),
            "numbers": self._numbers.tolist(),
            "ended": self._ended.tolist(),
            "rows": [
                (self._indices[row], task.seed, list(task.skills)) for row, task in sorted(self.tasks.items())
            ],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go on from a `snapshot` of an environment that was made with the same arguments."""
        if snapshot["pool"] != self._dealer.fingerprint():
            raise InputError("the episodes or their scenes are not those that this run was started with.")
        self.np_random.bit_generator.state = snapshot["random"]
        self._dealer.dealt = snapshot["dealt"]
        self._dealer.stays = dict(snapshot["stays"])
        self._dealer.seeds = dict(snapshot["seeds"])
        self._looked_ahead = None
        self._numbers = np.array(snapshot["numbers"])
        self._ended = np.array(snapshot["ended"])
        self._load({row: (index, seed) for row, (index, seed, _) in enumerate(snapshot["rows"])})
        for row, (_, _, skills) in enumerate(snapshot["rows"]):
            for skill in skills:
                self.tasks[row].step(skill)
        self._observe(range(self.num_envs))

    def _reset_mask(self, options: Info) -> Array:
        if "reset_mask" not in options:
            return np.ones(self.num_envs, bool)
        mask = np.asarray(options["reset_mask"])
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be {self.num_envs} booleans, not {mask!r:.100}.")
        if not mask.all() and "group_size" in options:
            raise InputError("group_size restarts every row. Leave it out, or leave out reset_mask.")
        if not mask.all() and not self.tasks:
            raise gymnasium.error.ResetNeeded("Reset every row before resetting some.")
        return mask

    def _begin(self, rows: Iterable[int], group_size: int = 1) -> list[int]:
        """Returns the rows whose frames are still to be drawn."""
        dealt: dict[int, _Deal] = {}
        for row in rows:
            self._numbers[row] = self._dealer.dealt
            dealt[row] = dealt[row - 1] if row % group_size else self._dealer.deal(row, self.np_random)
        return self._load(dealt) if dealt else []

    def _load(self, dealt: Mapping[int, _Deal]) -> list[int]:
        ready = {row: self._ready.pop(deal) for row, deal in dealt.items() if deal in self._ready}
        self.tasks |= self._tasks_for({row: dealt[row] for row in dealt if row not in ready}, self._world)
        self._indices |= {row: index for row, (index, _) in dealt.items()}
        drawn = {row: frame for row, (_, frame) in ready.items() if frame is not None}
        self.tasks |= {row: task for row, (task, _) in ready.items()}
        self._world.load({row: (self.tasks[row].episode, self.tasks[row].seed) for row in drawn})
        for row, frame in drawn.items():
            self._frames[row] = frame
        return [row for row in dealt if row not in drawn]

    def _made_ready(self, dealt: Mapping[int, _Deal]) -> dict[_Deal, tuple[Task, Frames | None]]:
        """In rows of another world, on the same simulators."""
        with closing(self._world.borrowed()) as world:
            world.open(self.num_envs, self._frames.shape[1])
            tasks = self._tasks_for(dealt, world)
            if self._draw == "none":
                return {dealt[row]: (task, None) for row, task in tasks.items()}
            frames = np.empty((max(dealt, default=0) + 1, *self._frames.shape[1:]), np.uint8)
            world.render({row: task.state for row, task in tasks.items()}, frames)
        return {dealt[row]: (task, frames[row].copy()) for row, task in tasks.items()}

    def _tasks_for(self, dealt: Mapping[int, _Deal], world: World) -> dict[int, Task]:
        chosen = {}
        for row, (index, seed) in dealt.items():
            episode = self._dealer.episodes[index]
            chosen[row] = episode, episode.seed if seed is None else seed
        stages = world.load(chosen)
        return {
            row: Task(chosen[row][0], stage, chosen[row][1], self._options) for row, stage in stages.items()
        }

    def _draw_frames(self, rows: Iterable[int]) -> None:
        if self._draw == "needed" and not self._shuffle:
            rows = (row for row in rows if self._numbers[row] < len(self._dealer.episodes))
        if self._draw != "none":
            self._world.render({row: self.tasks[row].state for row in rows}, self._frames)

    def _observation(self) -> Observation:
        tasks = [self.tasks[row] for row in range(self.num_envs)]
        return {
            "image": self._frames.copy() if self._copies else self._frames,
            "instruction": tuple(task.episode.instruction for task in tasks),
            "holding": np.array([task.state.held is not None for task in tasks], np.int64),
        }

    def _observe(self, changed: Iterable[int]) -> tuple[Observation, Info]:
        self._draw_frames(changed)
        tasks = [self.tasks[row] for row in range(self.num_envs)]
        info = {
            "episode_number": self._numbers.copy(),
            "family": np.array([task.episode.family for task in tasks], object),
            "success": np.array([task.success for task in tasks]),
            "valid": np.array([task.last_valid for task in tasks]),
            "frame_since": np.array([task.states.index(task.state) for task in tasks]),
        }
        return self._observation(), info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


class RearrangementEnv(gymnasium.Env[Observation, int]):
    """One episode at a time. It takes the keyword arguments of `RearrangementVectorEnv`."""

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._batch = RearrangementVectorEnv(1, render_mode=render_mode, **options)
        self.render_mode = render_mode
        self.metadata = _METADATA | {
            key: self._batch.metadata[key] for key in ("skills", "max_episode_steps")
        }
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space
        self._running = False

    @property
    def task(self) -> Task:
        """Privileged: the goal and the state."""
        return self._batch.tasks[0]

    @property
    def world(self) -> World:
        return self._batch._world

    @property
    def episodes(self) -> Sequence[Episode]:
        """Those that it draws from."""
        return self._batch._dealer.episodes

    def play_only(self, episode: Episode) -> None:
        """From the next `reset` on, under the episode's own seed. It works from beneath any wrapper."""
        self._batch.play_only([episode])

    def allow_steps(self, steps: int) -> None:
        """From the next `reset` on, raises `max_steps` to `steps`. It works from beneath any wrapper."""
        options = self._batch._options
        if steps > options.max_steps:
            self._batch._options = dataclasses.replace(options, max_steps=steps)
            self.metadata["max_episode_steps"] = steps

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        observation, info = self._batch.reset(seed=seed)
        self._running = True
        return _first_row(observation), _first_row(info)

    def step(self, action: int) -> tuple[Observation, float, bool, bool, Info]:
        if not self._running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset().")
        observation, reward, terminated, truncated, info = self._batch.step(np.array([action]))
        self._running = not (terminated[0] or truncated[0])
        return (
            _first_row(observation),
            float(reward[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            _first_row(info),
        )

    def render(self) -> Frames | None:
        frames = self._batch.render()
        return frames[0] if frames else None

    def close(self) -> None:
        self._batch.close()


def _first_row(batch: dict[str, Any]) -> dict[str, Any]:
    return {key: rows[0] for key, rows in batch.items() if not key.startswith("_")}
