"""Looks for skills that pay all of an episode's subgoals. Whatever it finds is then played for real."""

import heapq
from itertools import count

from language_rearrangement import MAX_STEPS, SKILLS

MOST_STATES = 3000


def paying_skills(task):
    """Best first, by the subgoals still unpaid and the facts that the next one lacks. None if it gives up."""
    rules, order = task.rules, count()
    facts = [fact for subgoal in task.subgoals for fact in subgoal]
    named = {rules.categories[fact.obj] for fact in facts if fact.obj >= 0}
    skills = [i for i, s in enumerate(SKILLS) if s.argument in named or s.verb in ("nav", "place")]
    skills += [i for i, s in enumerate(SKILLS) if s.verb in ("open", "close") and s.argument == "fridge"]

    def lacking(state, subgoal):
        return sum(not rules.holds(state, fact) for fact in subgoal)

    def still_unpaid(state, subgoals):
        return tuple(s for s in subgoals if not all(rules.holds(state, fact) for fact in s))

    frontier, seen = [(0, 0, task.state, still_unpaid(task.state, task.subgoals), ())], set()
    for _ in range(MOST_STATES):
        if not frontier:
            break
        _, _, state, unpaid, taken = heapq.heappop(frontier)
        for skill in skills:
            after = rules.apply(state, skill) or state
            if not (left := still_unpaid(after, unpaid)):
                return (*taken, skill)
            if (after, left) not in seen and len(taken) + 1 < MAX_STEPS and not rules.holds(after, task.goal):
                seen.add((after, left))
                cost = 4 * len(left) + min(lacking(after, left[0]), 3) + len(taken) / 2
                heapq.heappush(frontier, (cost, next(order), after, left, (*taken, skill)))
    return None
