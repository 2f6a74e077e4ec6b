"""The environments that `env` names, as one: their skills are joined by name, and each masks the others'."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llarp.envs.checked_env import CheckedEnv, translation_of
from llarp.envs.contract import Findings
from llarp.envs.making import names_in
from llarp.envs.normalisers import Statistics
from llarp.envs.observations import Seen
from llarp.envs.protocol import Action
from llarp.envs.seeds import stream
from llarp_base.errors import InputError


class TaskSet:
    def __init__(
        self, env: str, kwargs: Mapping[str, Any] | None, findings: Findings, weights: Sequence[float] | None
    ) -> None:
        self.names = names_in(env)
        self.findings = list(findings.by_task) or [findings] * len(self.names)
        self._kwargs = kwargs
        self._weights = np.array(weights or [1.0] * len(self.names))
        if len(self._weights) != len(self.names) or not self._weights.any():
            raise InputError(
                f"env_weights needs a number for each of the {len(self.names)} in env, not all 0."
            )
        self._spare = {task: CheckedEnv(name, kwargs) for task, name in enumerate(self.names)}
        """They have given their names, and are the first to be played."""
        self.statistics = [
            Statistics(its.moments or made.normalisers.as_made)
            for its, made in zip(self.findings, self._spare.values(), strict=True)
        ]
        named = [made.names for made in self._spare.values()]
        self.declares_skills = all(names.are_declared for names in named)
        self.skills = named[0].skills
        if any(names.skills != self.skills for names in named):
            self.skills = list(dict.fromkeys(skill for names in named for skill in names.skills))
        self._own_numbers = [
            None if names.skills == self.skills else self._numbers(names.skills) for names in named
        ]
        """For each task that lacks some skills or has another order: its own number for each skill, or -1."""

        self.translations = [
            found.translation or translation_of(name, self._kwargs)
            for name, found in zip(self.names, self.findings, strict=True)
        ]
        interfaces = [translation.interface for translation in self.translations]
        self.interface = interfaces[0]
        for name, interface in zip(self.names, interfaces, strict=True):
            if interface != self.interface:
                raise InputError(
                    f"{self.names[0]} and {name} differ in what they observe or in their kind of action, "
                    f"so one policy cannot play both: {self.interface} and {interface}."
                )

    def make(self, task: int) -> CheckedEnv:
        env = self._spare.pop(task, None) or CheckedEnv(self.names[task], self._kwargs)
        env.statistics = self.statistics[task]
        return env

    def drawn_by(self, seed: int) -> int:
        """The task of a training episode."""
        if len(self.names) == 1:
            return 0
        return int(stream(seed, "task").choice(len(self.names), p=self._weights / self._weights.sum()))

    def own_action(self, task: int, action: Action) -> Action:
        numbers = self._own_numbers[task]
        return action if numbers is None else int(numbers[np.asarray(action)])

    def with_all_skills(self, task: int, seen: Seen) -> Seen:
        if (numbers := self._own_numbers[task]) is None:
            return seen
        return seen._replace(
            allowed=(numbers >= 0) & (True if seen.allowed is None else seen.allowed[numbers])
        )

    def close(self) -> None:
        for env in self._spare.values():
            env.close()

    def _numbers(self, own: list[tuple[str, str]]) -> np.ndarray:
        if len(set(own)) < len(own):
            raise InputError(
                "skills are joined by name, so each of several environments needs distinct ones."
            )
        return np.array([own.index(skill) if skill in own else -1 for skill in self.skills])
