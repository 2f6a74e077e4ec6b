"""Reads the episode files published with the LLaRP paper."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from language_rearrangement import catalogue
from language_rearrangement.apartments import Apartment
from language_rearrangement.apartments.inference import infer_apartment
from language_rearrangement.episodes.plain_pickle import as_array, load_plain_pickle
from language_rearrangement.episodes.record import (
    FARTHEST_OBJECT,
    MAX_OBJECTS,
    Episode,
    PlacedObject,
    Quaternion,
    checked,
    instance_names,
)
from language_rearrangement.goals import bare_name, parse_goal, parse_predicate
from llarp_base.errors import InputError, blame, unknown

# Two files are named against the paper's splits. We name splits as the paper does.
_SPLIT_OF_FILE = {
    "train_validation": "train",
    "multiple_objects": "multiple_rearrangements",
    "multiple_rearrangements": "multiple_objects",
}
TRAINING_FILE = "train.pickle"
_FLAWS = {"92bcf9b3": "the sentence names one source, but the goal covers every such object"}
_EPISODES_TO_INFER_FROM = 200
_RECEPTACLES = {catalogue.PLACE_IDS[place]: place for place in catalogue.RECEPTACLES}


def iterate_official(path: Path) -> Iterator[Episode]:
    with blame(str(path)):
        data = load_plain_pickle(path)
        if not isinstance(data, dict) or not {"all_eps", "all_transforms", "idx_to_name"} <= set(data):
            raise InputError(
                "it is not a Language Rearrangement file, which holds 'all_eps', "
                "'all_transforms' and 'idx_to_name'."
            )
        if not data["all_eps"]:
            raise InputError("it holds no episodes.")
        names = data["idx_to_name"]
        transforms = as_array(data["all_transforms"])
        if transforms.shape[1:] != (4, 4) or not max(transforms.max(), -transforms.min()) < FARTHEST_OBJECT:
            raise InputError(f"its transforms must be 4x4 and within {FARTHEST_OBJECT:g} m.")

        samples: dict[str, list[tuple[PlacedObject, ...]]] = defaultdict(list)
        for number, entry in enumerate(data["all_eps"]):
            with blame(f"episode {number}"):
                if len(samples[entry["scene_id"]]) < _EPISODES_TO_INFER_FROM:
                    samples[entry["scene_id"]].append(_objects(entry, names, transforms))
        apartments = {scene: infer_apartment(scene, chain(*seen)) for scene, seen in samples.items()}

        repeats: Counter[str] = Counter()
        split = _SPLIT_OF_FILE.get(path.stem, path.stem)
        for number, entry in enumerate(data["all_eps"]):
            with blame(f"episode {number}"):
                name = str(entry["episode_id"])
                repeats[name] += 1
                name += f"#{repeats[name]}" if repeats[name] > 1 else ""
                objects = _objects(entry, names, transforms)
                episode = _episode(entry, name, split, apartments[entry["scene_id"]], objects)
            yield episode


def _episode(
    entry: Mapping[str, Any], name: str, split: str, apartment: Apartment, objects: tuple[PlacedObject, ...]
) -> Episode:
    instruction = entry["instruction"]
    template = str(entry["instruct_id"]).partition("_")[0]
    episode = Episode(
        id=f"{split}/{name}",
        split=split,
        family=template,
        instruction=instruction,
        scene=entry["scene_id"],
        apartment=apartment,
        objects=objects,
        goal=parse_goal(entry["goal_preds"]),
        start=tuple(map(parse_predicate, entry["start_preds"] or ())),
        recorded_subgoals=tuple(tuple(map(parse_predicate, s)) for s in entry["subgoals"] or ()),
        seed=zlib.crc32(f"{name}/{instruction}".encode()),
        flaw=_FLAWS.get(template),
    )
    return checked(episode)


def _objects(
    entry: Mapping[str, Any], names: Mapping[int, str], transforms: NDArray[np.float32]
) -> tuple[PlacedObject, ...]:
    rows = as_array(entry["rigid_objs"]).tolist()
    if len(rows) > MAX_OBJECTS:
        raise InputError(f"it has more than {MAX_OBJECTS:,} objects.")
    assets = [_asset(names[name]) for name, _ in rows]
    receptacle_of = {names[o]: names[r] for o, r in as_array(entry["name_to_receptacle"]).tolist()}
    objects = []
    for asset, instance, (_, index) in zip(assets, instance_names(assets), rows, strict=True):
        if asset not in catalogue.CATEGORY_OF_ASSET:
            raise InputError(f"the object {asset!r} is of an unknown category.")
        if (receptacle := bare_name(receptacle_of[instance])) not in _RECEPTACLES:
            raise unknown("receptacle", receptacle, _RECEPTACLES)
        matrix = transforms[index].tolist()
        position = matrix[0][3], matrix[1][3], matrix[2][3]
        objects.append(PlacedObject(asset, _RECEPTACLES[receptacle], position, _quaternion(matrix)))
    return tuple(objects)


@lru_cache(1024)
def _asset(config_path: str) -> str:
    return Path(config_path).name.removesuffix(".object_config.json")


def _quaternion(m: list[list[float]]) -> Quaternion:
    # Each row is the quaternion times four times one of its components; the largest is the stable one.
    xy = m[0][1] + m[1][0]
    xz = m[0][2] + m[2][0]
    yz = m[1][2] + m[2][1]
    xw = m[2][1] - m[1][2]
    yw = m[0][2] - m[2][0]
    zw = m[1][0] - m[0][1]
    rows = (
        (1 + m[0][0] - m[1][1] - m[2][2], xy, xz, xw),
        (xy, 1 - m[0][0] + m[1][1] - m[2][2], yz, yw),
        (xz, yz, 1 - m[0][0] - m[1][1] + m[2][2], zw),
        (xw, yw, zw, 1 + m[0][0] + m[1][1] + m[2][2]),
    )
    x, y, z, w = rows[max(range(4), key=lambda i: rows[i][i])]
    length = (x * x + y * y + z * z + w * w) ** 0.5
    return x / length, y / length, z / length, w / length
