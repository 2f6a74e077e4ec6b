"""Collects experience from vector environments that restart a row on the step after it ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from llarp.devices import start_fetching
from llarp.policy.actor import Actor
from llarp.policy.heads import Decision
from llarp.policy.trajectory import Span, Trajectory


@dataclass
class Segment:
    """The part of one episode that falls inside one rollout."""

    trajectory: Trajectory
    start: int
    demonstrated: bool = False
    """The planner chose its skills, and not the policy."""
    skills: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    next_value: float = 0.0
    """What follows the last step is worth: nothing after termination, else the critic's estimate.

    A time limit or the rollout's end says nothing about the state, so both get the estimate.
    """

    @property
    def span(self) -> Span:
        return Span(self.trajectory, self.start, self.start + len(self.skills))


class Finished(NamedTuple):
    family: str
    success: bool
    steps: int
    reward: float


@dataclass
class Rollout:
    segments: list[Segment] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)
    steps: int = 0
    invalid: int = 0


def collect(
    collectors: Sequence["Collector"],
    length: int,
    rng: np.random.Generator,
    is_late: Callable[[int], bool] = lambda _: False,
    demonstrate: bool = False,
) -> Rollout:
    """Step every row `length` times under the current weights, or until `is_late(steps so far)`.

    Collectors take turns, so one's environments step while a GPU is still deciding for another's.
    """
    # Features differ in their last bits from one batch to another. Keeping only what a checkpoint
    # holds makes a resumed run's cache equal an unbroken run's; other frames hardly ever come back.
    playing = [trajectory for collector in collectors for trajectory in collector.trajectories().values()]
    collectors[0].actor.policy.vision.remember_only(step.frame for t in playing for step in t.steps)

    rollout = Rollout()
    turns = [collector.turns(rollout, rng, demonstrate) for collector in collectors]
    for done in range(length + 1):
        for turn in turns:
            next(turn)
        if is_late(done):
            break
    for collector in collectors:
        collector.settle()
    return rollout


class Collector:
    """One vector environment and the actor that plays it."""

    def __init__(self, env: VectorEnv[Any, Any, Any], actor: Actor) -> None:
        if env.metadata.get("autoreset_mode") != AutoresetMode.NEXT_STEP:
            raise ValueError("training needs a vector environment with next-step autoreset")
        self.env, self.actor = env, actor
        self._playing = list(range(env.num_envs))
        self._returns = np.zeros(env.num_envs)
        self._log_probabilities = np.zeros((env.num_envs, len(actor.policy.skills)))
        self._values = np.zeros(env.num_envs)
        self._on_its_way: tuple[list[int], Callable[[], Tensor]] | None = None
        self._unvalued: dict[int, Segment] = {}

    def begin(self, seed: int) -> "Collector":
        self.actor.observe(self.env.reset(seed=seed)[0], dict.fromkeys(self._playing))
        return self

    def trajectories(self) -> dict[int, Trajectory]:
        return {row: self.actor.trajectories[row] for row in self._playing}

    def turns(self, rollout: Rollout, rng: np.random.Generator, demonstrate: bool) -> Iterator[None]:
        """Yields whenever a decision has been asked for: once at the start, then after every step."""
        latest: dict[int, Segment] = {}
        if self._playing:
            self._expect(self._playing, self.actor.reconsider(self._playing))
        while True:
            yield
            self.settle()
            skills = (self._log_probabilities + rng.gumbel(size=self._log_probabilities.shape)).argmax(axis=1)
            if demonstrate:
                tasks = self.env.tasks  # type: ignore[attr-defined]
                skills[self._playing] = [tasks[row].planner_skill() for row in self._playing]
            observation, rewards, terminated, truncated, info = self.env.step(skills)
            previous: dict[int, int | None] = dict.fromkeys(range(self.env.num_envs))
            for row, trajectory in self.trajectories().items():
                if row not in latest or latest[row].trajectory is not trajectory:
                    latest[row] = Segment(trajectory, len(trajectory.steps) - 1, demonstrate)
                    rollout.segments.append(latest[row])
                previous[row] = skill = int(skills[row])
                latest[row].skills.append(skill)
                latest[row].log_probabilities.append(self._log_probabilities[row, skill])
                latest[row].values.append(self._values[row])
                latest[row].rewards.append(rewards[row])
                latest[row].next_value = 0.0
                self._tally(rollout, row, rewards[row], terminated[row] or truncated[row], info)

            self._unvalued = {row: latest[row] for row in self._playing if not terminated[row]}
            self._playing = np.flatnonzero(~(terminated | truncated)).tolist()
            if observed := {row: skill for row, skill in previous.items() if not terminated[row]}:
                self._expect(list(observed), self.actor.observe(observation, observed))

    def settle(self) -> None:
        """Wait for the decision that is on its way."""
        if self._on_its_way is not None:
            rows, arrival = self._on_its_way
            table = arrival().numpy()
            self._log_probabilities[rows], self._values[rows] = table[:, :-1], table[:, -1]
        for row, segment in self._unvalued.items():
            segment.next_value = self._values[row]
        self._on_its_way, self._unvalued = None, {}

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The episodes in flight between two rollouts, as JSON and tensors."""
        saved = {row: trajectory.snapshot() for row, trajectory in self.trajectories().items()}
        state = {
            "env": self.env.snapshot(),  # type: ignore[attr-defined]
            "returns": self._returns.tolist(),
            "trajectories": [(row, record) for row, (record, _) in saved.items()],
        }
        return state, {str(row): features for row, (_, features) in saved.items()}

    def restore(self, state: dict[str, Any], features: dict[str, Tensor]) -> None:
        self.env.restore(state["env"])  # type: ignore[attr-defined]
        self._returns = np.array(state["returns"])
        self._playing = [row for row, _ in state["trajectories"]]
        for row, record in state["trajectories"]:
            self.actor.restore(row, record, features[str(row)])

    def _expect(self, rows: list[int], decision: Decision) -> None:
        table = torch.cat([decision.log_probabilities_NA, decision.values_N[:, None]], dim=1)
        self._on_its_way = rows, start_fetching(table)

    def _tally(self, rollout: Rollout, row: int, reward: float, ended: bool, info: dict[str, Any]) -> None:
        rollout.steps += 1
        rollout.invalid += int(not info["valid"][row])
        self._returns[row] += reward
        if ended:
            steps = len(self.actor.trajectories[row].steps)
            outcome = Finished(
                info["family"][row], bool(info["success"][row]), steps, float(self._returns[row])
            )
            rollout.finished.append(outcome)
            self._returns[row] = 0
