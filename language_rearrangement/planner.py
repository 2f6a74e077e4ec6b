"""A privileged planner: it reads the goal and the state, which no learned policy may.

It searches best-first over *errands*, short skill sequences that each settle one unmet fact. Every
errand is played through the real rules, so a returned plan always works.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from language_rearrangement.catalogue import (
    CATEGORIES,
    FRIDGE_MARKER,
    INTERIOR,
    MARKERS,
    RECEPTACLES,
    SKILL_INDEX,
    SURFACES,
)
from language_rearrangement.goals import Condition, Fact
from language_rearrangement.rules import Rules, State

Subgoal = tuple[Fact, ...]

_MAX_EXPANSIONS = 500
_SKILLS_PER_MOVE = 4
_EMPTY_HAND = Fact("not_holding")


class Plan(NamedTuple):
    skills: tuple[int, ...]
    subgoals: tuple[Subgoal, ...]
    """What each skill brings about. Free choices, such as where to set an object aside, have none."""
    end: State


def plan(rules: Rules, state: State, goal: Condition) -> Plan | None:
    """A shortest or near-shortest plan from `state`, or None if the search finds none."""
    errands = _Errands(rules)
    order = count()
    frontier = [(0.0, next(order), Plan((), (), state))]
    seen = {state}
    for _ in range(_MAX_EXPANSIONS):
        if not frontier:
            break
        _, _, route = heapq.heappop(frontier)
        if rules.holds(route.end, goal):
            return route
        for fact in dict.fromkeys(unmet(rules, route.end, goal)):
            for longer in errands.settle(route, fact):
                if longer.end not in seen:
                    seen.add(longer.end)
                    cost = len(longer.skills) + _estimate(rules, longer.end, goal)
                    heapq.heappush(frontier, (cost, next(order), longer))
    return None


def unmet(rules: Rules, state: State, condition: Condition) -> Iterator[Fact]:
    if rules.holds(state, condition):
        return
    if isinstance(condition, Fact):
        yield condition
    else:
        for term in condition.terms:
            yield from unmet(rules, state, term)


def _estimate(rules: Rules, state: State, condition: Condition) -> float:
    """About how many skills `condition` still needs."""
    if isinstance(condition, Fact):
        if rules.holds(state, condition):
            return 0
        return _SKILLS_PER_MOVE if condition.name in ("on_top", "in") else 1
    costs = (_estimate(rules, state, term) for term in condition.terms)
    return sum(costs) if condition.needs_all else min(costs, default=float("inf"))


class _Errands:
    """Each method yields the ways to extend `route` until something is true."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def settle(self, route: Plan, fact: Fact) -> Iterator[Plan]:
        if fact.name.startswith("robot_at"):
            return self._go_until(route, fact)
        if fact.name.startswith(("opened", "closed")):
            return self._work_door(route, fact.place, fact.name.startswith("opened") != fact.negated)
        if fact.name in ("on_top", "in"):
            return self._carry(route, fact)
        if (fact.name == "holding") == fact.negated:
            return self._set_aside(route)
        wanted = [fact.obj] if fact.obj >= 0 else range(len(route.end.positions))
        return (longer for obj in wanted for longer in self._fetch(route, obj))

    def _do(self, route: Plan, verb: str, target: int, *subgoal: Fact) -> Iterator[Plan]:
        skill = SKILL_INDEX[verb, target]
        if (state := self._rules.apply(route.end, skill)) is not None:
            subgoals = (*route.subgoals, subgoal) if subgoal else route.subgoals
            yield Plan((*route.skills, skill), subgoals, state)

    def _approach(self, route: Plan, place: int, *subgoal: Fact) -> Iterator[Plan]:
        if self._rules.at(route.end, place):
            return iter([route])
        return self._do(route, "nav", place, *subgoal)

    def _places_near(self, state: State, obj: int) -> Iterator[int]:
        """Every place, with the object's own receptacle first."""
        yield from (place for place in RECEPTACLES if self._rules.on(state, obj, place))
        yield from RECEPTACLES
        yield from MARKERS

    def _go_until(self, route: Plan, fact: Fact) -> Iterator[Plan]:
        places = self._places_near(route.end, fact.obj) if fact.obj >= 0 else (fact.place, *SURFACES)
        for place in places:
            for moved in self._do(route, "nav", place, fact):
                if self._rules.holds(moved.end, fact):
                    yield moved

    def _work_door(self, route: Plan, marker: int, opened: bool) -> Iterator[Plan]:
        kind = "fridge" if marker == FRIDGE_MARKER else "cab"
        result = Fact(f"{'opened' if opened else 'closed'}_{kind}", place=marker)
        for near in self._approach(route, marker, Fact("robot_at", place=marker)):
            yield from self._do(near, "open" if opened else "close", marker, result)

    def _set_aside(self, route: Plan) -> Iterator[Plan]:
        for place in RECEPTACLES:
            if place in SURFACES or self._rules.at(route.end, place):
                for near in self._approach(route, place):
                    yield from self._do(near, "place", place)

    def _carry(self, route: Plan, fact: Fact) -> Iterator[Plan]:
        receptacle = fact.place if fact.name == "on_top" else INTERIOR.get(fact.place)
        if receptacle is None:
            return
        for fetched in self._fetch(route, fact.obj):
            if fetched.end.held != fact.obj or fact.negated:
                yield fetched
                continue
            arrived = Fact("holding", fact.obj), Fact("robot_at", place=receptacle)
            for near in self._approach(fetched, receptacle, *arrived):
                yield from self._do(near, "place", receptacle, fact)

    def _fetch(self, route: Plan, obj: int) -> Iterator[Plan]:
        """Take `obj` in hand, or else clear one obstacle to that."""
        state = route.end
        if state.held == obj:
            yield route
        elif state.held is not None:
            yield from self._set_aside(route)
        elif (marker := self._rules.shut_in(state, obj)) is not None:
            yield from self._work_door(route, marker, opened=True)
        else:
            yield from self._grasp(route, obj)

    def _grasp(self, route: Plan, obj: int) -> Iterator[Plan]:
        category = CATEGORIES.index(self._rules.categories[obj])
        in_reach = Fact("robot_at_obj", obj)
        blocked = None
        for near in self._within_reach(route, in_reach):
            for picked in self._do(near, "pick", category, Fact("holding", obj)):
                if picked.end.held == obj:
                    yield picked
                    return
                blocked = blocked or picked._replace(subgoals=near.subgoals)
        # `pick` takes the first object of a category, so an earlier one has to go elsewhere.
        if blocked is not None:
            yield from self._set_aside(blocked)

    def _within_reach(self, route: Plan, in_reach: Fact) -> Iterator[Plan]:
        if self._rules.holds(route.end, in_reach):
            yield route
        for place in self._places_near(route.end, in_reach.obj):
            for moved in self._do(route, "nav", place, in_reach, _EMPTY_HAND):
                if self._rules.holds(moved.end, in_reach):
                    yield moved
