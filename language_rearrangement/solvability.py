"""Whether an episode makes a fair task, by the planner in the built-in world."""

from language_rearrangement import planner
from language_rearrangement.catalogue import MAX_STEPS
from language_rearrangement.episodes.record import Episode
from language_rearrangement.worlds.builtin.world import start_task


def trouble_with(episode: Episode) -> str | None:
    task = start_task(episode)
    if (solution := planner.plan(task.rules, task.state, task.goal)) is None:
        return "the planner finds no solution"
    if len(solution.skills) > MAX_STEPS:
        return f"the solution takes {len(solution.skills)} skills, and an episode has {MAX_STEPS}"
    return None if solution.skills else "the goal holds from the start"
