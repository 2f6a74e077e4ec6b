"""Any Gymnasium environment or several, as the learner takes it."""

import contextlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from llarp.envs import infos
from llarp.envs.batching import batched
from llarp.envs.checked_env import CheckedEnv
from llarp.envs.contract import MOST_STEPS, Findings
from llarp.envs.designed_reward import DesignedReward
from llarp.envs.game import is_won
from llarp.envs.making import names_in
from llarp.envs.normalisers import Moments, as_json, of_task, taken_over
from llarp.envs.observations import NO_TEXT, Seen
from llarp.envs.protocol import USUAL_STEPS, Action, Array, Info, Observation
from llarp.envs.seed_check import USE_THE_SEED, list_length
from llarp.envs.seeds import stream
from llarp.envs.task_set import TaskSet
from llarp_base.errors import InputError

TRAINING_SEEDS = 1 << 31, 1 << 32
"""Evaluation draws its seeds below these."""
_COMPARED_FRAMES = 16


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
    task: int
    number: int
    seen: Seen
    limit: int
    """What efficiency is measured against."""
    moments: Moments
    """The statistics that its latest step began with."""
    numbers: dict[str, float] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    own_reward: float = 0.0
    in_its_place: int = -1
    """What was played for the last action, if the mask forbade that."""
    frames: dict[int, tuple[object, bytes]] = field(default_factory=dict)
    """The shape and bytes of the latest distinct ones, by the step at which each was first seen."""
    frame_since: int = 0
    has_reported: bool = False
    """Whether the environment has said at any step if it is a success."""
    success_step: int = 0
    """The first at which it was a success, or 0."""
    last_info: dict[str, Any] = field(default_factory=dict)
    """Once it has ended."""
    ended: bool = False
    is_lost: bool = False
    """Its episode did not come out the same on resuming, so it is cut at its next step."""

    def note_frame(self) -> None:
        # Unlike arrays, bytes are compared only as far as their first difference.
        frame = self.seen.image.shape, self.seen.image.tobytes()
        now = len(self.actions)
        self.frame_since = next((n for n, old in self.frames.items() if old == frame), now)
        self.frames = dict([*(self.frames | {self.frame_since: frame}).items()][-_COMPARED_FRAMES:])


def split_of(name: str) -> str:
    return name.rpartition(":")[2]


def trials(
    name: str,
    count: int,
    seed: int,
    kwargs: Mapping[str, Any] | None = None,
    findings: Findings | None = None,
) -> list[Trial]:
    """`count` for each environment that `name` names."""
    findings = findings or Findings()
    if len(names := names_in(name)) > 1:
        each = zip(names, findings.by_task or [findings] * len(names), strict=True)
        return [trial for one, its in each for trial in trials(one, count, seed, kwargs, its)]
    if findings.rewinds:
        raise InputError(f"{name} repeats the first episode of its list at every seed. {USE_THE_SEED}")
    split = split_of(name)
    seeds = np.random.default_rng(seed).choice(TRAINING_SEEDS[0], count, replace=False).tolist()
    if findings.has_seeded_starts and findings.translation and not findings.translation.sorter.goal:
        # A reset may be slow, and would tell nothing.
        return [Trial(f"{split}/{its}", split, its, NO_TEXT, split) for its in seeds]
    drawn = []
    starts = []
    with contextlib.closing(CheckedEnv(name, kwargs)) as env:
        for its_seed in seeds:
            seen = env.reset(its_seed)
            drawn.append(Trial(f"{split}/{its_seed}", split, its_seed, seen.text, split))
            starts.append(seen.digest())
        listed = None if findings.has_seeded_starts else list_length(env, starts)
    if listed:
        raise InputError(
            f"{name} repeats its episodes after {listed:,}, and {count:,} would count some twice. Set count, "
            f"or in training run.eval_episodes and run.validation_episodes, to {listed} at most."
        )
    return drawn


class GymnasiumBatch(VectorEnv[Observation, Array, Array]):
    """Rows play `seeds` in order, or else training seeds at random. They restart on the step after an end.

    With several environments, `splits` says whose each seed is, and `weights` how often each is drawn.

    An action that the mask forbids is an invalid step. The environment gets an allowed one at random, so its
    time passes and its costs are paid.
    """

    def __init__(
        self,
        name: str,
        num_envs: int,
        *,
        image_size: int,
        seeds: Sequence[int] = (),
        kwargs: Mapping[str, Any] | None = None,
        findings: Findings | None = None,
        splits: Sequence[str] = (),
        weights: Sequence[float] | None = None,
        reward: DesignedReward | None = None,
    ) -> None:
        findings = findings or Findings()
        self._tasks = tasks = TaskSet(name, kwargs, findings, weights)
        self._splits = list(map(split_of, tasks.names))
        self._task_of_seed = [self._splits.index(s) if s in self._splits else 0 for s in splits] or [0] * len(
            seeds
        )
        self._name = name
        self._reward = reward
        self._measure = findings.measure
        self._reports_success = [its.reports_success for its in tasks.findings]
        self._size = image_size
        self._seeds = seeds
        self._seed_offset = 0 if findings.takes_wide_seeds else TRAINING_SEEDS[0]
        self._envs = {(row, 0): tasks.make(0) for row in range(num_envs)}
        """By row and task. Those of other tasks are made as they are needed."""
        for statistics in tasks.statistics:
            statistics.is_running = not seeds
        self._holds_statistics = False
        self.num_envs = num_envs
        self.single_action_space = (
            spaces.Discrete(len(tasks.skills))
            if tasks.interface.has_skills
            else self._envs[0, 0].actions.space
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.declares_skills = tasks.declares_skills
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "skills": tasks.skills,
            "interface": tasks.interface,
            "has_success": findings.has_success,
            "statistics": self.statistics(),
            "translation": dict(zip(self._splits, tasks.translations, strict=True)),
            "max_episode_steps": USUAL_STEPS,
            "overtime_until": MOST_STEPS,
        }
        self._rows: dict[int, _Row] = {}
        self._dealt = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._dealt = 0
        size = (options or {}).get("group_size", 1)
        for leader in range(0, self.num_envs, size):
            before = self.statistics()
            self._deal(leader)
            for row in range(leader + 1, min(leader + size, self.num_envs)):
                self.use_statistics(before)
                self._follow(row)
        return self._observe()

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        for row in range(self.num_envs):
            if self._rows[row].ended:
                self._deal(row)
            elif self._rows[row].is_lost:
                truncated[row] = self._rows[row].ended = True
                self._rows[row].own_reward = 0.0
            else:
                rewards[row], terminated[row], truncated[row] = self._act(
                    row, np.asarray(actions[row]).tolist()
                )
        observation, info = self._observe()
        return observation, rewards, terminated, truncated, info

    def restart(self) -> Observation:
        for row in range(self.num_envs):
            if self._rows[row].ended:
                self._deal(row)
        return self._observe()[0]

    def frames(self, row: int) -> list[Array]:
        """Of each camera, at the environment's own size."""
        seen = self._rows[row].seen
        return [seen.image, *seen.more_images]

    def rendering(self, row: int) -> Array:
        return self._envs[row, self._rows[row].task].rendering()

    def statistics(self) -> dict[str, Moments]:
        pairs = zip(self._splits, self._tasks.statistics, strict=True)
        return {split: as_json(its.moments) for split, its in pairs if its.moments}

    def use_statistics(self, by_task: Mapping[str, Moments]) -> None:
        if self._holds_statistics:
            return
        for split, its in zip(self._splits, self._tasks.statistics, strict=True):
            its.moments = taken_over(its.moments, of_task(by_task, split))

    def hold_statistics(self, by_task: Mapping[str, Moments]) -> None:
        self.use_statistics(by_task)
        self._holds_statistics = True
        for statistics in self._tasks.statistics:
            statistics.is_running = False

    def snapshot(self) -> dict[str, Any]:
        """An episode follows from its seed and its actions so far. The last two show if it does not."""
        return {
            "random": self.np_random.bit_generator.state,
            "dealt": self._dealt,
            "reports_success": list(self._reports_success),
            "statistics": self.statistics(),
            "rows": [(row.seed, row.number, list(row.actions)) for row in self._rows.values()],
            "moments": [as_json(row.moments) for row in self._rows.values()],
            "reached": [(row.seen.text, row.ended) for row in self._rows.values()],
            "digests": [row.seen.digest().hex() for row in self._rows.values()],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.np_random.bit_generator.state = snapshot["random"]
        self._dealt = snapshot["dealt"]
        self._reports_success = list(snapshot.get("reports_success", self._reports_success))
        for row, (seed, number, actions) in enumerate(snapshot["rows"]):
            # These repeat its latest observation, unless a wrapper has kept earlier ones. Then it is lost.
            statistics = self._tasks.statistics[self._task_of(seed, number)]
            stored = snapshot["moments"][row] if "moments" in snapshot else {}
            statistics.moments = moments = taken_over(statistics.moments, stored)
            self._begin(row, seed, number)
            playing = self._rows[row]
            for action in actions:
                is_gone = self._tasks.interface.offers_texts and action >= len(playing.seen.offered)
                if playing.ended or is_gone:
                    playing.is_lost = True
                    break
                statistics.moments = moments
                self._act(row, action)
        for playing, (text, ended) in zip(self._rows.values(), snapshot.get("reached", ()), strict=False):
            playing.is_lost |= (playing.seen.text, playing.ended) != (text, ended)
            playing.ended = ended
        for playing, digest in zip(self._rows.values(), snapshot.get("digests", ()), strict=False):
            playing.is_lost |= playing.seen.digest().hex() != digest
        self.use_statistics(snapshot.get("statistics", {}))

    def close_extras(self, **_: Any) -> None:
        self._tasks.close()
        for env in self._envs.values():
            env.close()

    def _task_of(self, seed: int, number: int) -> int:
        return self._task_of_seed[number % len(self._seeds)] if self._seeds else self._tasks.drawn_by(seed)

    def _deal(self, row: int) -> None:
        number = self._dealt
        self._dealt = self._dealt + 1
        if self._seeds:
            self._begin(row, self._seeds[number % len(self._seeds)], number)
        else:
            self._begin(row, int(self.np_random.integers(*TRAINING_SEEDS)) - self._seed_offset, number)

    def _follow(self, row: int) -> None:
        """Start the episode of the row before."""
        leader = self._rows[row - 1]
        self._begin(row, leader.seed, self._dealt)
        if not self._rows[row].seen.equals(leader.seen):
            raise InputError(
                f"a group must play one episode, but {self._name} starts different ones from one seed. "
                f"{USE_THE_SEED} Or set algorithm=ppo."
            )

    def _begin(self, row: int, seed: int, number: int) -> None:
        task = self._task_of(seed, number)
        if (row, task) not in self._envs:
            self._envs[row, task] = self._tasks.make(task)
        env = self._envs[row, task]
        moments = env.statistics.moments
        seen = self._tasks.with_all_skills(task, env.reset(seed))
        limit = env.limits.lowest(env.game.steps) or USUAL_STEPS
        self._rows[row] = _Row(seed, task, number, seen, limit, moments)
        self._rows[row].note_frame()

    def _act(self, row: int, action: Action) -> tuple[float, bool, bool]:
        playing = self._rows[row]
        task = playing.task
        playing.actions.append(action)
        steps = len(playing.actions)
        playing.in_its_place = -1
        if playing.seen.allowed is not None and not playing.seen.allows(action):
            rng = stream(playing.seed, f"in place of action {steps}")
            playing.in_its_place = int(rng.choice(np.flatnonzero(playing.seen.allowed)))
            action = playing.in_its_place

        playing.moments = self._tasks.statistics[task].moments
        env = self._envs[row, task]
        before = playing.seen
        action = self._tasks.own_action(task, action)
        stepped = env.step(action)
        playing.seen = self._tasks.with_all_skills(task, stepped.seen)
        playing.numbers = infos.numbers_in(stepped.info)
        playing.own_reward = stepped.own_reward
        playing.note_frame()
        # An episode's last step may stop repeating its action early.
        if steps == 1 or not stepped.ended:
            playing.limit = env.limits.lowest(env.game.steps) or USUAL_STEPS

        succeeds = stepped.success
        if succeeds is not None:
            self._reports_success[task] = playing.has_reported = True
        elif self._measure == "success" and not playing.has_reported:
            succeeds = is_won(stepped.terminated, stepped.own_reward)
        if succeeds and not playing.success_step:
            playing.success_step = steps
        if self._reward:
            given = env.actions.for_env(action, before.offered)
            terms = self._reward.paid(before.vector, given, stepped, bool(succeeds))
            playing.numbers |= {f"reward/{name}": paid for name, paid in terms.items()}
            stepped = stepped._replace(reward=sum(terms.values()))

        is_late = steps >= max(playing.limit, MOST_STEPS)
        truncated = not stepped.terminated and (stepped.truncated or is_late)
        playing.ended = stepped.terminated or truncated
        if playing.ended:
            playing.last_info = infos.recorded(stepped.info)
        return stepped.reward, stepped.terminated, truncated

    def _has_success(self, task: int) -> bool:
        return self._reports_success[task] if self._measure == "auto" else self._measure == "success"

    def _observe(self) -> tuple[Observation, Info]:
        rows = list(self._rows.values())
        observation = batched(
            [row.seen for row in rows], self._tasks.interface, len(self._tasks.skills), self._size
        )
        info = {
            "episode_number": np.array([row.number for row in rows]),
            "task": np.array([row.task for row in rows]),
            "family": np.array([self._splits[row.task] for row in rows], object),
            "success": np.array(
                [row.success_step > 0 if self._has_success(row.task) else None for row in rows]
            ),
            "success_step": np.array([row.success_step for row in rows]),
            "last_info": tuple(row.last_info for row in rows),
            "own_reward": np.array([row.own_reward for row in rows]),
            "valid": np.array([row.in_its_place < 0 for row in rows]),
            "in_its_place": np.array([row.in_its_place for row in rows]),
            "frame_since": np.array([row.frame_since for row in rows]),
            "max_episode_steps": np.array([row.limit for row in rows]),
            "numbers": tuple(dict(row.numbers) for row in rows),
        }
        if self._seeds:
            # Only an evaluation's episodes are played again.
            info["frame_checksum"] = np.array([zlib.crc32(row.seen.image.data) for row in rows])
        return observation, info
