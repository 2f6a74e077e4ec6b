"""One episode being played: its state, its progress and when it ends."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from language_rearrangement import planner
from language_rearrangement.catalogue import INTERIOR, MAX_STEPS, STOP
from language_rearrangement.episodes.record import Episode
from language_rearrangement.goals import Fact
from language_rearrangement.rewards import REWARDS
from language_rearrangement.rules import Rules, State
from language_rearrangement.worlds import Stage
from llarp_base.errors import InputError, unknown


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    reward: str = "paper"
    require_stop: bool = False
    patience: int | None = None
    max_steps: int = MAX_STEPS
    max_invalid: int | None = None
    forgiven: int = 0
    """With `require_stop`: the mistakes that an episode survives. An early stop is then an invalid skill."""

    def __post_init__(self) -> None:
        if self.reward not in REWARDS:
            raise unknown("reward", self.reward, REWARDS)
        for name in ("patience", "max_steps", "max_invalid"):
            if (steps := getattr(self, name)) is not None and steps < 1:
                raise InputError(f"{name} must be at least 1 step, not {steps}.")
        if self.forgiven and not self.require_stop:
            raise InputError("only the harder setting has mistakes to forgive. Set require_stop too.")


class Outcome(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool


class Task:
    """Privileged: holds the goal and the simulator's state."""

    def __init__(self, episode: Episode, stage: Stage, seed: int, options: TaskOptions) -> None:
        self.episode = episode
        self.seed = seed
        self.rules = Rules(stage.geometry, episode.categories, seed, stage.far)
        self.goal = episode.ground_goal()
        self.state = self._start(stage)
        self.states = [self.state]
        self.skills: list[int] = []
        self.success = False
        self.last_valid = True
        self.forgiven = options.forgiven
        self._options = options

        as_released = stage.geometry.as_released
        recorded = episode.ground_recorded_subgoals(as_released) if stage.use_recorded_subgoals else []
        if recorded and as_released:
            # Repeated subgoals, and those that hold from the start, stay in the count.
            self.subgoals = tuple(recorded)
        else:
            solution = None if recorded else planner.plan(self.rules, self.state, self.goal)
            subgoals = dict.fromkeys(solution.subgoals if solution else recorded)
            self.subgoals = tuple(subgoal for subgoal in subgoals if not self._reached(subgoal))
        self._unpaid = [subgoal for subgoal in self.subgoals if not self._reached(subgoal)]
        self.last_progress = self._invalid = 0

    @property
    def steps(self) -> int:
        return len(self.skills)

    def step(self, skill: int) -> Outcome:
        return self.follow(skill, self.state if skill == STOP else self.rules.apply(self.state, skill))

    def follow(self, skill: int, after: State | None) -> Outcome:
        """Score a step whose result is given, as by a model of the world. None is an invalid skill."""
        stopped = skill == STOP
        options = self._options
        self.state = after or self.state
        self.success = (stopped or not options.require_stop) and self.rules.holds(self.state, self.goal)
        self.last_valid = self.success if stopped and options.forgiven else after is not None
        self.skills.append(skill)
        self.states.append(self.state)
        self._invalid += not self.last_valid

        unpaid = [subgoal for subgoal in self._unpaid if not self._reached(subgoal)]
        new_subgoals = len(self._unpaid) - len(unpaid)
        self._unpaid = unpaid
        if new_subgoals:
            self.last_progress = self.steps

        is_fatal = stopped if self.last_valid else self._invalid > self.forgiven
        terminated = self.success or (options.require_stop and is_fatal)
        terminated |= self._invalid == options.max_invalid
        stalled = options.patience is not None and self.steps - self.last_progress >= options.patience
        reward = REWARDS[options.reward](
            success=self.success,
            valid=self.last_valid,
            new_subgoals=new_subgoals,
            subgoals=len(self.subgoals),
        )
        if not _is_finite(reward):
            raise InputError(f"the reward {options.reward!r} gave {reward!r:.100}, and not a finite number.")
        return Outcome(reward, terminated, not terminated and (stalled or self.steps >= options.max_steps))

    def planner_skill(self) -> int:
        """The planner's next skill from the current state."""
        solution = planner.plan(self.rules, self.state, self.goal)
        if solution and solution.skills:
            return solution.skills[0]
        if self._options.require_stop:
            return STOP
        # A goal that holds from the start is only noticed after a step, which must not undo it.
        return next(
            (
                skill
                for skill in range(STOP)
                if self.rules.holds(self.rules.apply(self.state, skill) or self.state, self.goal)
            ),
            0,
        )

    def _reached(self, subgoal: planner.Subgoal) -> bool:
        return all(self.rules.holds(self.state, fact) for fact in subgoal)

    def _start(self, stage: Stage) -> State:
        """The first state. The release takes any free spot; we take one where the goal does not hold yet."""
        state = State(stage.starts[0], stage.positions)
        for fact in self.episode.ground_start():
            state = self._make_true(state, fact)
        if stage.geometry.as_released:
            return state
        candidates = (state._replace(pose=pose) for pose in stage.starts)
        return next((start for start in candidates if not self.rules.holds(start, self.goal)), state)

    def _make_true(self, state: State, fact: Fact) -> State:
        if self.rules.holds(state, fact):
            return state
        if fact.name == "holding":
            return state._replace(held=fact.obj)
        if fact.name == "on_top":
            return self.rules.put(state, fact.obj, fact.place)
        if fact.name == "in" and fact.place in INTERIOR:
            return self.rules.put(state, fact.obj, INTERIOR[fact.place])
        if fact.name.startswith(("opened", "closed")):
            return self.rules.set_door(state, fact.place, opened=fact.name.startswith("opened"))
        raise InputError(f"episode {self.episode.id} cannot start with {fact.name} true.")


def _is_finite(reward: float) -> bool:
    try:
        return math.isfinite(reward)
    except TypeError:
        return False
