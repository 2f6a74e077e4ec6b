"""Task families. Each draws what its sentence will name, and states the goal that this means."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from language_rearrangement.catalogue import FRIDGE_MARKER, PLACE_IDS, PLACE_NAMES, SURFACES
from language_rearrangement.geometry import Geometry
from language_rearrangement.goals import Goal, Predicate
from llarp_base.errors import InputError

_EMPTY_HAND = Predicate("not_holding")
_FRIDGE_OPEN = Predicate("opened_fridge", (PLACE_IDS[FRIDGE_MARKER],))
_FRIDGE_SHUT = Predicate("closed_fridge", (PLACE_IDS[FRIDGE_MARKER],))
_FARTHEST_NEIGHBOUR = 3.0
_CLEARLY_NEARER = 0.5


class Draw(NamedTuple):
    """What a family may choose from."""

    rng: random.Random
    categories: Sequence[str]
    geometry: Geometry

    def objects(self, count: int) -> list[str]:
        return self.rng.sample(self.categories, count)

    def surfaces(self, count: int) -> list[int]:
        return self.rng.sample(SURFACES, count)

    def surface_besides(self, surface: int) -> int:
        return self.rng.choice([other for other in SURFACES if other != surface])


@dataclass(frozen=True)
class Sketch:
    """An episode without its clutter and its wording."""

    goal: Goal
    slots: Mapping[str, str | int] = field(default_factory=dict)
    """What fills the wording: text, or a place."""
    objects: Sequence[tuple[str, int]] = ()
    """(category, surface) of the objects that matter. The scene gets no others of their category."""
    start: tuple[Predicate, ...] = ()

    def sentence(self, wording: str) -> str:
        words = {k: PLACE_NAMES[v] if isinstance(v, int) else v for k, v in self.slots.items()}
        with_article = {f"a_{k}": f"{'an' if v[0] in 'aeiou' else 'a'} {v}" for k, v in words.items()}
        return wording.format(**words, **with_article)


class Family(NamedTuple):
    sketch: Callable[[Draw], Sketch]
    wordings: Sequence[str]


@cache
def builtin_families() -> dict[str, Family]:
    written = wordings()["training"] | wordings()["evaluation"]
    return {name: Family(sketch, written[name]) for name, sketch in FAMILIES.items()}


@cache
def wordings() -> dict[str, Any]:
    text = files("language_rearrangement.episodes").joinpath("wordings.yaml").read_text("utf-8")
    return dict(yaml.safe_load(text))


def _on(variable: str, surface: int) -> Predicate:
    return Predicate("on_top", (variable, PLACE_IDS[surface]))


def _moves(
    moves: Sequence[tuple[str, int, int]], door: tuple[Predicate, ...] = (), **slots: str | int
) -> Sketch:
    """Each (category, source, target) is to be carried out, with the fridge `door` as it was."""
    variables = tuple((name, move[0]) for name, move in zip("XYZ", moves, strict=False))
    arrived = [_on(name, move[2]) for name, move in zip("XYZ", moves, strict=False)]
    for suffix, (category, source, target) in zip(("", "2", "3"), moves, strict=False):
        slots = {f"object{suffix}": category, f"source{suffix}": source, f"target{suffix}": target, **slots}
    goal = Goal("AND", (*door, *arrived, _EMPTY_HAND), "EXISTS", variables)
    return Sketch(goal, slots, [(category, source) for category, source, _ in moves], door)


def _one_move(draw: Draw, category: str, **slots: str) -> Sketch:
    source, target = draw.surfaces(2)
    return _moves([(category, source, target)], (), **slots)


def _move(draw: Draw) -> Sketch:
    return _one_move(draw, *draw.objects(1))


def _take_off(draw: Draw) -> Sketch:
    (category,) = draw.objects(1)
    (source,) = draw.surfaces(1)
    gone = Goal("NAND", (_on("X", source),), "EXISTS", (("X", category),))
    return Sketch(
        Goal("AND", (_EMPTY_HAND, gone)), {"object": category, "source": source}, [(category, source)]
    )


def _bring_two(draw: Draw) -> Sketch:
    (target,) = draw.surfaces(1)
    return _moves([(category, draw.surface_besides(target), target) for category in draw.objects(2)])


def _swap(draw: Draw) -> Sketch:
    first, second = draw.objects(2)
    here, there = draw.surfaces(2)
    return _moves([(first, here, there), (second, there, here)])


def _open_fridge(_: Draw) -> Sketch:
    return Sketch(Goal("AND", (_FRIDGE_OPEN,)))


def _close_fridge(_: Draw) -> Sketch:
    return Sketch(Goal("AND", (_FRIDGE_SHUT,)), start=(_FRIDGE_OPEN,))


def _go_to(draw: Draw) -> Sketch:
    (target,) = draw.surfaces(1)
    return Sketch(Goal("AND", (Predicate("robot_at", (PLACE_IDS[target],)),)), {"target": target})


def _find(draw: Draw) -> Sketch:
    (category,) = draw.objects(1)
    (source,) = draw.surfaces(1)
    goal = Goal("AND", (Predicate("robot_at_obj", ("X",)),), "EXISTS", (("X", category),))
    return Sketch(goal, {"object": category}, [(category, source)])


def _referring_expression(draw: Draw) -> Sketch:
    (category,) = draw.objects(1)
    return _one_move(draw, category, description=wordings()["descriptions"][category])


def _context(draw: Draw) -> Sketch:
    (category,) = draw.objects(1)
    return _one_move(draw, category, need=wordings()["needs"][category])


def _irrelevant_text(draw: Draw) -> Sketch:
    category, other = draw.objects(2)
    return _one_move(draw, category, other=other)


def _spatial(draw: Draw) -> Sketch:
    relations = [
        (anchor, side, target)
        for anchor in SURFACES
        for side in ("left", "right")
        if (target := _neighbour(draw.geometry, anchor, side)) is not None
    ]
    if not relations:
        raise InputError("in one of the scenes no surface is clearly left or right of another.")
    anchor, side, target = draw.rng.choice(relations)
    (category,) = draw.objects(1)
    return _moves([(category, draw.surface_besides(target), target)], anchor=anchor, side=side)


def _neighbour(geometry: Geometry, anchor: int, side: str) -> int | None:
    """The next surface on that side for someone who faces `anchor`, if there is no doubt which."""
    centre = geometry.centres[anchor]
    view = geometry.standing[anchor]._replace(x=centre[0], z=centre[2])
    found = []
    for surface in SURFACES:
        ahead, _, right = view.to_local(geometry.centres[surface])
        aside = right if side == "right" else -right
        if surface != anchor and aside > 0:
            found.append((math.hypot(ahead, aside), aside > 2 * abs(ahead), surface))
    (distance, in_line, nearest), *others = sorted(found) or [(math.inf, False, anchor)]
    unrivalled = all(farther - distance > _CLEARLY_NEARER for farther, _, _ in others)
    return nearest if in_line and unrivalled and distance < _FARTHEST_NEIGHBOUR else None


def _three_moves(draw: Draw) -> Sketch:
    routes = (draw.surfaces(2) for _ in range(3))
    return _moves([(c, source, target) for c, (source, target) in zip(draw.objects(3), routes, strict=True)])


def _move_all(draw: Draw) -> Sketch:
    (category,) = draw.objects(1)
    (target,) = draw.surfaces(1)
    goal = Goal("AND", (_on("X", target), _EMPTY_HAND), "FORALL", (("X", category),))
    objects = [(category, draw.surface_besides(target)) for _ in range(draw.rng.randint(2, 3))]
    return Sketch(goal, {"object": category, "target": target}, objects)


def _conditional(draw: Draw) -> Sketch:
    """The object of the other branch has to stay put, so that moving both does not pass."""
    (target,) = draw.surfaces(1)
    is_open = draw.rng.random() < 0.5
    moves = []
    for category, wanted in zip(draw.objects(2), (is_open, not is_open), strict=True):
        source = draw.surface_besides(target)
        moves.append((category, source, target if wanted else source))
    return _moves(moves, (_FRIDGE_OPEN if is_open else _FRIDGE_SHUT,), target=target)


FAMILIES: dict[str, Callable[[Draw], Sketch]] = {
    "move": _move,
    "fetch": _move,
    "take_off": _take_off,
    "bring_two": _bring_two,
    "swap": _swap,
    "open_fridge": _open_fridge,
    "close_fridge": _close_fridge,
    "go_to": _go_to,
    "find": _find,
    "rephrasing": _move,
    "referring_expression": _referring_expression,
    "spatial": _spatial,
    "context": _context,
    "irrelevant_text": _irrelevant_text,
    "three_moves": _three_moves,
    "move_all": _move_all,
    "conditional": _conditional,
}
