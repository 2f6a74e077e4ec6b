"""An egocentric ray caster. Each solid is tested only against the pixels that its bounds cover.

A ray is `origin + t * (corner + row * down + column * across)`, and `t` is depth along the view.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from language_rearrangement.worlds import CAMERA_FIELD_DEGREES, CAMERA_PITCH_DEGREES, Frames
from language_rearrangement.worlds.builtin.furniture import WALL_HEIGHT
from language_rearrangement.worlds.builtin.shapes import Model, Shape
from llarp_base.compiling import compiled

Floats = NDArray[np.float32]
Colours = NDArray[np.int32]
Vector = tuple[np.float32, np.float32, np.float32]
Rays = tuple[Vector, Vector, Vector, Vector]
"""origin, corner, down, across."""
Window = tuple[int, int, int, int]
"""First row, last row + 1, first column, last column + 1."""

_compiled = partial(compiled, fastmath={"nsz", "arcp", "contract", "nnan"})
f32 = np.float32

_PITCH = math.radians(CAMERA_PITCH_DEGREES)
_SPREAD = math.tan(math.radians(CAMERA_FIELD_DEGREES) / 2)
_NEAR = f32(0.02)
_FAR = f32(1e9)
_TINY = f32(1e-12)
_ZERO = f32(0)
_ONE = f32(1)
_LIGHT = f32(0.42), f32(0.87), f32(0.26)
_PLANKS_PER_METRE = f32(4)


class Models(NamedTuple):
    """All models' parts in flat arrays. Model `m` owns the parts `starts[m]` to `starts[m + 1]`."""

    starts: NDArray[np.int64]
    radii: Floats
    shapes: NDArray[np.int64]
    colours: Colours
    from_unit: Floats
    to_unit: Floats

    @classmethod
    def pack(cls, models: Sequence[Model]) -> "Models":
        parts = [part for model in models for part in model]
        matrices = np.array([part.matrix() for part in parts])
        radii = [max(math.hypot(*p.centre) + math.hypot(*p.half_size) for p in model) for model in models]
        return cls(
            np.cumsum([0, *map(len, models)], dtype=np.int64),
            np.array(radii, np.float32),
            np.array([part.shape for part in parts], np.int64),
            np.array([part.colour for part in parts], np.int32),
            matrices.astype(np.float32),
            np.linalg.inv(matrices).astype(np.float32),
        )


@_compiled
def render(models: Models, instances: Floats, room: Floats, camera: Floats, frame: Frames) -> None:
    """Draw one square frame.

    `instances` has rows of (model, x, y, z, yaw), `room` is (min x, max x, min z, max z, wall colour,
    floor colour), and `camera` is (x, y, z, yaw).
    """
    size = frame.shape[0]
    depth = np.empty((size, size), np.float32)
    colour = np.empty((size, size), np.int32)
    eye = camera[0], camera[1], camera[2]
    ahead = _turn((f32(math.cos(_PITCH)), f32(-math.sin(_PITCH)), _ZERO), camera[3])
    below = _turn((f32(-math.sin(_PITCH)), f32(-math.cos(_PITCH)), _ZERO), camera[3])
    right = _turn((_ZERO, _ZERO, _ONE), camera[3])
    step = f32(2 * _SPREAD / size)
    corner = _add(ahead, _add(below, right, _ONE), f32(step / 2 - _SPREAD))
    down = _scale(below, step)
    across = _scale(right, step)
    _draw_room((eye, corner, down, across), room, depth, colour)

    corners = np.empty((8, 3), np.float32)
    for index in range(len(instances)):
        model = int(instances[index, 0])
        yaw = instances[index, 4]
        offset = _add(eye, (instances[index, 1], instances[index, 2], instances[index, 3]), -_ONE)
        aside = max(abs(_dot(offset, right)), abs(_dot(offset, below)))
        if aside + _SPREAD * _dot(offset, ahead) > models.radii[model] * math.hypot(1, _SPREAD):
            continue
        origin = _turn(offset, -yaw)
        light = _turn(_LIGHT, -yaw)
        view = _turn(ahead, -yaw), _turn(below, -yaw), _turn(right, -yaw)
        local = _turn(corner, -yaw), _turn(down, -yaw), _turn(across, -yaw)
        for part in range(models.starts[model], models.starts[model + 1]):
            window = _window(models.from_unit[part], origin, view, size, corners)
            if window[0] >= window[1] or window[2] >= window[3]:
                continue
            m = models.to_unit[part]
            start = _add(_apply(m, origin), (m[0, 3], m[1, 3], m[2, 3]), _ONE)
            rays = start, _apply(m, local[0]), _apply(m, local[1]), _apply(m, local[2])
            if models.shapes[part] == Shape.BOX.value:
                _draw_box(rays, window, m, light, models.colours[part], depth, colour)
            else:
                _draw_curved(models.shapes[part], rays, window, m, light, models.colours[part], depth, colour)

    for row in range(size):
        for column in range(size):
            for channel in range(3):
                frame[row, column, channel] = colour[row, column] >> (16 - 8 * channel) & 255


@_compiled
def _window(
    m: Floats, origin: Vector, view: tuple[Vector, Vector, Vector], size: int, corners: Floats
) -> Window:
    """The pixels covered by the unit cube under `m`, after clipping it at the near plane."""
    centre = _add((m[0, 3], m[1, 3], m[2, 3]), origin, -_ONE)
    for i in range(8):
        signs = f32((i & 1) * 2 - 1), f32((i & 2) - 1), f32((i & 4) // 2 - 1)
        point = _add(centre, _apply(m, signs), _ONE)
        corners[i, 0] = _dot(point, view[0])
        corners[i, 1] = _dot(point, view[1])
        corners[i, 2] = _dot(point, view[2])
    top = _FAR
    bottom = -_FAR
    left = _FAR
    right = -_FAR
    for i in range(8):
        if corners[i, 0] < _NEAR:
            continue
        for edge in (0, 1, 2, 4):
            j = i ^ edge
            if edge and corners[j, 0] >= _NEAR:
                continue
            share = (corners[i, 0] - _NEAR) / (corners[i, 0] - corners[j, 0]) if edge else _ZERO
            distance = corners[i, 0] + share * (corners[j, 0] - corners[i, 0])
            y = (corners[i, 1] + share * (corners[j, 1] - corners[i, 1])) / distance
            x = (corners[i, 2] + share * (corners[j, 2] - corners[i, 2])) / distance
            top = min(top, y)
            bottom = max(bottom, y)
            left = min(left, x)
            right = max(right, x)
    return _pixel(top, size), _pixel(bottom, size), _pixel(left, size), _pixel(right, size)


@_compiled
def _pixel(slope: np.float32, size: int) -> int:
    """The first pixel whose centre lies beyond `slope`."""
    return int((min(max(float(slope) / _SPREAD, -1.0), 1.0) + 1) * size / 2 + 0.5)


@_compiled
def _draw_room(rays: Rays, room: Floats, depth: Floats, colour: Colours) -> None:
    (x, y, z), corner, down, across = rays
    wall = np.int32(room[4])
    floor = np.int32(room[5])
    x_wall = _dim(wall, f32(0.92))
    z_wall = _dim(wall, f32(0.82))
    ceiling = np.int32(0xF0F0EC)
    dark_plank = _dim(floor, f32(0.92))
    x_low = room[0] - x
    x_high = room[1] - x
    z_low = room[2] - z
    z_high = room[3] - z
    for row in range(len(depth)):
        first = _add(corner, down, f32(row))
        depths = depth[row]
        colours = colour[row]
        to_level = max(-y / _nonzero(first[1]), (f32(WALL_HEIGHT) - y) / _nonzero(first[1]))
        for column in range(len(depths)):
            dx, _, dz = _add(first, across, f32(column))
            to_x = max(x_low / _nonzero(dx), x_high / _nonzero(dx))
            to_z = max(z_low / _nonzero(dz), z_high / _nonzero(dz))
            nearest = min(to_x, to_z, to_level)
            plank = floor if np.int32((nearest * dx - x_low) * _PLANKS_PER_METRE) & 1 else dark_plank
            level = plank if first[1] < 0 else ceiling
            depths[column] = nearest
            colours[column] = level if nearest == to_level else x_wall if nearest == to_x else z_wall


@_compiled
def _draw_box(
    rays: Rays, window: Window, m: Floats, light: Vector, base: int, depth: Floats, colour: Colours
) -> None:
    (x, y, z), corner, down, across = rays
    # From one origin at most three faces show, and each has one shade.
    x_face = _shade(base, (x, _ZERO, _ZERO), m, light)
    y_face = _shade(base, (_ZERO, y, _ZERO), m, light)
    z_face = _shade(base, (_ZERO, _ZERO, z), m, light)
    for row in range(window[0], window[1]):
        first = _add(_add(corner, down, f32(row)), across, f32(window[2]))
        depths = depth[row, window[2] : window[3]]
        colours = colour[row, window[2] : window[3]]
        # No branches in here, so that it compiles to vector instructions.
        for column in range(len(depths)):
            dx, dy, dz = _add(first, across, f32(column))
            x_in, x_out = _slab(x, dx)
            y_in, y_out = _slab(y, dy)
            z_in, z_out = _slab(z, dz)
            enter = max(x_in, y_in, z_in)
            old_depth = depths[column]
            old_colour = colours[column]
            hit = (enter <= min(x_out, y_out, z_out)) & (enter > _NEAR) & (enter < old_depth)
            face = y_face if enter == y_in else x_face if enter == x_in else z_face
            depths[column] = enter if hit else old_depth
            colours[column] = face if hit else old_colour


@_compiled
def _draw_curved(
    shape: int,
    rays: Rays,
    window: Window,
    m: Floats,
    light: Vector,
    base: int,
    depth: Floats,
    colour: Colours,
) -> None:
    origin, corner, down, across = rays
    for row in range(window[0], window[1]):
        first = _add(corner, down, f32(row))
        for column in range(window[2], window[3]):
            ray = _add(first, across, f32(column))
            t, normal = _hit_curved(shape, origin, ray)
            if t < depth[row, column]:
                inside = _dot(normal, ray) > 0
                shade = _shade(base, _scale(normal, -_ONE) if inside else normal, m, light)
                depth[row, column] = t
                colour[row, column] = _dim(shade, f32(0.8)) if inside else shade


@_compiled
def _hit_curved(shape: int, origin: Vector, ray: Vector) -> tuple[np.float32, Vector]:
    """The first hit and its outward normal. Every side is x^2 + z^2 + p y^2 + 2 q y + r = 0."""
    p = _ZERO
    q = _ZERO
    r = -_ONE
    if shape == Shape.BALL.value or shape == Shape.BOWL.value:
        p = _ONE
    elif shape == Shape.CONE.value:
        p = q = r = f32(-0.25)
    rim = _ZERO if shape == Shape.BOWL.value else _ONE
    best = _FAR
    normal = ray

    # Solving from the ray's closest point keeps float32 exact enough for small, distant shapes.
    skip = -_dot(origin, ray) / _dot(ray, ray)
    x, y, z = _add(origin, ray, skip)
    dx, dy, dz = ray
    a = _nonzero(dx * dx + dz * dz + p * dy * dy)
    b = x * dx + z * dz + (p * y + q) * dy
    discriminant = b * b - a * (x * x + z * z + (p * y + q + q) * y + r)
    if discriminant >= 0:
        for root in (-np.sqrt(discriminant), np.sqrt(discriminant)):
            t = (root - b) / a
            if _NEAR < t + skip < best and -_ONE <= y + t * dy <= rim:
                best = t + skip
                normal = (x + t * dx, p * (y + t * dy) + q, z + t * dz)
    if abs(origin[1]) > 1 and (
        shape == Shape.CYLINDER.value or (shape == Shape.CONE.value and origin[1] > 0)
    ):
        cap = _ONE if origin[1] > 0 else -_ONE
        t = (cap - y) / _nonzero(dy)
        if _NEAR < t + skip < best and (x + t * dx) ** 2 + (z + t * dz) ** 2 <= 1:
            best = t + skip
            normal = (_ZERO, cap, _ZERO)
    return best, normal


@_compiled
def _slab(origin: np.float32, ray: np.float32) -> tuple[np.float32, np.float32]:
    inverse = _ONE / _nonzero(ray)
    return -origin * inverse - abs(inverse), -origin * inverse + abs(inverse)


@_compiled
def _shade(base: int, unit_normal: Vector, m: Floats, light: Vector) -> np.int32:
    normal = _apply(m.T, unit_normal)
    lit = _dot(normal, light) / np.sqrt(_dot(normal, normal) + _TINY)
    return _dim(base, f32(0.74) + f32(0.26) * lit)


@_compiled
def _dim(colour: int | np.int32, share: np.float32) -> np.int32:
    level = int(share * 256)
    return np.int32((colour & 0xFF00FF) * level >> 8 & 0xFF00FF | (colour & 0xFF00) * level >> 8 & 0xFF00)


@_compiled
def _nonzero(value: np.float32) -> np.float32:
    return value if abs(value) > _TINY else _TINY


@_compiled
def _turn(v: Vector, yaw: np.float32) -> Vector:
    cos = np.cos(yaw)
    sin = np.sin(yaw)
    return cos * v[0] + sin * v[2], v[1], cos * v[2] - sin * v[0]


@_compiled
def _apply(m: Floats, v: Vector) -> Vector:
    return (
        m[0, 0] * v[0] + m[0, 1] * v[1] + m[0, 2] * v[2],
        m[1, 0] * v[0] + m[1, 1] * v[1] + m[1, 2] * v[2],
        m[2, 0] * v[0] + m[2, 1] * v[1] + m[2, 2] * v[2],
    )


@_compiled
def _add(a: Vector, b: Vector, times: np.float32) -> Vector:
    return a[0] + times * b[0], a[1] + times * b[1], a[2] + times * b[2]


@_compiled
def _scale(v: Vector, times: np.float32) -> Vector:
    return times * v[0], times * v[1], times * v[2]


@_compiled
def _dot(a: Vector, b: Vector) -> np.float32:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
