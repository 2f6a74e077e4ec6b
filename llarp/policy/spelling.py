"""Skills as tokens, and the forks at which their spellings part.

    nav ─┬─ sink ─ ⏎             The first fork has the tokens nav and pick. The one after nav has sink and
         └─ sofa ─ ⏎             sofa. A token that nothing competes with, such as apple or the line's end,
    pick ── apple ─ ⏎            has probability 1, and needs no hidden state.

Shapes: A skills, S of them that pass a fork.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from llarp.envs.protocol import Array
from llarp.models.attention import Integers
from llarp.models.tokens import common_start

Tokens = tuple[int, ...]


class Fork(NamedTuple):
    beginning: Tokens
    tokens: list[int]
    """Those that can follow it."""
    skill_S: Integers
    """The skills that begin so, in order."""
    branch_S: Integers
    """The place of each one's next token among `tokens`."""

    def branch_of(self, skill: int) -> int:
        return int(self.branch_S[self.skill_S.searchsorted(skill)])

    def least(self, counts_A: Integers) -> Integers:
        """For each of `tokens`, the least count among the skills that go on with it."""
        least_K = np.full(len(self.tokens), counts_A.max())
        np.minimum.at(least_K, self.branch_S, counts_A[self.skill_S])
        return least_K

    def first_skill_of(self, branch: int) -> int:
        return int(self.skill_S[(self.branch_S == branch).argmax()])


class Spellings:
    def __init__(self, names: Sequence[str | None], tokens: Sequence[Tokens | None]) -> None:
        """None stands for a skill that cannot be chosen. No spelling may be the beginning of another."""
        self.names = names
        self.tokens = tokens
        self.is_allowed_A = np.array([spelling is not None for spelling in tokens])
        self.longest = max(len(spelling or ()) for spelling in tokens)
        self._fork_after: dict[Tokens, Fork | None] = {}
        self._first = self._fork_among(np.flatnonzero(self.is_allowed_A))

    @cached_property
    def forks(self) -> list[Fork]:
        """All of them, the earliest first."""
        found = [self._first] if self._first else []
        for fork in found:  # It grows meanwhile.
            shared = np.flatnonzero(np.bincount(fork.branch_S) > 1).tolist()
            found += filter(None, (self._next(fork, branch) for branch in shared))
        return sorted(found, key=lambda fork: (len(fork.beginning), fork.skill_S[0]))

    def forks_of(self, skill: int) -> list[Fork]:
        """Those on its way, in order."""
        found = []
        fork = self._first if self.is_allowed_A[skill] else None
        while fork:
            found.append(fork)
            fork = self._next(fork, fork.branch_of(skill))
        return found

    def way(self, skill: int) -> "Way":
        return Way(skill, self.names[skill], self.tokens[skill], self.forks_of(skill), self.is_allowed_A)

    def _next(self, fork: Fork, branch: int) -> Fork | None:
        """It is found when first asked for, since a step may offer a thousand new skills and spells one."""
        beginning = (*fork.beginning, fork.tokens[branch])
        if beginning not in self._fork_after:
            self._fork_after[beginning] = self._fork_among(fork.skill_S[fork.branch_S == branch])
        return self._fork_after[beginning]

    def _fork_among(self, skill_S: Integers) -> Fork | None:
        """Where these skills first part."""
        if len(skill_S) < 2:
            return None
        spelled = [self.tokens[skill] or () for skill in skill_S.tolist()]
        # What the first and the last in the alphabet begin with, all do.
        depth = common_start(min(spelled), max(spelled))
        next_tokens = [spelling[depth] for spelling in spelled]
        branches = {token: branch for branch, token in enumerate(dict.fromkeys(next_tokens))}
        branch_S = np.array([branches[token] for token in next_tokens])
        return Fork(spelled[0][:depth], list(branches), skill_S, branch_S)


class Way(NamedTuple):
    """All that is needed of a step's spellings once a skill has been taken."""

    skill: int
    name: str | None
    tokens: Tokens | None
    forks: list[Fork]
    is_allowed_A: Array
