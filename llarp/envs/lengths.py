"""How long an environment's texts and episodes are, for the estimate of a run's memory."""

from statistics import fmean
from typing import NamedTuple

from language_rearrangement import MAX_STEPS
from llarp.envs.sharing import Openings


class Lengths(NamedTuple):
    """The defaults are the benchmark's."""

    instruction: float = 128
    step_text: float = 0
    """Both are in characters."""
    steps: int = MAX_STEPS


def lengths_of(played: Openings, limit: int) -> Lengths:
    """An episode that was left unfinished is taken to last twice as long, within its limit."""
    seen = [step.seen for opening in played.values() for step in opening]
    steps = [(len(opening) - 1) * (1 if opening[-1].ended else 2) for opening in played.values()]
    return Lengths(
        instruction=max(len(one.text) for one in seen),
        step_text=fmean(len(one.step_text) for one in seen),
        steps=min(max(steps), limit),
    )
