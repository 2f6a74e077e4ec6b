"""One family of a task file: its slots, its start, its goal and its wordings."""

import random
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from language_rearrangement.catalogue import (
    CATEGORIES,
    PLACE,
    PLACE_IDS,
    RECEPTACLES,
    SURFACES,
    TRAINING_CATEGORIES,
)
from language_rearrangement.episodes.families import Draw, Family, Sketch, builtin_families
from language_rearrangement.episodes.record import MAX_INSTRUCTION_CHARACTERS
from language_rearrangement.episodes.scenes import BUILTIN_SCENES
from language_rearrangement.goals import (
    MAX_GOAL_DEPTH,
    Goal,
    Predicate,
    ground_predicate,
    parse_predicate,
    renamed,
)
from llarp_base.errors import InputError, unknown
from llarp_base.textfiles import Entry

_CONNECTIVES = {"all": "AND", "any": "OR", "none": "NOR"}
_MOST_OBJECTS = 6
_MOST_COPIES = 3
_TRIES = 200
_LONGEST_SLOT = 60


class WrittenFamily(NamedTuple):
    family: Family
    like: str | None
    """The built-in family that it only rewords."""
    categories: frozenset[str]
    """Those that it lists by name."""
    where: str


def read_family(name: str, entry: Entry) -> WrittenFamily:
    if name in builtin_families():
        raise entry.error(f"{name!r} is a built-in family. Choose another name, and write 'like: {name}'.")
    fields = entry.fields(("like", "objects", "copies", "places", "start", "goal", "wordings"))
    if (
        "wordings" not in fields
        or ("like" in fields) == ("goal" in fields)
        or ("like" in fields and len(fields) > 2)
    ):
        raise entry.error("a family needs 'wordings', and either 'like' alone or a 'goal' of its own.")
    like = fields["like"].text() if "like" in fields else None
    if like is not None and like not in builtin_families():
        raise fields["like"].error(unknown("family", like, builtin_families()))
    recipe = None if like else _read_recipe(fields)
    sketch = recipe or builtin_families()[str(like)].sketch

    geometry = BUILTIN_SCENES.named(BUILTIN_SCENES.held_out[0]).geometry
    with entry.blamed():
        slots = list(sketch(Draw(random.Random(0), TRAINING_CATEGORIES, geometry)).slots)
    if not (wordings := [_wording(wording, slots) for wording in fields["wordings"].sentences()]):
        raise fields["wordings"].error("list at least one wording.")
    listed = (
        frozenset(c for choices in recipe.objects.values() for c in choices or ())
        if recipe
        else frozenset[str]()
    )
    return WrittenFamily(Family(sketch, wordings), like, listed, entry.where)


@dataclass(frozen=True)
class _Recipe:
    objects: Mapping[str, Sequence[str] | None]
    """The categories that each slot may take. None is any of the split's."""
    copies: Mapping[str, int]
    places: Mapping[str, Sequence[int]]
    start: Sequence[Predicate]
    goal: Goal

    def __call__(self, draw: Draw) -> Sketch:
        categories = _distinct(draw.rng, {slot: c or draw.categories for slot, c in self.objects.items()})
        places = _distinct(draw.rng, self.places)

        def with_ids(argument: str) -> str:
            place = places.get(argument, PLACE.get(argument))
            return argument if place is None or argument in categories else PLACE_IDS[place]

        lying = {p.arguments[0]: (PLACE | places)[p.arguments[1]] for p in self.start if p.name == "on_top"}
        mentioned = {PLACE.get(a) for p in (*_predicates(self.goal), *self.start) for a in p.arguments} | set(
            places.values()
        )
        elsewhere = [surface for surface in SURFACES if surface not in mentioned] or SURFACES
        objects = [
            (category, lying[slot] if slot in lying else draw.rng.choice(elsewhere))
            for slot, category in categories.items()
            for _ in range(self.copies.get(slot, 1))
        ]
        goal = renamed(self.goal, with_ids)
        if categories:
            # With one object of each category, this says the same as "there is one".
            goal = Goal("AND", (goal,), "FORALL", tuple(categories.items()))
        doors = tuple(renamed(predicate, with_ids) for predicate in self.start if predicate.name != "on_top")
        return Sketch(goal, {**categories, **places}, objects, doors)


def _read_recipe(fields: Mapping[str, Entry]) -> _Recipe:
    def part(key: str) -> Entry:
        return fields.get(key, fields["goal"]._replace(value=None))

    objects = {
        slot: _choices(entry, "category", CATEGORIES) for slot, entry in part("objects").fields().items()
    }
    names = [name for name, place in PLACE.items() if place in RECEPTACLES]
    places = {
        slot: [PLACE[name] for name in listed]
        if (listed := _choices(entry, "receptacle", names))
        else SURFACES
        for slot, entry in part("places").fields().items()
    }
    for slot, entry in (*part("objects").fields().items(), *part("places").fields().items()):
        if not slot.isidentifier() or slot.startswith("a_") or (slot in objects and slot in places):
            raise entry.error(
                f"a slot's name must be one word, used once, that does not begin with a_: {slot!r}."
            )
    if len(objects) > _MOST_OBJECTS:
        raise part("objects").error(f"a family may have at most {_MOST_OBJECTS} objects.")
    copies = {}
    for slot, entry in part("copies").fields(objects).items():
        if entry.text() not in map(str, range(1, _MOST_COPIES + 1)):
            raise entry.error(f"copies must be from 1 to {_MOST_COPIES}.")
        copies[slot] = int(entry.text())

    def predicate(entry: Entry) -> Predicate:
        """Checked with each of its places in every role that a draw could give it."""
        text = entry.text()
        if text.count("(") > text.count(")"):
            raise entry.error(
                "inside [ ], a comma ends the item. Put each predicate in quotes, or on its own line."
            )
        with entry.blamed():
            parsed = parse_predicate(text)
            for argument in parsed.arguments:
                if argument not in (known := [*objects, *places, *PLACE]):
                    raise unknown("slot or place", argument, known)
            ids = {
                name: PLACE_IDS[place]
                for name, place in (PLACE | {s: p[0] for s, p in places.items()}).items()
            }
            ground_predicate(
                renamed(parsed, lambda a: a if a in objects else ids[a]), dict.fromkeys(objects, 0)
            )
        return parsed

    def goal(connective: str, entry: Entry, depth: int) -> Goal:
        if depth >= MAX_GOAL_DEPTH:
            raise entry.error(f"the goal is nested more than {MAX_GOAL_DEPTH} levels deep.")
        terms: list[Goal | Predicate] = []
        for item in entry.items():
            if isinstance(item.value, dict):
                terms += [
                    goal(_CONNECTIVES[key], inner, depth + 1)
                    for key, inner in item.fields(_CONNECTIVES).items()
                ]
            else:
                terms.append(predicate(item))
        if not terms:
            raise entry.error("list at least one predicate.")
        return Goal(connective, tuple(terms))

    start = [predicate(entry) for entry in part("start").items()]
    for entry, fact in zip(part("start").items(), start, strict=True):
        if fact.name == "on_top":
            if not set(places.get(fact.arguments[1]) or [PLACE[fact.arguments[1]]]) <= set(SURFACES):
                raise entry.error(
                    "objects start on the tables, the counters, the sink, the sofa or the TV stand."
                )
        elif not fact.name.startswith(("opened", "closed")):
            raise entry.error("a start may only say where an object lies (on_top), and which doors are open.")
    return _Recipe(objects, copies, places, start, goal("AND", fields["goal"], 1))


def _choices(entry: Entry, kind: str, known: Sequence[str]) -> list[str] | None:
    if entry.value in ("any", None):
        return None
    for item in entry.items():
        if item.text() not in known:
            raise item.error(unknown(kind, item.text(), known))
    return [item.text() for item in entry.items()] or None


def _distinct(rng: random.Random, choices: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    for _ in range(_TRIES):
        drawn: dict[str, Any] = {}
        for slot, options in sorted(choices.items(), key=lambda pair: len(pair[1])):
            if left := [option for option in options if option not in drawn.values()]:
                drawn[slot] = rng.choice(left)
        if len(drawn) == len(choices):
            return {slot: drawn[slot] for slot in choices}
    raise InputError(f"the slots {', '.join(choices)} must all differ, and have too few choices for that.")


def _predicates(goal: Goal) -> Iterator[Predicate]:
    for term in goal.terms:
        yield from _predicates(term) if isinstance(term, Goal) else [term]


def _wording(entry: Entry, slots: Sequence[str]) -> str:
    wording = entry.sentence().strip()
    known = [*slots, *(f"a_{slot}" for slot in slots)]
    try:
        named = [part[1:] for part in string.Formatter().parse(wording) if part[1] is not None]
    except ValueError:
        raise entry.error("a brace is unmatched. Write {{ or }} for a brace that is meant.") from None
    for slot, *extras in named:
        if slot not in known or any(extras):
            raise entry.error(unknown("slot", slot if slot not in known else f"{slot}:…", known))
    if not 0 < len(wording) + _LONGEST_SLOT * len(named) <= MAX_INSTRUCTION_CHARACTERS:
        raise entry.error(f"an instruction must have 1 to {MAX_INSTRUCTION_CHARACTERS:,} characters.")
    return wording
