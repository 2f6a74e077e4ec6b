"""`RUN/best`: the policy with the highest mean success in validation, and then the highest efficiency.

Where a task has no success, it is the one with the highest mean return.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import Console

from llarp.storage import numbered, saved_policy

if TYPE_CHECKING:
    from llarp.policy.policy import Policy


def keep_if_best(policy: "Policy", scores: dict[str, Any], best: Path, console: Console) -> None:
    """`scores` are those of its validation, as a card keeps them."""
    if (best / "config.json").exists():
        to_beat = saved_policy.read(best).scores
        if to_beat is None or _validation(to_beat) != _validation(scores):
            aside = numbered.set_aside(best)
            console.print(f"The validation has changed, so the best policy so far is now in {aside}.")
        elif not _beats(scores, to_beat):
            return

    history = policy.history
    policy.history = [*history[:-1], history[-1] | {"chosen_by_validation": True}]
    policy.scores = scores | {
        "notes": [*scores["notes"], "It was chosen by these scores, so they flatter it."]
    }
    try:
        policy.save_pretrained(best)
    finally:
        policy.history = history
        policy.scores = None


def _validation(scores: Mapping[str, Any]) -> tuple[object, ...]:
    """The first note, which names the world and the episodes, and their number in each split."""
    sizes = {name: split["episodes"] for name, split in scores["splits"].items()}
    return scores["notes"][:1], sizes


def _beats(scores: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """By a measure that both have. A task that reports success only when it is won may have none in one."""
    keys = (
        ["return"] if "return" in (scores.get("measure"), other.get("measure")) else ["success", "efficiency"]
    )
    ours, theirs = (
        [fmean(split.get(key, -math.inf) for split in one["splits"].values()) for key in keys]
        for one in (scores, other)
    )
    return ours > theirs
