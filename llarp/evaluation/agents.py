"""The one interface that the evaluator scores, and the agents that need no model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from language_rearrangement.catalogue import SKILLS, SKILLS_WITH_STOP
from llarp.common.interface import Interface
from llarp.envs.actions import random_action
from llarp.envs.protocol import Action, Array, Env, Expert, interface_of


class Turn(NamedTuple):
    observation: Mapping[str, Any]
    """Of the whole vector environment."""
    previous_skills: Mapping[int, Action | None]
    """The rows that must act, each with its last skill, or None at the start of an episode."""
    rngs: Mapping[int, np.random.Generator]
    """Seeded by each row's episode. An agent that draws only from these plays alike in any batch."""
    skills: Sequence[str] = ()
    """The name of each skill, such as `pick apple`."""
    frame_since: Array | None = None
    """By row, an earlier step of the episode that had the same frame, or else this one."""
    feedback: Mapping[int, str] | None = None
    """Under protocol=eb_habitat, by row: whether its last skill worked, why not, and what it holds."""
    valid: Mapping[int, bool] | None = None
    """Likewise, whether it worked."""


class Agent(Protocol):
    def act(self, turn: Turn) -> Sequence[Action | None]:
        """A skill for each row of `turn.previous_skills`, in order. With None it has no plan, and fails."""


def skill_names(env: Env) -> list[str]:
    return [" ".join(skill).strip() for skill in env.metadata["skills"]]


def is_the_benchmarks(env: Env) -> bool:
    """Whether its skills are."""
    return skill_names(env) in (list(map(str, SKILLS)), list(map(str, SKILLS_WITH_STOP)))


def names_on_offer(names: Sequence[str], observation: Mapping[str, Any], row: int) -> Sequence[str]:
    """What a row's actions are numbers of: the texts that it is offered, or else the skills' `names`."""
    return observation["offered"][row] if "offered" in observation else names


def name_of(action: Action, names: Sequence[str]) -> str:
    """Numbers are written with the digits that give them back exactly."""
    if isinstance(action, list):
        return f"[{', '.join(str(x if isinstance(x, int) else np.float32(x)) for x in action)}]"
    return names[action]


def as_batch(actions: Mapping[int, Action], rows: int, interface: Interface) -> Array:
    """The other rows get action 0."""
    width = interface.action_width
    batch = np.zeros((rows, width), np.float32) if width else np.zeros(rows, np.int64)
    for row, action in actions.items():
        batch[row] = action
    return batch


class RandomAgent:
    def __init__(self, env: Env) -> None:
        self._interface = interface_of(env)

    def act(self, turn: Turn) -> list[Action]:
        masks = turn.observation.get("action_mask")
        actions = []
        for row in turn.previous_skills:
            every = np.arange(len(names_on_offer(turn.skills, turn.observation, row)))
            choices = every if masks is None else np.flatnonzero(masks[row])
            actions.append(random_action(self._interface, choices, turn.rngs[row]))
        return actions


class PlannerAgent:
    """Privileged: it reads each row's goal and simulator state."""

    def __init__(self, env: Expert) -> None:
        self._env = env

    def act(self, turn: Turn) -> Sequence[Action]:
        return self._env.expert_skills(list(turn.previous_skills))
