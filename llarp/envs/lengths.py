"""How long an environment's texts and episodes are, for the estimate of a run's memory."""

from statistics import fmean

from llarp.envs.protocol import Lengths
from llarp.envs.sharing import Openings


def lengths_of(played: Openings, limit: int) -> Lengths:
    """Of random play, which is how an untrained policy plays."""
    seen = [step.seen for opening in played.values() for step in opening]
    longest = max(played.values(), key=len)
    steps = len(longest) - 1
    if not longest[-1].ended and limit <= 2 * steps:
        # It was left unfinished, but had most of its time behind it.
        steps = limit
    return Lengths(
        instruction=max(len(one.text) for one in seen),
        step_text=fmean(len(one.step_text) for one in seen),
        steps=min(steps, limit),
    )
