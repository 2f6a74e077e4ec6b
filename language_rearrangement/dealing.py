"""Which episode a row of a vector environment plays next."""

from collections.abc import Sequence

import numpy as np

from language_rearrangement.episodes.record import Episode, scene_of

EPISODES_PER_SCENE = 50
"""How long a simulator that loads scenes slowly stays in one."""


class Dealer:
    def __init__(self, episodes: Sequence[Episode], shuffle: bool, simulators: int) -> None:
        self.episodes = episodes
        self._shuffle = shuffle
        self._simulators = simulators
        self.dealt = 0
        self.stays: dict[int, tuple[str, int]] = {}
        """Each simulator's scene, and how many more episodes it plays there."""
        self.seeds: dict[int, int] = {}
        """Of each simulator's next deal. So its episodes are known ahead, whenever the others' end."""

    def restart(self) -> None:
        self.dealt = 0
        self.stays = {}
        self.seeds = {}

    def copy(self) -> "Dealer":
        other = Dealer(self.episodes, self._shuffle, self._simulators)
        other.dealt = self.dealt
        other.stays = dict(self.stays)
        other.seeds = dict(self.seeds)
        return other

    def fingerprint(self) -> list[object]:
        first = self.episodes[0]
        last = self.episodes[-1]
        return [len(self.episodes), first.scene, first.instruction, last.scene, last.instruction]

    def deal(self, row: int, rng: np.random.Generator) -> tuple[int, int | None]:
        """An episode's index, and the seed to play it under in place of its own."""
        self.dealt += 1
        if not self._shuffle:
            return (self.dealt - 1) % len(self.episodes), None
        if not self._simulators:
            index, seed = rng.integers((len(self.episodes), 1 << 32)).tolist()
            return index, seed

        simulator = row % self._simulators
        if simulator not in self.seeds:
            self.seeds = dict(enumerate(rng.integers(1 << 53, size=self._simulators).tolist()))
        own = np.random.default_rng(self.seeds[simulator])
        index, seed, self.seeds[simulator] = own.integers((len(self.episodes), 1 << 32, 1 << 53)).tolist()
        # A scene is as likely as its share of the episodes, so every episode stays equally likely.
        scene, left = self.stays.pop(simulator, (scene_of(self.episodes, index), EPISODES_PER_SCENE))
        while scene_of(self.episodes, index) != scene:
            index = int(own.integers(len(self.episodes)))
        if left > 1:
            self.stays[simulator] = scene, left - 1
        return index, seed
