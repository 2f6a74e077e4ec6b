"""Sums up an episode so far, skill by skill: what the policy did, what it saw, and what is left to do.

It draws on the policy's own skills, hand and perception alone. Shapes: A skills, M marks, K moves.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

NAV, PICK, PLACE = "nav", "pick", "place"
"""Skills with other verbs get only the marks of their use."""

Floats = NDArray[np.float32]
Plan = Floats
"""KA. For each move, the probability of each object (on its pick) and of each target (on its skills)."""

NAMED_WEIGHT = 0.2
"""What a name in the instruction counts for, where the reader's certainty counts for 1."""


class Mark(IntEnum):
    USED = 0
    USED_WITH_THIS_HAND = 1
    USED_HERE = 2
    USED_LAST = 3
    CHANGED_THE_HAND = 4
    HERE = 5
    """Its argument is that of the latest `nav`."""
    LATEST_TAKE = 6
    """It is the pick that last filled the hand, or its argument is where that happened."""
    EARLIER_TAKE = 7
    DESTINATION = 8
    """Its argument is where something was put down."""
    SEEN = 9
    """For a pick, its chance of working here. For a place, the best such chance of a wanted pick there."""
    UNSEEN = 10
    """For a pick, that chance on a log scale, from 0 for sure to 1 for hopeless."""
    NAMED = 11
    """How closely some words of the instruction match its argument, by their embeddings."""


_LEAST_CHANCE = 0.01


class Skills:
    def __init__(self, skills: Sequence[tuple[str, str]]) -> None:
        self.verbs_A, self.arguments_A = np.array(skills).T
        self._of: dict[str, NDArray[np.bool_]] = {verb: self.verbs_A == verb for verb in (NAV, PICK, PLACE)}
        self.alike_AA = self.arguments_A == self.arguments_A[:, None]
        self.move_objects = all(members.any() for members in self._of.values())

    def of(self, verb: str) -> NDArray[np.bool_]:
        return self._of[verb]


class Memory:
    def __init__(self, skills: Skills, plan_KA: Plan | None, named_A: Floats) -> None:
        count = len(named_A)
        self._skills = skills
        self._plan_KA = np.zeros((1, count), np.float32) if plan_KA is None else plan_KA
        self._marks_AM = np.zeros((count, len(Mark)), np.float32)
        self._marks_AM[:, Mark.NAMED] = named_A
        self._chances_AA = np.zeros((count, count), np.float32)
        """By the skills of a place, the chance of each pick there."""
        self._missing_AA = np.zeros((count, count), bool)
        """Likewise, the picks that have failed there, or whose object has since been taken away."""
        self._held: int | None = None

    def note(self, skill: int, was_holding: bool, holding: bool) -> None:
        marks, skills = self._marks_AM, self._skills
        if skills.of(NAV)[skill]:
            marks[:, Mark.HERE], marks[:, Mark.USED_HERE] = skills.alike_AA[skill], 0
        marks[:, Mark.USED_LAST] = 0
        marks[skill, [Mark.USED, Mark.USED_WITH_THIS_HAND, Mark.USED_HERE, Mark.USED_LAST]] = 1
        here = marks[:, Mark.HERE] > 0
        if skills.of(PICK)[skill] and not was_holding:
            self._missing_AA[here, skill] = True
        if holding == was_holding:
            return
        marks[:, Mark.USED_WITH_THIS_HAND], marks[skill, Mark.CHANGED_THE_HAND] = 0, 1
        if holding:
            marks[marks[:, Mark.LATEST_TAKE] > 0, Mark.EARLIER_TAKE] = 1
            marks[:, Mark.LATEST_TAKE] = here | skills.alike_AA[skill]
        else:
            marks[skills.alike_AA[skill], Mark.DESTINATION] = 1
            if self._held is not None:
                self._missing_AA[here, self._held] = False
        self._held = skill if holding else None

    def recall(self, chances_A: Floats) -> tuple[Floats, Floats, Floats]:
        """Given each pick's chance in the present view: the marks, the plan's advice, and what matters."""
        marks, picks = self._marks_AM.copy(), self._skills.of(PICK)
        advice_A = self._plan_KA.sum(axis=0) * picks
        if self._held is not None:
            # The target is that of whichever move is likeliest to have meant what is held.
            meant_K = self._plan_KA[:, self._held] + 1e-9
            advice_A += meant_K @ self._plan_KA / meant_K.sum() * ~picks
        matters_A = advice_A + NAMED_WEIGHT * marks[:, Mark.NAMED]
        # While the episode goes on, something is still wanted: the best of the objects not yet taken.
        wanted_A = matters_A * picks * (1 - marks[:, Mark.CHANGED_THE_HAND])
        wanted_A /= max(wanted_A.max(), 1e-3)

        here = marks[:, Mark.HERE] > 0
        chances_A = chances_A * picks * (1 - marks[:, Mark.USED_HERE]) * ~self._missing_AA[here].any(axis=0)
        self._chances_AA[here] = chances_A
        marks[:, Mark.SEEN] = chances_A + (self._chances_AA * wanted_A).max(axis=1)
        marks[:, Mark.UNSEEN] = picks * np.log(chances_A.clip(_LEAST_CHANCE)) / np.log(_LEAST_CHANCE)
        return marks, advice_A.astype(np.float32), np.where(picks, wanted_A, matters_A).astype(np.float32)
