"""Sorts what someone else's environment observes into images, a goal, a step's text and a vector."""

import hashlib
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from llarp.envs.minigrid_pixels import drawn_view
from llarp.envs.protocol import Action, Array
from llarp_base.errors import InputError

NO_TEXT = "Earn as much reward as you can."
MASK = "action_mask"
OFFERED = "admissible_commands", "offered"
MOST_NUMBERS = 4096
"""Of all vectors together."""
_GOALS = "instruction", "mission", "goal", "objective", "task"
APART = "holding", MASK, *OFFERED
"""These keys of an observation are none of its parts."""
_LEAST_GREY_SIDE = 16
_BLACK = np.zeros((16, 16, 3), np.uint8)


class Seen(NamedTuple):
    image: Array
    text: str
    """The instruction."""
    holding: bool = False
    allowed: Array | None = None
    """By action, if the environment has a mask."""
    more_images: tuple[Array, ...] = ()
    step_text: str = ""
    vector: Array = np.zeros(0, np.float32)
    offered: tuple[str, ...] = ()

    def allows(self, action: Action) -> bool:
        return self.allowed is None or bool(self.allowed[np.asarray(action)])

    def equals(self, other: "Seen") -> bool:
        return self.digest() == other.digest()

    def digest(self) -> bytes:
        arrays = b"".join(array.tobytes() for array in (self.image, *self.more_images, self.vector))
        return hashlib.sha256(arrays + ascii((self.text, self.step_text, self.offered)).encode()).digest()


class Part(NamedTuple):
    """Of an observation."""

    kind: str
    shape: tuple[int, ...]
    categories: tuple[int, int] | None = None
    """Those of a `Discrete` one: the first, and their number."""


class Sorter:
    """Every observation must have these `parts`."""

    def __init__(self, env: str, parts: Mapping[str, Part], cells: int | None = None) -> None:
        """`cells` is that of `MiniGridPixels`."""
        self._env = env
        self.parts = dict(parts)
        self.cells = cells
        self._kinds = {key: part.kind for key, part in parts.items()}
        images = [key for key, kind in self._kinds.items() if kind == "image"]
        self.images = sorted(images, key=lambda key: parts[key].shape[2:] != (3,))
        """Those in colour first."""
        self._vectors = [key for key, kind in self._kinds.items() if kind == "vector"]
        self.vector = len(self._vector({key: np.zeros(parts[key].shape) for key in self._vectors}))
        texts = [key for key, kind in self._kinds.items() if kind == "text"]
        goals = texts if len(texts) == 1 and self.images else [key for key in _GOALS if key in texts]
        self.goal = goals[0] if goals else None
        self.texts = [key for key in texts if key != self.goal]
        """Those that come with each step."""

    @classmethod
    def of(cls, env: str, first: object, space: object, cells: int | None = None) -> "Sorter":
        """It goes by the `first` observation, since many environments declare only some of their parts."""
        given = _parts(first)
        categories = {
            key: (int(its.start), int(its.n))
            for key, its in _parts(space).items()
            if isinstance(its, spaces.Discrete) and its.n <= MOST_NUMBERS
        }
        if given and "other" not in _kinds(given).values():
            parts = {
                key: Part(_kind(part), np.shape(part), categories.get(key)) for key, part in given.items()
            }
            if (sorter := cls(env, parts, cells)).vector <= MOST_NUMBERS:
                return sorter
        raise InputError(
            f"{env} may observe uint8 images (height, width, 3), texts, and vectors of up to "
            f"{MOST_NUMBERS:,} numbers, alone or in a dictionary. Its observation has "
            f"{_described(given)}. Register it with a wrapper, such as FilterObservation."
        )

    def seen(self, observation: object) -> Seen:
        """Without the hand, the mask and the offered texts."""
        parts = _parts(observation)
        if _kinds(parts) != self._kinds:
            raise self._has_changed(parts)
        vector = self._vector(parts)
        if len(vector) != self.vector:
            raise self._has_changed(parts)
        if not np.isfinite(vector).all():
            raise InputError(
                f"{self._env} observes a number that is not finite, in {', '.join(self._vectors)}."
            )
        first, *more = [_in_colour(parts[key]) for key in self.images] or [_BLACK]
        lines = [f"{key}: {parts[key]}" if len(self.texts) > 1 else parts[key] for key in self.texts]
        instruction = str(parts[self.goal]) if self.goal else NO_TEXT
        return Seen(first, instruction, more_images=tuple(more), step_text="\n".join(lines), vector=vector)

    def adopted(self, observation: object) -> dict[str, Any]:
        """Someone else's record of an observation, as the environment would have given it.

        A `ValueError` names a part that is missing, or is something else.
        """
        given = _parts(observation)
        parts = {}
        for key, (_, shape, _) in self.parts.items():
            if key not in given:
                raise ValueError(f"{self._env} has {key}, and they have only {_described(given)}")
            part = given[key]
            is_image = key in self.images
            if is_image and self.cells is not None and np.shape(part) != shape:
                part = drawn_view(self.cells, part, shape[0])
            # Frames are resized anyway, so only their colours must agree.
            first = 2 if is_image else 0
            if _kind(part) != self._kinds[key] or np.shape(part)[first:] != shape[first:]:
                theirs = _described({key: part})
                raise ValueError(f"they have {theirs}, where {self._env} has {self._kinds[key]} {shape}")
            parts[key] = part
        return parts

    def _vector(self, parts: Mapping[str, Any]) -> Array:
        """A category, such as a cell's number, becomes one-hot."""
        columns: list[Array] = [np.zeros(0)]
        for key in self._vectors:
            if categories := self.parts[key].categories:
                first, count = categories
                columns.append(first + np.arange(count) == parts[key])
            else:
                columns.append(np.ravel(parts[key]))
        return np.concatenate(columns).astype(np.float32)

    def _has_changed(self, parts: Mapping[str, Any]) -> InputError:
        return InputError(f"{self._env}'s observation has changed its form, to {_described(parts)}.")


def _parts(observation: object) -> dict[str, Any]:
    """Of an observation or its space, by a path such as `arm.joints`."""

    def leaves(tree: object, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(tree, Mapping | tuple | spaces.Tuple):
            for key, inner in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
                if path or key not in APART:
                    yield from leaves(inner, f"{path}.{key}" if path else str(key))
        else:
            yield path or "observation", tree

    # By name, so that a dataset or another task with the same parts has them in the same places.
    return dict(sorted(leaves(observation, ""), key=itemgetter(0)))


def _kinds(parts: Mapping[str, Any]) -> dict[str, str]:
    return {key: _kind(part) for key, part in parts.items()}


def _kind(part: object) -> str:
    if isinstance(part, str):
        return "text"
    if not isinstance(part, np.ndarray | np.generic | int | float | list):
        return "other"
    array = np.asarray(part, object if isinstance(part, list) and not _are_numbers(part) else None)
    if array.dtype == np.uint8 and array.size:
        is_grey = (
            array.ndim > 1 and array.shape[2:] in ((), (1,)) and min(array.shape[:2]) >= _LEAST_GREY_SIDE
        )
        if array.shape[2:] == (3,) or is_grey:
            return "image"
    is_vector = array.dtype.kind in "biuf" and array.ndim <= 2
    return "vector" if is_vector else "other"


def _are_numbers(items: list[object]) -> bool:
    return all(isinstance(item, int | float | np.number) for item in items)


def _in_colour(image: Array) -> Array:
    return np.array(np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)), order="C")


def _described(parts: Mapping[str, Any]) -> str:
    def kind(part: Any) -> str:
        return f"{part.dtype} {part.shape}" if isinstance(part, np.ndarray) else type(part).__name__

    return ", ".join(f"{key}: {kind(part)}" for key, part in parts.items()) or "nothing"
