"""Worlds supply geometry and pixels. Skills, goals and rewards are the same in all of them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from language_rearrangement.episodes.record import Episode
from language_rearrangement.episodes.scenes import Scenes
from language_rearrangement.geometry import Geometry, Point, Pose
from language_rearrangement.rules import State

__all__ = ["Frames", "Stage", "World"]

Frames = NDArray[np.uint8]
"""RGB images: (rows, height, width, 3)."""

CAMERA: Point = (0.25, 1.2, 0.0)
"""The head camera, in the robot's frame."""
CAMERA_PITCH_DEGREES = 22.0
CAMERA_FIELD_DEGREES = 90.0
START_CANDIDATES = 8


class Stage(NamedTuple):
    """An episode as a world has set it up."""

    geometry: Geometry
    positions: tuple[Point, ...]
    starts: tuple[Pose, ...]
    """Random free spots for the robot."""
    use_recorded_subgoals: bool = False
    far: frozenset[int] = frozenset()
    """Objects that can be picked from farther away than the others."""


class World(Protocol):
    """Holds one scene per row of a batch."""

    name: str
    most_rows: int | None
    """More rows than this make a batch slower, not faster."""
    simulators: int
    """How many simulators the rows take turns in, if changing scene is slow for them; otherwise 0."""

    def scenes(self) -> Scenes:
        """Where episodes for this world are generated."""

    def survey(self, scenes: Collection[str]) -> None:
        """Measure these scenes now rather than when they are first played, and refuse any that is missing."""

    def warm_up(self, rows: int, scene: str) -> None:
        """Start the simulators that so many rows will need, in one of their scenes, and do not wait."""

    def borrowed(self) -> "World":
        """A world for another batch, on this one's simulators. Closing it leaves them running."""

    def open(self, rows: int, image_size: int) -> None:
        """Get ready for a batch. A closed world can be opened again."""

    def load(self, episodes: Mapping[int, tuple[Episode, int]]) -> dict[int, Stage]:
        """Set up an (episode, seed) in each of the given rows."""

    def render(self, states: Mapping[int, State], frames: Frames) -> None:
        """Draw what the camera sees in each of the given rows into that row of `frames`."""

    def close(self) -> None: ...
