"""What filled the hand. A thing goes by that skill, such as `pick apple`."""

import numpy as np

from llarp.policy.spans import Trajectory

_HAND = "hand"
"""In an episode's state: whether the hand was full, and the skill that had filled it, or -1."""


def filled_by(trajectory: Trajectory) -> int | None:
    """While the hand is full. It keeps track, so it has to be asked at every step, once or more."""
    was_full, skill = trajectory.state.get(_HAND, (False, -1))
    if trajectory.holding != was_full:
        skill = trajectory.last_skill if trajectory.holding else -1
        trajectory.state[_HAND] = np.array([trajectory.holding, skill])
    return int(skill) if skill >= 0 else None
