"""The dense reward, as the paper states it and as its released code computes it."""

from collections.abc import Callable
from typing import NamedTuple

from llarp_base.errors import InputError


class Reward(NamedTuple):
    success: float
    subgoal: float
    subgoals_share_one_payment: bool
    invalid: float
    step: float

    def __call__(self, *, success: bool, valid: bool, new_subgoals: int, subgoals: int) -> float:
        progress = new_subgoals / max(subgoals, 1) if self.subgoals_share_one_payment else new_subgoals
        return self.success * success + self.subgoal * progress + self.invalid * (not valid) + self.step


REWARDS: dict[str, Reward | Callable[..., float]] = {
    "paper": Reward(success=10, subgoal=5, subgoals_share_one_payment=False, invalid=-0.1, step=-0.01),
    "release": Reward(success=10, subgoal=5, subgoals_share_one_payment=True, invalid=0, step=0),
}
_BUILT_IN = tuple(REWARDS)


def register_reward(name: str, reward: Callable[..., float]) -> None:
    """Make `task.reward=name` call `reward` at every step, with the keyword arguments of a `Reward`."""
    if name in _BUILT_IN:
        raise InputError(f"{name!r} is a built-in reward. Choose another name.")
    REWARDS[name] = reward
