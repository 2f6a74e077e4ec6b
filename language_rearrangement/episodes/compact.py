"""A compact form of many episodes, which processes map instead of copying. See docs/formats.md."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from language_rearrangement.apartments.furniture import Apartment, Room
from language_rearrangement.episodes.record import Episode, LazyEpisodes, PlacedObject
from language_rearrangement.geometry import Pose
from language_rearrangement.goals import goal_tree, parse_goal, parse_predicate
from llarp_base.errors import InputError
from llarp_base.storage import cache_folder, make_folder, parse_versioned, partial_of, writing

FORMAT_VERSION = 1
INDEX = "index.json"

_OBJECT = np.dtype([("asset", "<u2"), ("receptacle", "u1"), ("position", "<f4", 3), ("rotation", "<f4", 4)])
_END = np.dtype([("objects", "<i8"), ("text", "<i8"), ("scene", "<i4")])
_FILES = {"ends.bin": _END, "objects.bin": _OBJECT, "text.bin": np.dtype("u1")}
_PLAIN_FIELDS = "id", "split", "family", "instruction", "seed", "flaw"


def write_compact(episodes: Iterable[Episode], folder: Path) -> None:
    """The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose a new folder.")
    partial = partial_of(folder)
    make_folder(partial)
    try:
        with writing(folder):
            _write(episodes, partial)
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def mapped(path: Path, iterate: Callable[[Path], Iterable[Episode]]) -> "CompactEpisodes":
    """A file's episodes, through a compact copy that the first process to need it makes."""
    status = path.stat()
    identity = f"{FORMAT_VERSION}/{path.resolve()}/{status.st_size}/{status.st_mtime_ns}"
    folder = cache_folder() / "episodes" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    make_folder(folder.parent)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            write_compact(iterate(path), folder)
    return CompactEpisodes(folder)


def _write(episodes: Iterable[Episode], folder: Path) -> None:
    assets: dict[str, int] = {}
    scenes: dict[tuple[str, Apartment | None], int] = {}
    ends_path, objects_path, text_path = (folder / name for name in _FILES)
    with ends_path.open("wb") as ends, objects_path.open("wb") as objects, text_path.open("wb") as text:
        for episode in episodes:
            rows = [(assets.setdefault(o.asset, len(assets)), *o[1:]) for o in episode.objects]
            objects.write(np.array(rows, _OBJECT).tobytes())
            record = {name: getattr(episode, name) for name in _PLAIN_FIELDS} | {
                "goal": goal_tree(episode.goal),
                "start": list(map(str, episode.start)),
                "recorded_subgoals": [list(map(str, subgoal)) for subgoal in episode.recorded_subgoals],
            }
            text.write(json.dumps(record).encode() + b"\n")
            scene = scenes.setdefault((episode.scene, episode.apartment), len(scenes))
            ends.write(np.array((objects.tell() // _OBJECT.itemsize, text.tell(), scene), _END).tobytes())
    index = {
        "format_version": FORMAT_VERSION,
        "bytes": {name: (folder / name).stat().st_size for name in _FILES},
        "assets": list(assets),
        "scenes": list(scenes),
    }
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")


class CompactEpisodes(LazyEpisodes):
    def __init__(self, folder: Path) -> None:
        index = parse_versioned((folder / INDEX).read_bytes(), folder / INDEX, FORMAT_VERSION)
        for name in _FILES:
            if not (folder / name).is_file() or (folder / name).stat().st_size != index["bytes"][name]:
                raise InputError(
                    f"{folder / name} is missing or cut short. Remove {folder} and convert again."
                )
        self._ends, self._objects, self._text = (
            np.memmap(folder / name, dtype, "r") if index["bytes"][name] else np.empty(0, dtype)
            for name, dtype in _FILES.items()
        )
        self._assets: list[str] = index["assets"]
        self._scenes: list[tuple[str, Apartment | None]] = [
            (name, plan and Apartment(Room(*plan[0]), tuple(Pose(*pose) for pose in plan[1]), plan[2]))
            for name, plan in index["scenes"]
        ]

    def __len__(self) -> int:
        return len(self._ends)

    def scene_of(self, index: int) -> str:
        return self._scenes[int(self._ends[index]["scene"])][0]

    def _make(self, index: int) -> Episode:
        first_object, first_byte, _ = self._ends[index - 1].item() if index else (0, 0, 0)
        last_object, last_byte, scene = self._ends[index].item()
        record = json.loads(self._text[first_byte:last_byte].tobytes())
        columns = (self._objects[first_object:last_object][name].tolist() for name in _OBJECT.names or ())
        return Episode(
            **{name: record[name] for name in _PLAIN_FIELDS},
            scene=self._scenes[scene][0],
            apartment=self._scenes[scene][1],
            objects=tuple(
                PlacedObject(self._assets[asset], receptacle, tuple(position), tuple(rotation))
                for asset, receptacle, position, rotation in zip(*columns, strict=True)
            ),
            goal=parse_goal(record["goal"]),
            start=tuple(map(parse_predicate, record["start"])),
            recorded_subgoals=tuple(tuple(map(parse_predicate, s)) for s in record["recorded_subgoals"]),
        )
