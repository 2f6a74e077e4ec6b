"""Why an episode failed. It reads the goal and the simulator's states, after the agent has played.

A cause is about what is still unmet at the end, so it fits the task: docs/evaluation.md lists them.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from language_rearrangement.catalogue import SKILLS_WITH_STOP
from language_rearrangement.planner import unmet
from language_rearrangement.rules import State
from language_rearrangement.task import Task
from llarp.evaluation.progress import picks_needed

_LONGEST_LOOP = 6
_LAPS = 3
_RECENT_STEPS = 4


def cause_of_failure(skills: Sequence[object], ran_out: bool, task: Task | None) -> str:
    """The first that applies. Without a task, only the skills are known."""
    if not ran_out:
        return "ended early"
    if task is None:
        return "loop" if _loops(skills) else "out of time"
    needed = picks_needed(task, task.states[0])
    if needed:
        return _cause_of_a_move(task, needed)
    facts = {fact.name for fact in unmet(task.rules, task.state, task.goal)}
    if any(name.startswith(("opened", "closed")) for name in facts):
        return "door left as it was"
    if "robot_at_obj" in facts:
        return "never found"
    return "never arrived" if "robot_at" in facts else "out of time"


def _cause_of_a_move(task: Task, needed: list[str]) -> str:
    """`needed` are the categories that had to be picked at the start."""
    skills = (SKILLS_WITH_STOP[skill] for skill in task.skills)
    tried = [skill.argument for skill in skills if skill.verb == "pick"]
    held = {task.rules.categories[state.held] for state in task.states if state.held is not None}
    if not tried:
        return "never picked"
    if not held & set(needed) and 2 * sum(name in needed for name in tried) < len(tried):
        return "wrong object"

    # What is in the hand needs no pick, so this is asked for before it was taken.
    last_empty = next((state for state in reversed(task.states) if state.held is None), task.state)
    missing = picks_needed(task, last_empty) or needed
    for category, before, after in _carries(task):
        left_before, left_after = (len(picks_needed(task, state) or needed) for state in (before, after))
        if category in missing and left_after >= left_before:
            return "undid a delivery" if left_after > left_before else "wrong target"
    if set(missing) - set(tried):
        return "left one out"
    if task.last_progress and task.steps - task.last_progress < _RECENT_STEPS:
        return "out of time"
    is_holding_one = task.state.held is not None and task.rules.categories[task.state.held] in missing
    return "never put down" if is_holding_one else "never found"


def _carries(task: Task) -> Iterator[tuple[str, State, State]]:
    """Each thing that it has put down, with the states before it was picked and after it was placed."""
    empty_handed = task.states[0]
    for before, after in pairwise(task.states):
        if after.held is None:
            if before.held is not None:
                yield task.rules.categories[before.held], empty_handed, after
            empty_handed = after


def _loops(skills: Sequence[object]) -> bool:
    """It ends on the same few skills, over and over."""
    for length in range(2, _LONGEST_LOOP + 1):
        if list(skills[-length * _LAPS :]) == list(skills[-length:]) * _LAPS:
            return True
    return False
