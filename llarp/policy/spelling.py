"""Skills as tokens, and the forks at which their spellings part.

    nav ─┬─ sink ─ ⏎             The first fork has the tokens nav and pick. The one after nav has sink and
         └─ sofa ─ ⏎             sofa. A token that nothing competes with, such as apple or the line's end,
    pick ── apple ─ ⏎            has probability 1, and needs no hidden state.

Shapes: A skills, S of them that pass a fork.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llarp.envs.protocol import Array
from llarp.models.attention import Integers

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
        following: dict[Tokens, dict[int, int]] = defaultdict(dict)
        """After each beginning, the next token of each skill."""
        for skill, spelling in enumerate(tokens):
            for depth, token in enumerate(spelling or ()):
                following[(spelling or ())[:depth]][skill] = token

        self.forks: list[Fork] = []
        self.forks_of: list[list[Fork]] = [[] for _ in tokens]
        """For each skill, those on its way, in order."""
        for beginning in sorted(following, key=len):
            next_tokens = following[beginning]
            branches = {token: branch for branch, token in enumerate(dict.fromkeys(next_tokens.values()))}
            if len(branches) > 1:
                branch_S = np.array([branches[token] for token in next_tokens.values()])
                fork = Fork(beginning, list(branches), np.array(list(next_tokens)), branch_S)
                self.forks.append(fork)
                for skill in next_tokens:
                    self.forks_of[skill].append(fork)

    def way(self, skill: int) -> "Way":
        return Way(skill, self.names[skill], self.tokens[skill], self.forks_of[skill], self.is_allowed_A)


class Way(NamedTuple):
    """All that is needed of a step's spellings once a skill has been taken."""

    skill: int
    name: str | None
    tokens: Tokens | None
    forks: list[Fork]
    is_allowed_A: Array
