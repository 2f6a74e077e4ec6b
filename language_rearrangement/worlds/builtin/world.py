"""The built-in world: stages episodes in their apartments and draws them."""

import math
import random
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from language_rearrangement.apartments import Apartment, floor
from language_rearrangement.apartments.furniture import PIECES
from language_rearrangement.catalogue import CATEGORY_OF_ASSET, DRAWER_MARKERS, FRIDGE_MARKER, MAX_STEPS
from language_rearrangement.episodes.record import Episode, PlacedObject
from language_rearrangement.episodes.scenes import BUILTIN_SCENES, Scenes
from language_rearrangement.geometry import Geometry, Point, Pose
from language_rearrangement.rules import State
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds import CAMERA, START_CANDIDATES, Frames, Stage
from language_rearrangement.worlds.builtin import furniture, raycast
from language_rearrangement.worlds.builtin.objects import object_model
from llarp_base.cores import own_cores
from llarp_base.errors import InputError

_MOVING = {"drawer": furniture.DRAWER, "door": furniture.FRIDGE_DOOR, "gripper": furniture.GRIPPER_MODEL}
_MODEL = {name: index for index, name in enumerate([*PIECES, *_MOVING, *CATEGORY_OF_ASSET])}
_BYTES_PER_THREAD = 1 << 20
_INSIDE_EDGE = 0.999

Instance = tuple[float, float, float, float, float]


class BuiltinWorld:
    name = "builtin"
    most_rows: int | None = None
    simulators = 0

    def __init__(self) -> None:
        self._scenes: dict[int, _Scene] = {}
        self._cores = own_cores()

    def scenes(self) -> Scenes:
        return BUILTIN_SCENES

    def survey(self, scenes: Collection[str]) -> None:
        pass

    def warm_up(self, rows: int, scene: str) -> None:
        pass

    def borrowed(self) -> "BuiltinWorld":
        return BuiltinWorld()

    def open(self, rows: int, image_size: int) -> None:
        pass

    def load(self, episodes: Mapping[int, tuple[Episode, int]]) -> dict[int, Stage]:
        self._scenes |= {row: _Scene(episode) for row, (episode, _) in episodes.items()}
        return {row: stage(episode, seed) for row, (episode, seed) in episodes.items()}

    def render(self, states: Mapping[int, State], frames: Frames) -> None:
        def draw(rows: list[int]) -> None:
            for row in rows:
                self._scenes[row].draw(states[row], frames[row])

        # The ray caster releases the interpreter's lock, so a large batch is worth a few threads.
        threads = min(self._cores, len(states) * frames[0].size // _BYTES_PER_THREAD)
        if threads < 2:
            return draw(list(states))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(draw, (list(states)[first::threads] for first in range(threads))))

    def close(self) -> None:
        self._scenes.clear()


def start_task(episode: Episode, max_steps: int = MAX_STEPS) -> Task:
    """The episode as an evaluation begins it, with no camera."""
    return Task(episode, stage(episode, episode.seed), episode.seed, TaskOptions(max_steps=max_steps))


def stage(episode: Episode, seed: int) -> Stage:
    geometry = floor.geometry_of(_apartment(episode))
    spots = floor.free_spots(_apartment(episode))
    rng = random.Random(seed)
    chosen = spots[rng.choices(range(len(spots)), k=START_CANDIDATES)].tolist()
    starts = tuple(Pose(x, z, rng.uniform(-math.pi, math.pi)) for x, z in chosen)
    return Stage(geometry, tuple(_settle(placed, geometry) for placed in episode.objects), starts)


def _apartment(episode: Episode) -> Apartment:
    if episode.apartment is None:
        raise InputError(f"episode {episode.id} was made in a Habitat scene, so it needs world=habitat.")
    return episode.apartment


def _settle(placed: PlacedObject, geometry: Geometry) -> Point:
    """Stand an object on its receptacle, whose size and height may differ from the original's."""
    box = geometry.boxes[placed.receptacle]
    ahead, _, right = box.pose.to_local(placed.position)
    return box.floor_point(
        max(-_INSIDE_EDGE, min(_INSIDE_EDGE, ahead / box.half_depth)),
        max(-_INSIDE_EDGE, min(_INSIDE_EDGE, right / box.half_width)),
    )


@cache
def _models() -> raycast.Models:
    pieces = (furniture.PIECE_MODELS[name] for name in PIECES)
    return raycast.Models.pack([*pieces, *_MOVING.values(), *map(object_model, CATEGORY_OF_ASSET)])


class _Scene:
    """One episode as the ray caster's instances: objects, doors, furniture, then the gripper."""

    def __init__(self, episode: Episode) -> None:
        self._apartment = apartment = _apartment(episode)
        colours = furniture.wall_and_floor_colours(apartment.decor)
        self._room = np.array([*apartment.room, *colours], np.float32)
        self._objects = np.array(
            [
                (_MODEL[o.asset], 0, 0, 0, 2 * math.atan2(o.rotation[1], o.rotation[3]))
                for o in episode.objects
            ],
            np.float32,
        ).reshape(-1, 5)
        self._shown: State | None = None
        self._instances = self._objects

    def draw(self, state: State, frame: Frames) -> None:
        # Most skills only move the robot.
        if self._shown is None or state[1:] != self._shown[1:]:
            objects = self._objects.copy()
            objects[:, 1:4] = np.reshape(state.positions, (-1, 3))
            self._instances = np.concatenate([objects, np.array(self._fixtures(state), np.float32)])
        self._shown = state
        # An empty gripper is folded away, so that it hides nothing.
        instances = self._instances[:-1]
        if state.held is not None:
            instances = self._instances
            hand = state.position(state.held)
            instances[-1, 1:] = *hand, state.pose.yaw
            instances[state.held, 1:] = *hand, state.pose.yaw + math.pi / 2
        camera = np.array([*state.pose.to_world(CAMERA), state.pose.yaw], np.float32)
        raycast.render(_models(), instances, self._room, camera, frame)

    def _fixtures(self, state: State) -> list[Instance]:
        kitchen = self._apartment.pose_of("kitchen")
        fridge = self._apartment.pose_of("fridge")
        door_yaw = fridge.yaw - state.joints[FRIDGE_MARKER]
        instances: list[Instance] = [
            (_MODEL["door"], *fridge.to_world(furniture.FRIDGE_HINGE), door_yaw),
        ]
        for marker in DRAWER_MARKERS:
            x, y, z = PIECES["kitchen"].markers[marker]
            instances.append(
                (_MODEL["drawer"], *kitchen.to_world((x + state.joints[marker], y, z)), kitchen.yaw)
            )
        poses = zip(PIECES, self._apartment.poses, strict=True)
        instances += [(_MODEL[name], pose.x, 0, pose.z, pose.yaw) for name, pose in poses]
        return [*instances, (_MODEL["gripper"], 0, 0, 0, 0)]
