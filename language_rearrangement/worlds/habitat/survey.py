"""What a simulator has measured in a scene, in the terms that the rules use."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from language_rearrangement.catalogue import RECEPTACLES
from language_rearrangement.episodes.scenes import Scene
from language_rearrangement.geometry import Box, Geometry, Pose, facing
from language_rearrangement.worlds import START_CANDIDATES

START_SPOTS = 512
"""So many random points of a scene's navmesh are kept for episodes to start from."""


class Survey(NamedTuple):
    scene: Scene
    spots: list[tuple[float, float]]
    heights: dict[tuple[float, float], float]
    """Of the robot's base, at each (x, z) where it can stand or start."""
    rests: dict[int, float]
    """The height at which things lie on each receptacle, which is a little off its box's floor."""

    def starts(self, seed: int) -> tuple[Pose, ...]:
        rng = random.Random(seed)
        spots = rng.choices(self.spots, k=START_CANDIDATES)
        return tuple(Pose(x, z, rng.uniform(-math.pi, math.pi)) for x, z in spots)


def parse_survey(answer: Mapping[str, Any], stand_ins: bool) -> Survey:
    """Stand-ins keep the built-in world's geometry, since that is what they stand in for."""
    centres = tuple((x, y, z) for x, y, z in answer["centres"])
    surfaces = dict(zip(RECEPTACLES, (Box(Pose(*b[:3]), *b[3:]) for b in answer["surfaces"]), strict=True))
    geometry = Geometry(
        centres=centres,
        boxes=surfaces,
        standing=tuple(
            facing(x, z, centre) for (x, _, z), centre in zip(answer["standing"], centres, strict=True)
        ),
        slide=(answer["slide"][0], answer["slide"][1]),
    )
    spots = [(x, z) for x, _, z in answer["starts"]]
    if stand_ins:
        return Survey(Scene(geometry), spots, {}, {place: box.bottom for place, box in surfaces.items()})
    ahead, up, right = answer["gripper"]
    boxes = dict(zip(RECEPTACLES, (_spanned(*corners) for corners in answer["corners"]), strict=True))
    # Furniture leans by a hair, which must not leave its surface under the floor of its box.
    surfaces = {place: surface._replace(bottom=boxes[place].bottom) for place, surface in surfaces.items()}
    geometry = geometry._replace(
        boxes=boxes,
        gripper=(ahead, up + median(y for _, y, _ in answer["standing"]), right),
        as_released=True,
        whole_fridge=_spanned(*answer["fridge"]),
    )
    heights = {(x, z): y for x, y, z in answer["starts"] + answer["standing"]}
    return Survey(
        Scene(geometry, surfaces=surfaces),
        spots,
        heights,
        dict(zip(RECEPTACLES, answer["rests"], strict=True)),
    )


def _spanned(corner: Sequence[float], opposite: Sequence[float]) -> Box:
    """Along the world's axes. On furniture that stands at an angle it covers only part of the surface."""
    (west, east), (bottom, top), (north, south) = map(sorted, zip(corner, opposite, strict=True))
    centre = Pose((west + east) / 2, (north + south) / 2, 0.0)
    return Box(centre, (east - west) / 2, (south - north) / 2, bottom, top)
