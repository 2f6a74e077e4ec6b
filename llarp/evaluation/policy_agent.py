"""A trained policy as an agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llarp.envs.batching import resized
from llarp.envs.making import names_in
from llarp.envs.protocol import Action, Env, interface_of
from llarp.evaluation.agents import Turn
from llarp.evaluation.remarks import remarks, top_choices
from llarp.policy.actor import Actor
from llarp.policy.player import choose
from llarp.policy.policy import Policy
from llarp.policy.spans import Spans
from llarp.storage import upgrade
from llarp_base.errors import InputError


class PolicyAgent:
    """Samples its skills as in training, unless it is `greedy`. It resizes frames of another size."""

    def __init__(self, policy: Policy, env: Env, greedy: bool = False) -> None:
        self._own_number = _own_numbers(policy, env)
        offered = interface_of(env)
        if policy.interface not in (offered, upgrade.narrowed(offered)):
            raise InputError(
                f"the policy was trained with {policy.interface}, and this environment has {offered}."
            )
        self._actor = Actor(policy, env.num_envs)
        self._size = policy.settings.image_size
        self._greedy = greedy
        self.choices: dict[int, list[tuple[int, float]]] = {}
        """For each row of the last turn, its likeliest skills and their probabilities."""
        self.remarks: dict[int, dict[str, Any]] = {}

    def act(self, turn: Turn) -> list[Action]:
        actor = self._actor
        policy = actor.policy
        rows = list(turn.previous_skills)
        own = self._own_number
        previous = {row: None if s is None else self.own_action(s) for row, s in turn.previous_skills.items()}
        observation = self.as_in_training(turn.observation)
        skills, decision = choose(actor, observation, previous, turn.rngs, self._greedy, turn.frame_since)

        spans = Spans.latest([actor.trajectories[row] for row in rows])
        self.remarks = dict(zip(rows, remarks(policy, spans, decision, skills), strict=True))
        choices = [[] for _ in rows] if policy.interface.action_width else top_choices(decision)
        if own:
            skills = list(map(own.index, skills))
            choices = [[(own.index(skill), share) for skill, share in its] for its in choices]
        self.choices = dict(zip(rows, choices, strict=True))
        return list(skills)

    def plan(self, row: int) -> list[str] | None:
        """What an extension means to do in the episode of `row`, if one says."""
        trajectory = self._actor.trajectories[row]
        plans = (extension.plan(trajectory) for extension in self._actor.policy.extensions.values())
        return next((plan for plan in plans if plan is not None), None)

    def own_action(self, action: Action) -> Action:
        """The policy's, of one of the environment's."""
        return self._own_number[action] if self._own_number and isinstance(action, int) else action

    def as_in_training(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        changed = {}
        if observation["image"].shape[1:3] != (self._size, self._size):
            changed["image"] = resized(observation["image"], self._size)
        if self._own_number:
            mask = np.zeros((len(observation["image"]), len(self._actor.policy.skills)), bool)
            mask[:, self._own_number] = observation.get("action_mask", True)
            changed["action_mask"] = mask
        return {**observation, **changed}


def _own_numbers(policy: Policy, env: Env) -> list[int]:
    """The policy's number for each of the environment's skills. Empty if they are the same.

    They differ where it has learned several environments, and plays some of them.
    """
    if upgrade.has_skills(policy.skills, env):
        return []
    has_learned_several = any(len(names_in(run.get("env") or "")) > 1 for run in policy.history)
    if not (has_learned_several and set(env.metadata["skills"]) <= set(policy.skills)):
        raise InputError("the policy was trained with other skills than this environment's.")
    return list(map(policy.skills.index, env.metadata["skills"]))
