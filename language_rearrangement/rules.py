"""What each skill does and when each predicate holds, in any world."""

import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from language_rearrangement.catalogue import (
    DRAWER_MARKER_OF,
    DRAWER_MARKERS,
    FRIDGE_MARKER,
    INTERIOR,
    MARKERS,
    SKILLS,
)
from language_rearrangement.geometry import (
    GRIPPER,
    OBJECT_REACH,
    PLACE_REACH,
    Box,
    Geometry,
    Point,
    Pose,
    Reach,
)
from language_rearrangement.goals import Condition, Fact

SHUT = (0.0,) * len(MARKERS)

_OPEN_JOINT = {marker: 1.22 if marker == FRIDGE_MARKER else 0.45 for marker in MARKERS}
_OPENED_ABOVE = {marker: 1.07 if marker == FRIDGE_MARKER else 0.35 for marker in MARKERS}
_CLOSED_WITHIN = 0.15
_PLACING_SHARE = 0.8
_SLIDES_WITH = {marker: marker for marker in DRAWER_MARKERS} | DRAWER_MARKER_OF


class State(NamedTuple):
    """Everything that changes during an episode."""

    pose: Pose
    positions: tuple[Point, ...]
    held: int | None = None
    joints: tuple[float, ...] = SHUT
    placements: int = 0
    """How many objects were placed so far. With the rules' seed it decides the next landing."""

    def position(self, obj: int, gripper: Point = GRIPPER) -> Point:
        return self.pose.to_world(gripper) if obj == self.held else self.positions[obj]

    def is_open(self, marker: int) -> bool:
        return self.joints[marker] > _OPENED_ABOVE[marker]

    def is_closed(self, marker: int) -> bool:
        return abs(self.joints[marker]) <= _CLOSED_WITHIN


class Rules:
    """The rules, bound to one scene and its objects. Every method is a pure function."""

    def __init__(
        self, geometry: Geometry, categories: Sequence[str], seed: int, far: Collection[int] = ()
    ) -> None:
        """The objects in `far` can be picked from as far away as a receptacle can be reached."""
        self.geometry = geometry
        self.categories = categories
        self.far = far
        self._seed = seed

    def apply(self, state: State, skill: int) -> State | None:
        """The state after `skill`, or None if it is invalid."""
        verb, argument, target = SKILLS[skill]
        if verb == "nav":
            return state._replace(pose=self.geometry.standing[target])
        if verb == "pick":
            obj = self.graspable(state, argument) if state.held is None else None
            return None if obj is None else state._replace(held=obj)
        if not self.at(state, target):
            return None
        if verb == "place":
            return None if state.held is None else self.put(state, state.held, target)
        in_other_state = state.is_closed(target) if verb == "open" else state.is_open(target)
        return self.set_door(state, target, opened=verb == "open") if in_other_state else None

    def holds(self, state: State, condition: Condition) -> bool:
        if isinstance(condition, Fact):
            return self._is_true(state, condition) != condition.negated
        combine = all if condition.needs_all else any
        return combine(self.holds(state, term) for term in condition.terms)

    def position(self, state: State, obj: int) -> Point:
        return state.position(obj, self.geometry.gripper)

    def at(self, state: State, place: int) -> bool:
        centre = self.geometry.centres[place]
        return PLACE_REACH.covers(
            state.pose, centre if self.geometry.as_released else self._slid(state, place, centre)
        )

    def on(self, state: State, obj: int, receptacle: int) -> bool:
        counts = obj != state.held or self.geometry.as_released
        return counts and self.box(state, receptacle).contains(self.position(state, obj))

    def box(self, state: State, receptacle: int) -> Box:
        return (
            self.geometry.boxes[receptacle]
            if self.geometry.as_released
            else self._slid_box(state, receptacle)
        )

    def graspable(self, state: State, category: str) -> int | None:
        """The first object of `category` that an empty hand can take."""
        for obj, its_category in enumerate(self.categories):
            if (
                its_category == category
                and self._reach(obj).covers(state.pose, state.positions[obj])
                and self.shut_in(state, obj) is None
            ):
                return obj
        return None

    def shut_in(self, state: State, obj: int) -> int | None:
        """The marker of the closed drawer that holds `obj`, if one does."""
        for marker in DRAWER_MARKER_OF.values():
            if state.is_closed(marker) and self._inside(state, obj, marker):
                return marker
        return None

    def put(self, state: State, obj: int, receptacle: int) -> State:
        """Drop `obj` on `receptacle`, whether or not it is in reach."""
        draw = random.Random(f"{self._seed}/{state.placements}")
        depth, width = (draw.uniform(-_PLACING_SHARE, _PLACING_SHARE) for _ in range(2))
        box = self.box(state, receptacle)
        landing = x, _, z = box.floor_point(depth, width)
        if self.geometry.as_released:
            rise = draw.uniform(-_PLACING_SHARE, _PLACING_SHARE) * (box.top - box.bottom) / 2
            landing = x, box.centre[1] + rise, z
        return state._replace(
            positions=(*state.positions[:obj], landing, *state.positions[obj + 1 :]),
            held=None if obj == state.held else state.held,
            placements=state.placements + 1,
        )

    def set_door(self, state: State, marker: int, *, opened: bool) -> State:
        """Open or shut a door, whether or not it is in reach. A drawer takes its contents along."""
        joint = _OPEN_JOINT[marker] if opened else 0.0
        positions = state.positions
        if marker != FRIDGE_MARKER and marker in INTERIOR:
            travel = joint - state.joints[marker]
            positions = tuple(
                self._shifted(point, travel) if self._inside(state, obj, marker) else point
                for obj, point in enumerate(positions)
            )
        joints = (*state.joints[:marker], joint, *state.joints[marker + 1 :])
        return state._replace(positions=positions, joints=joints)

    def _is_true(self, state: State, fact: Fact) -> bool:
        match fact.name:
            case "on_top":
                return self.on(state, fact.obj, fact.place)
            case "holding":
                return state.held == fact.obj
            case "not_holding":
                return state.held is None
            case "robot_at_obj":
                return self._reach(fact.obj).covers(state.pose, self.position(state, fact.obj))
            case "robot_at" if fact.place >= 0:
                return self.at(state, fact.place)
            case "robot_at":
                return PLACE_REACH.covers(state.pose, self.position(state, fact.obj))
            case "in":
                return fact.place in INTERIOR and self._inside(state, fact.obj, fact.place)
            case "opened_fridge" | "opened_cab":
                return state.is_open(fact.place)
            case "closed_fridge" | "closed_cab":
                return state.is_closed(fact.place)
        raise ValueError(f"no rule for predicate {fact.name!r}")

    def _reach(self, obj: int) -> Reach:
        return PLACE_REACH if obj in self.far else OBJECT_REACH

    def _inside(self, state: State, obj: int, marker: int) -> bool:
        """A drawer's contents go by where the drawer is, even if its receptacle stays behind."""
        if marker == FRIDGE_MARKER and self.geometry.whole_fridge:
            return self.geometry.whole_fridge.contains(self.position(state, obj))
        return obj != state.held and self._slid_box(state, INTERIOR[marker]).contains(state.positions[obj])

    def _slid_box(self, state: State, receptacle: int) -> Box:
        box = self.geometry.boxes[receptacle]
        if receptacle not in _SLIDES_WITH:
            return box
        x, _, z = self._slid(state, receptacle, box.centre)
        return box._replace(pose=Pose(x, z, box.pose.yaw))

    def _slid(self, state: State, place: int, point: Point) -> Point:
        if place not in _SLIDES_WITH:
            return point
        return self._shifted(point, state.joints[_SLIDES_WITH[place]])

    def _shifted(self, point: Point, travel: float) -> Point:
        dx, dz = self.geometry.slide
        return point[0] + travel * dx, point[1], point[2] + travel * dz
