"""Goal trees: their syntax, and their expansion over the objects of one scene."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations, product
from typing import Any, NamedTuple, TypeVar, cast

from language_rearrangement import catalogue
from llarp_base.errors import InputError, unknown

MAX_GOAL_DEPTH = 16
MAX_GOAL_TERMS = 10_000
"""The most nodes in a goal, as written and with its quantifiers expanded."""

# What each argument of each predicate may name.
_SIGNATURES = {
    "robot_at": ("entity",),
    "robot_at_obj": ("object",),
    "holding": ("object",),
    "not_holding": (),
    "on_top": ("object", "receptacle"),
    "in": ("object", "marker"),
    "opened_fridge": ("marker",),
    "closed_fridge": ("marker",),
    "opened_cab": ("marker",),
    "closed_cab": ("marker",),
}
_PLACES = {"receptacle": catalogue.RECEPTACLES, "marker": catalogue.MARKERS}
_CONNECTIVES = ("AND", "OR", "NAND", "NOR")
_QUANTIFIERS = ("EXISTS", "FORALL")
_PREDICATE = re.compile(r"(\w+)\s*\(([^()]*)\)")


class Predicate(NamedTuple):
    """A predicate as written: its arguments are variables, object names and place ids."""

    name: str
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.arguments)})"


class Goal(NamedTuple):
    """A connective over `terms`, wrapped in a quantifier over (name, category) variables."""

    connective: str
    terms: "tuple[Goal | Predicate, ...]"
    quantifier: str | None = None
    variables: tuple[tuple[str, str], ...] = ()


NEVER = Goal("OR", ())
"""Nothing reaches it."""


class Fact(NamedTuple):
    """A predicate about one scene's object and place indices; -1 where it has none."""

    name: str
    obj: int = -1
    place: int = -1
    negated: bool = False


class Junction(NamedTuple):
    """All, or any, of `terms`."""

    needs_all: bool
    terms: "tuple[Condition, ...]"


Condition = Fact | Junction
_Node = TypeVar("_Node", Goal, Predicate)


def parse_predicate(text: object) -> Predicate:
    match = _PREDICATE.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        shown = repr(text[:200]) if isinstance(text, str) else f"a {type(text).__name__}"
        raise InputError(f"{shown} is not a predicate such as 'holding(X)'.")
    name, listed = match.groups()
    if name not in _SIGNATURES:
        raise unknown("predicate", name, _SIGNATURES)
    arguments = tuple(word.strip() for word in listed.split(",")) if listed.strip() else ()
    if len(arguments) != len(_SIGNATURES[name]):
        raise InputError(f"{name} takes {len(_SIGNATURES[name])} arguments, not {len(arguments)}.")
    return Predicate(name, arguments)


def parse_goal(tree: object) -> Goal:
    """Read a goal from the nested dictionaries that the official files hold."""
    budget = _Budget()

    def parse(node: object, depth: int) -> Goal:
        if depth > MAX_GOAL_DEPTH:
            raise InputError(f"the goal is nested more than {MAX_GOAL_DEPTH} levels deep.")
        if not isinstance(node, Mapping) or not isinstance(node.get("sub_exprs"), list):
            raise InputError("a goal needs an 'expr_type' and a list of 'sub_exprs'.")
        if node.get("expr_type") not in _CONNECTIVES:
            raise unknown("connective", node.get("expr_type"), _CONNECTIVES)
        budget.spend(len(node["sub_exprs"]))
        terms = tuple(
            parse_predicate(term) if isinstance(term, str) else parse(term, depth + 1)
            for term in node["sub_exprs"]
        )
        return Goal(node["expr_type"], terms, *_parse_quantifier(node))

    return parse(tree, 1)


def goal_tree(goal: Goal) -> dict[str, object]:
    """The inverse of `parse_goal`."""
    terms = [goal_tree(term) if isinstance(term, Goal) else str(term) for term in goal.terms]
    tree: dict[str, object] = {"expr_type": goal.connective, "sub_exprs": terms}
    if goal.quantifier:
        inputs = [{"name": name, "expr_type": category} for name, category in goal.variables]
        tree |= {"quantifier": goal.quantifier, "inputs": inputs}
    return tree


def _parse_quantifier(node: Mapping[str, object]) -> tuple[str | None, tuple[tuple[str, str], ...]]:
    quantifier = node.get("quantifier")
    inputs = node.get("inputs") or []
    if quantifier is None and not inputs:
        return None, ()
    if quantifier not in _QUANTIFIERS:
        raise unknown("quantifier", quantifier, _QUANTIFIERS)
    if not isinstance(inputs, list) or not all(
        isinstance(item, Mapping) and isinstance(item.get("name"), str) for item in inputs
    ):
        raise InputError("a goal's 'inputs' must list {name, expr_type} pairs.")
    for item in inputs:
        if item.get("expr_type") not in catalogue.CATEGORIES:
            raise unknown("category", item.get("expr_type"), catalogue.CATEGORIES)
    variables = tuple((item["name"], item["expr_type"]) for item in inputs)
    if len(dict(variables)) < len(variables):
        raise InputError("two inputs of one quantifier have the same name.")
    return str(quantifier), variables


def bare_name(place_id: str) -> str:
    """Habitat v0.3.4 puts `<parent handle>|` before the name that v0.3.0 gives a receptacle."""
    return place_id.rpartition("|")[2]


def place_name(argument: str) -> str:
    """A place's plain name for its id. Any other argument stays as it is."""
    place = catalogue.PLACE_BY_ID.get(bare_name(argument))
    return argument if place is None else catalogue.PLACE_NAMES[place]


def place_id(argument: str) -> str:
    """The inverse of `place_name`."""
    return catalogue.PLACE_IDS[catalogue.PLACE[argument]] if argument in catalogue.PLACE else argument


def renamed(node: _Node, rename: Callable[[str], str]) -> _Node:
    """With every argument of every predicate passed through `rename`."""
    if isinstance(node, Predicate):
        return node._replace(arguments=tuple(map(rename, node.arguments)))
    return node._replace(terms=tuple(renamed(cast(Any, term), rename) for term in node.terms))


def ground_predicate(predicate: Predicate, objects: Mapping[str, int]) -> Fact:
    """Replace names by indices. `objects` holds instance names and bound variables."""
    obj = place = -1
    for kind, name in zip(_SIGNATURES[predicate.name], predicate.arguments, strict=True):
        if kind == "object" or (kind == "entity" and bare_name(name) not in catalogue.PLACE_BY_ID):
            if name not in objects:
                raise InputError(f"{predicate} names {name!r}, which is not in the scene.")
            obj = objects[name]
        else:
            place = catalogue.PLACE_BY_ID.get(bare_name(name), -1)
            if kind in _PLACES and place not in _PLACES[kind]:
                raise unknown(kind, place_name(name), (catalogue.PLACE_NAMES[p] for p in _PLACES[kind]))
    return Fact(predicate.name, obj, place)


def ground(goal: Goal, objects: Mapping[str, int], categories: Sequence[str]) -> Condition:
    """Expand quantifiers over a scene's objects, and push negations down to the facts."""
    budget = _Budget()

    def expand(node: Goal | Predicate, bound: Mapping[str, int], negated: bool) -> Condition:
        budget.spend(1)
        if isinstance(node, Predicate):
            return ground_predicate(node, bound)._replace(negated=negated)
        negate_terms = negated != (node.connective in ("NAND", "NOR"))
        needs_all = (node.connective in ("AND", "NAND")) != negate_terms
        cases = []
        for binding in _bindings(node.variables, categories, budget):
            scope = {**bound, **binding}
            terms = tuple(expand(term, scope, negate_terms) for term in node.terms)
            cases.append(Junction(needs_all, terms))
        if len(cases) == 1:
            return cases[0]
        return Junction((node.quantifier == "FORALL") != negated, tuple(cases))

    return expand(goal, objects, False)


def _bindings(
    variables: Sequence[tuple[str, str]], categories: Sequence[str], budget: "_Budget"
) -> list[dict[str, int]]:
    """Every way to give each variable its own object of its category."""
    names: dict[str, list[str]] = {}
    for name, category in variables:
        names.setdefault(category, []).append(name)
    pools = {c: [obj for obj, its in enumerate(categories) if its == c] for c in names}
    count = math.prod(math.perm(len(pools[c]), len(names[c])) for c in names)
    budget.spend(count)
    if count == 0:
        return []
    return [
        {
            n: obj
            for c, chosen in zip(names, choice, strict=True)
            for n, obj in zip(names[c], chosen, strict=True)
        }
        for choice in product(*(permutations(pools[c], len(names[c])) for c in names))
    ]


class _Budget:
    def __init__(self) -> None:
        self._left = MAX_GOAL_TERMS

    def spend(self, terms: int) -> None:
        self._left -= terms
        if self._left < 0:
            raise InputError(f"the goal has more than {MAX_GOAL_TERMS:,} terms.")
