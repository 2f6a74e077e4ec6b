"""A dataset as a vector environment that is its own expert. Each row holds one episode in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llarp.demonstrations.dataset import Dataset, Demonstration
from llarp.envs.batching import batched
from llarp.envs.protocol import Action, Array, Env, Info, Observation, has_success, interface_of


@dataclass
class _Row:
    number: int
    episode: Demonstration
    step: int = 0

    @property
    def has_ended(self) -> bool:
        return self.step == len(self.episode.actions)


class Playback:
    """Rows play episodes at random, whatever actions they are given."""

    def __init__(self, dataset: Dataset, like: Env, num_envs: int, image_size: int) -> None:
        """`like` is the environment that the policy is for."""
        dataset.fit_to(like)
        self.num_envs = num_envs
        self.metadata = like.metadata
        self._dataset = dataset
        self._size = image_size
        self._rng = np.random.default_rng(0)
        self._rows: list[_Row] = []

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        self._rng = np.random.default_rng(seed)
        self._rows = [self._drawn() for _ in range(self.num_envs)]
        return self._observe()

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        rewards = np.zeros(self.num_envs)
        for index, row in enumerate(self._rows):
            if row.has_ended:
                self._rows[index] = self._drawn()
            else:
                rewards[index] = row.episode.rewards[row.step]
                row.step += 1
        ended = np.array([row.has_ended for row in self._rows])
        terminated = ended & [row.episode.is_terminated for row in self._rows]
        observation, info = self._observe()
        return observation, rewards, terminated, ended & ~terminated, info

    def restart(self) -> Observation:
        self._rows = [self._drawn() if row.has_ended else row for row in self._rows]
        return self._observe()[0]

    def expert_skills(self, rows: Sequence[int]) -> list[Action]:
        return [self._rows[row].episode.actions[self._rows[row].step] for row in rows]

    def snapshot(self) -> dict[str, Any]:
        return {"random": self._rng.bit_generator.state, "rows": [(r.number, r.step) for r in self._rows]}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._rng.bit_generator.state = snapshot["random"]
        self._rows = [_Row(number, self._dataset[number], step) for number, step in snapshot["rows"]]

    def close(self) -> None:
        self._rows = []

    def _drawn(self) -> _Row:
        number = int(self._rng.integers(self._dataset.count))
        return _Row(number, self._dataset[number])

    def _observe(self) -> tuple[Observation, Info]:
        rows = self._rows
        seen = [row.episode.seen[row.step] for row in rows]
        solved = [row.has_ended and row.episode.success for row in rows]
        info = {
            "family": ["demonstration"] * len(rows),
            "success": np.array(solved if has_success(self) else [None] * len(rows)),
            "valid": np.array([not row.step or row.episode.valid[row.step - 1] for row in rows]),
        }
        return batched(seen, interface_of(self), len(self.metadata["skills"]), self._size), info
