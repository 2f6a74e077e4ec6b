"""Episodes as JSON Lines, to read and to edit. See docs/formats.md."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from language_rearrangement.apartments import layouts
from language_rearrangement.apartments.furniture import PIECES, Apartment, Room
from language_rearrangement.catalogue import ASSETS, CATEGORY_OF_ASSET, PLACE_NAMES, RECEPTACLES
from language_rearrangement.episodes.record import (
    FARTHEST_OBJECT,
    MAX_OBJECTS,
    Episode,
    PlacedObject,
    checked,
)
from language_rearrangement.geometry import Pose
from language_rearrangement.goals import goal_tree, parse_goal, parse_predicate, place_id, place_name, renamed
from llarp_base import storage, textfiles
from llarp_base.errors import InputError, blame, unknown

FORMAT_VERSION = 1
SUFFIX = ".jsonl"
MAX_FILE_BYTES = 4 << 30
_LARGEST_ROOM = 30.0
_RECEPTACLES = {PLACE_NAMES[place]: place for place in RECEPTACLES}
_NEEDED = "instruction", "scene", "goal", "objects"
_KEYS = (
    *_NEEDED,
    "format_version",
    "id",
    "split",
    "family",
    "start",
    "recorded_subgoals",
    "seed",
    "flaw",
    "apartment",
)


def write_json_lines(episodes: Iterable[Episode], path: Path) -> None:
    if path.suffix != SUFFIX or path.exists():
        raise InputError(f"out must be a new file whose name ends in {SUFFIX}, and {path} is not.")
    storage.make_folder(path.parent)
    storage.write_atomically(path, (json.dumps(_record(e), ensure_ascii=False) + "\n" for e in episodes))


def iterate_json_lines(path: Path) -> Iterator[Episode]:
    first_lines: dict[str, int] = {}
    for number, line in textfiles.lines(path, MAX_FILE_BYTES):
        if not line.strip():
            continue
        with blame(f"{path}, line {number}"):
            if line.strip() == "[":
                raise InputError(
                    "this begins a JSON array. Write one episode on each line, with no [ ] around them."
                )
            try:
                record = json.loads(line, object_pairs_hook=_without_repeats)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"this is not valid JSON ({error.msg}, column {error.colno}). One episode is one line."
                ) from error
            episode = checked(_episode(record, path.stem, len(first_lines)))
            if first_lines.setdefault(episode.id, number) != number:
                raise InputError(f"line {first_lines[episode.id]} has the id {episode.id!r} too.")
        yield episode
    if not first_lines:
        raise InputError(f"{path} holds no episodes.")


def _record(episode: Episode) -> dict[str, Any]:
    apartment = episode.apartment
    record = {
        "format_version": FORMAT_VERSION,
        **{
            key: getattr(episode, key)
            for key in ("id", "split", "family", "instruction", "scene", "seed", "flaw")
        },
        "goal": goal_tree(renamed(episode.goal, place_name)),
        "start": [str(renamed(predicate, place_name)) for predicate in episode.start],
        "recorded_subgoals": [
            [str(renamed(p, place_name)) for p in step] for step in episode.recorded_subgoals
        ],
        "objects": [
            {
                "asset": o.asset,
                "on": PLACE_NAMES[o.receptacle],
                "position": o.position,
                "rotation": o.rotation,
            }
            for o in episode.objects
        ],
    }
    if episode.scene in layouts.SCENES and apartment == layouts.apartment_named(episode.scene):
        return record
    plan = apartment and {
        "room": apartment[0],
        "pieces": dict(zip(PIECES, apartment[1], strict=True)),
        "decor": apartment[2],
    }
    return record | {"apartment": plan}


def _episode(record: object, stem: str, index: int) -> Episode:
    record = _fields(record, "an episode", _NEEDED, _KEYS)
    if _whole(record.get("format_version", FORMAT_VERSION), "format_version") != FORMAT_VERSION:
        raise InputError(f"this release reads format version {FORMAT_VERSION} only. Upgrade llarp.")
    texts = {"id": f"{stem}/{index}", "split": stem, "family": stem} | {
        key: record[key] for key in ("id", "split", "family", "scene", "flaw") if record.get(key) is not None
    }
    if wrong := [key for key, text in texts.items() if not isinstance(text, str)]:
        raise InputError(f"its {wrong[0]} must be text.")
    # A table would show ` context` as `context`, but no aggregate would count it.
    texts |= {key: texts[key].strip() for key in ("split", "family")}
    if "apartment" not in record and record["scene"] not in layouts.SCENES:
        raise InputError(
            f"{unknown('built-in scene', record['scene'], layouts.SCENES)} Others need an apartment."
        )
    if len(objects := _list(record["objects"], "objects")) > MAX_OBJECTS:
        raise InputError(f"it has more than {MAX_OBJECTS:,} objects.")

    def predicates(listed: object, key: str) -> tuple[Any, ...]:
        return tuple(renamed(parse_predicate(text), place_id) for text in _list(listed, key))

    steps = _list(record.get("recorded_subgoals"), "recorded_subgoals")
    return Episode(
        **texts,
        instruction=record["instruction"],
        apartment=_apartment(record["apartment"])
        if "apartment" in record
        else layouts.apartment_named(record["scene"]),
        objects=tuple(map(_object, objects)),
        goal=renamed(parse_goal(record["goal"]), place_id),
        start=predicates(record.get("start"), "start"),
        recorded_subgoals=tuple(predicates(step, "recorded_subgoals") for step in steps),
        seed=_whole(record.get("seed", zlib.crc32(texts["id"].encode())), "seed"),
    )


def _object(record: object) -> PlacedObject:
    record = _fields(
        record, "an object", ("asset", "on", "position"), ("asset", "on", "position", "rotation")
    )
    asset = str(record["asset"])
    on = str(record["on"])
    if asset not in CATEGORY_OF_ASSET and asset not in ASSETS:
        raise unknown("asset or category", asset, [*ASSETS, *CATEGORY_OF_ASSET])
    if on not in _RECEPTACLES:
        raise unknown("receptacle", on, _RECEPTACLES)
    rotation = _numbers(record.get("rotation", [0, 0, 0, 1]), "rotation", 4)
    if not 0.99 < sum(part * part for part in rotation) < 1.01:
        raise InputError("a rotation must be a unit quaternion [x, y, z, w].")
    position = _numbers(record["position"], "position", 3)
    return PlacedObject(ASSETS.get(asset, [asset])[0], _RECEPTACLES[on], position, rotation)


def _apartment(record: object) -> Apartment | None:
    if record is None:
        return None
    record = _fields(record, "an apartment", ("room", "pieces", "decor"), ("room", "pieces", "decor"))
    room = Room(*_numbers(record["room"], "room", 4))
    pieces = _fields(record["pieces"], "pieces", PIECES, PIECES)
    if not all(2 <= side <= _LARGEST_ROOM for side in (room.max_x - room.min_x, room.max_z - room.min_z)):
        raise InputError(f"a room's sides must be from 2 to {_LARGEST_ROOM:g} m.")
    poses = tuple(Pose(*_numbers(pieces[name], name, 3)) for name in PIECES)
    return Apartment(room, poses, _whole(record["decor"], "decor"))


def _fields(record: object, what: str, needed: Iterable[str], allowed: Iterable[str]) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"{what} must be a JSON object.")
    if strange := sorted(set(record) - set(allowed)):
        raise unknown("key", strange[0], allowed)
    if missing := [key for key in needed if record.get(key) is None]:
        raise InputError(f"{what} needs {missing[0]!r}.")
    return record


def _list(value: object, key: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise InputError(f"{key} must be a list.")
    return value or []


def _numbers(value: object, key: str, count: int) -> Any:
    numbers = _list(value, key)
    if len(numbers) != count or not all(
        type(n) in (int, float) and abs(n) < FARTHEST_OBJECT for n in numbers
    ):
        raise InputError(f"{key} must be {count} numbers, each within {FARTHEST_OBJECT:g} of zero.")
    return tuple(map(float, numbers))


def _whole(value: Any, key: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 1 << 32 or value % 1:
        raise InputError(f"{key} must be a whole number from 0 to {(1 << 32) - 1}, without quotes.")
    return int(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise InputError(f"{key[:200]!r} is given twice.")
        record[key] = value
    return record
