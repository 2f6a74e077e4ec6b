"""Any Gymnasium environment or several, as the learner takes it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from language_rearrangement.errors import InputError
from llarp.envs import sharing
from llarp.envs.batching import batched
from llarp.envs.checked_env import CheckedEnv
from llarp.envs.contract import MOST_STEPS, Findings
from llarp.envs.making import names_in
from llarp.envs.observations import Seen
from llarp.envs.protocol import USUAL_STEPS, Action, Array, Info, Observation
from llarp.envs.task_set import TaskSet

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
    cut_at: int
    """Where it is truncated, if the environment has not ended it."""
    numbers: Mapping[str, float] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    passed_on: int = 0
    """How many of them the mask allowed."""
    frames: dict[int, Array] = field(default_factory=dict)
    """The latest distinct ones, by the step at which each was first seen."""
    frame_since: int = 0
    said_success: bool | None = None
    """Whether the environment has reported success at any step. None while it reports neither way."""
    success: bool = False
    valid: bool = True
    ended: bool = False
    is_lost: bool = False
    """Its episode did not come out the same on resuming, so it is cut at its next step."""

    def note_frame(self) -> None:
        image = self.seen.image
        now = len(self.actions)
        self.frame_since = next((n for n, old in self.frames.items() if np.array_equal(old, image)), now)
        self.frames = dict([*(self.frames | {self.frame_since: image}).items()][-_COMPARED_FRAMES:])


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
        raise InputError(
            f"{name} repeats the first episode of its list at every seed. {sharing.USE_THE_SEED}"
        )
    split = split_of(name)
    drawn = []
    starts = []
    with contextlib.closing(CheckedEnv(name, kwargs)) as env:
        for its_seed in np.random.default_rng(seed).choice(TRAINING_SEEDS[0], count, replace=False).tolist():
            seen = env.reset(its_seed)
            drawn.append(Trial(f"{split}/{its_seed}", split, its_seed, seen.text, split))
            starts.append(seen.digest())
        listed = None if findings.follows_seed else sharing.list_length(env, starts)
    if listed:
        raise InputError(
            f"{name} repeats its episodes after {listed:,}, and {count:,} would count some twice. Set count, "
            f"or in training run.eval_episodes and run.validation_episodes, to {listed} at most."
        )
    return drawn


class GymnasiumBatch(VectorEnv[Observation, Array, Array]):
    """Rows play `seeds` in order, or else training seeds at random. They restart on the step after an end.

    With several environments, `splits` says whose each seed is, and `weights` how often each is drawn.

    An action that the environment's mask forbids never reaches it, and counts as an invalid step.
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
    ) -> None:
        findings = findings or Findings()
        self._tasks = tasks = TaskSet(name, kwargs, findings, weights)
        self._splits = list(map(split_of, tasks.names))
        self._task_of_seed = [self._splits.index(s) if s in self._splits else 0 for s in splits] or [0] * len(
            seeds
        )
        self._name = name
        self._size = image_size
        self._seeds = seeds
        self._seed_offset = 0 if findings.takes_wide_seeds else TRAINING_SEEDS[0]
        self._envs = {(row, 0): tasks.make(0) for row in range(num_envs)}
        """By row and task. Those of other tasks are made as they are needed."""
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
            "measure": findings.measure,
            "lengths": findings.lengths,
            "max_episode_steps": USUAL_STEPS,
            "overtime_until": MOST_STEPS,
        }
        self._rows: dict[int, _Row] = {}
        self._dealt = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        super().reset(seed=seed)
        if seed is not None:
            self._dealt = 0
        for row in range(self.num_envs):
            if row % (options or {}).get("group_size", 1):
                self._follow(row)
            else:
                self._deal(row)
        return self._observe()

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        for row in range(self.num_envs):
            if self._rows[row].ended:
                self._deal(row)
            elif self._rows[row].is_lost:
                truncated[row] = self._rows[row].ended = True
            else:
                rewards[row], terminated[row], truncated[row] = self._act(
                    row, np.asarray(actions[row]).tolist()
                )
        observation, info = self._observe()
        return observation, rewards, terminated, truncated, info

    def snapshot(self) -> dict[str, Any]:
        """An episode follows from its seed and its actions so far. `reached` shows if it does not."""
        return {
            "random": self.np_random.bit_generator.state,
            "dealt": self._dealt,
            "rows": [(row.seed, row.number, list(row.actions)) for row in self._rows.values()],
            "reached": [(row.seen.text, row.ended) for row in self._rows.values()],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.np_random.bit_generator.state = snapshot["random"]
        self._dealt = snapshot["dealt"]
        for row, (seed, number, actions) in enumerate(snapshot["rows"]):
            self._begin(row, seed, number)
            for action in actions:
                if not self._rows[row].ended:
                    self._act(row, action)
        for playing, (text, ended) in zip(self._rows.values(), snapshot.get("reached", ()), strict=False):
            playing.is_lost = (playing.seen.text, playing.ended) != (text, ended)
            playing.ended = ended

    def close_extras(self, **_: Any) -> None:
        self._tasks.close()
        for env in self._envs.values():
            env.close()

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
                f"{sharing.USE_THE_SEED} Or set algorithm=ppo."
            )

    def _begin(self, row: int, seed: int, number: int) -> None:
        task = self._task_of_seed[number % len(self._seeds)] if self._seeds else self._tasks.drawn_by(seed)
        if (row, task) not in self._envs:
            self._envs[row, task] = self._tasks.make(task)
        env = self._envs[row, task]
        limits = self._tasks.findings[task].limits
        seen = self._tasks.with_all_skills(task, env.reset(seed))
        limit = limits.of(env) or USUAL_STEPS
        cut_at = limits.enforced(env) or max(limit, MOST_STEPS)
        self._rows[row] = _Row(seed, task, number, seen, limit, cut_at)
        self._rows[row].note_frame()

    def _act(self, row: int, action: Action) -> tuple[float, bool, bool]:
        playing = self._rows[row]
        reward = 0.0
        terminated = False
        truncated = False
        playing.actions.append(action)
        playing.valid = playing.seen.allows(action)
        if playing.valid:
            stepped = self._envs[row, playing.task].step(self._tasks.own_action(playing.task, action))
            seen, reward, terminated, truncated, said, playing.numbers = stepped
            playing.seen = self._tasks.with_all_skills(playing.task, seen)
            playing.said_success = playing.said_success or (playing.said_success if said is None else said)
            playing.passed_on += 1
            playing.note_frame()
            if self._tasks.findings[playing.task].limits.observed and playing.passed_on > playing.limit:
                self._outlived(row)
        said = playing.said_success
        playing.success = terminated and reward > 0 if said is None else said
        most = playing.cut_at if playing.valid else playing.limit
        truncated = not terminated and (truncated or len(playing.actions) >= most)
        playing.ended = terminated or truncated
        return reward, terminated, truncated

    def _outlived(self, row: int) -> None:
        """What truncated random play was no limit. Training goes on, but scores against it would be wrong."""
        task = self._rows[row].task
        limits = self._tasks.findings[task].limits
        if self._seeds:
            raise InputError(
                f"{self._tasks.names[task]} truncates random play after {limits.observed} steps, but this "
                'episode is longer, so its limit is unknown. State it in metadata["max_episode_steps"].'
            )
        self._rows[row].limit = min(limits.declared(self._envs[row, task]).values(), default=USUAL_STEPS)

    def _observe(self) -> tuple[Observation, Info]:
        rows = list(self._rows.values())
        observation = batched(
            [row.seen for row in rows], self._tasks.interface, len(self._tasks.skills), self._size
        )
        info = {
            "episode_number": np.array([row.number for row in rows]),
            "family": np.array([self._splits[row.task] for row in rows], object),
            "success": np.array([row.success for row in rows]),
            "valid": np.array([row.valid for row in rows]),
            "frame_since": np.array([row.frame_since for row in rows]),
            "max_episode_steps": np.array([row.limit for row in rows]),
            "numbers": tuple(dict(row.numbers) for row in rows),
        }
        return observation, info
