"""Skills as tokens, and the forks at which their spellings part.

    nav ─┬─ sink ─ ⏎             The first fork has the tokens nav and pick. The one after nav has sink and
         └─ sofa ─ ⏎             sofa. A token that nothing competes with, such as apple or the line's end,
    pick ── apple ─ ⏎            has probability 1, and needs no hidden state.

Shapes: A skills.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llarp.models.attention import Integers

Tokens = tuple[int, ...]


class Fork(NamedTuple):
    beginning: Tokens
    tokens: list[int]
    """Those that can follow it."""
    branch_A: Integers
    """For each skill, the place of its next token among those, or -1 if it begins otherwise."""


class Spellings:
    def __init__(self, tokens: Sequence[Tokens | None]) -> None:
        """None stands for a skill that cannot be chosen. No spelling may be the beginning of another."""
        self.tokens = tokens
        self.is_allowed_A = np.array([spelling is not None for spelling in tokens])
        following: dict[Tokens, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for skill, spelling in enumerate(tokens):
            for depth, token in enumerate(spelling or ()):
                following[(spelling or ())[:depth]][token].append(skill)

        self.forks: list[Fork] = []
        self.forks_of: list[list[Fork]] = [[] for _ in tokens]
        """For each skill, those on its way, in order."""
        for beginning in sorted(following, key=len):
            if len(branches := following[beginning]) > 1:
                fork = Fork(beginning, list(branches), np.full(len(tokens), -1))
                self.forks.append(fork)
                for branch, skills in enumerate(branches.values()):
                    fork.branch_A[skills] = branch
                    for skill in skills:
                        self.forks_of[skill].append(fork)
