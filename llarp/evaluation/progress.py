"""How far an episode of the benchmark got. It reads the goal and the simulator's states, after the agent."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from language_rearrangement import planner
from language_rearrangement.catalogue import SKILLS
from language_rearrangement.rules import State
from language_rearrangement.task import Task

_ORDINALS = "first", "second", "third", "fourth", "fifth"


def picks_needed(task: Task, state: State) -> list[str] | None:
    """The categories that the planner would still pick from there, or None if it finds no way."""
    solution = planner.plan(task.rules, state, task.goal)
    return solution and [SKILLS[skill].argument for skill in solution.skills if SKILLS[skill].verb == "pick"]


def progress_of(task: Task) -> dict[str, int] | None:
    """Of the `objects` that must be moved, how many it has `picked` up, and at best `delivered`."""
    needed = picks_needed(task, task.states[0])
    if not needed:
        return None
    if task.success:
        return {"objects": len(needed), "picked": len(needed), "delivered": len(needed)}
    held = {state.held for state in task.states if state.held is not None}
    picked = Counter(task.rules.categories[obj] for obj in held) & Counter(needed)
    put_down = {
        after for before, after in pairwise(task.states) if before.held is not None and after.held is None
    }
    left = [len(picks) for picks in (picks_needed(task, state) for state in put_down) if picks is not None]
    delivered = len(needed) - min([len(needed), *left])
    return {"objects": len(needed), "picked": max(picked.total(), delivered), "delivered": delivered}


def stages(progress: Iterable[Mapping[str, int] | None]) -> list[dict[str, Any]]:
    """For each stage in words, the `share` that reached it, of the `episodes` that have such a stage."""
    episodes: Sequence[Mapping[str, int]] = [one for one in progress if one]
    found = []
    for number, ordinal in enumerate(_ORDINALS, start=1):
        having = [one for one in episodes if one["objects"] >= number]
        for key, verb in (("picked", "picked up"), ("delivered", "delivered")) if having else ():
            share = sum(one[key] >= number for one in having) / len(having)
            found.append({"stage": f"{verb} the {ordinal} object", "share": share, "episodes": len(having)})
    return found
