"""Opens stored episodes, whichever form they are in."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from language_rearrangement.episodes import json_lines
from language_rearrangement.episodes.compact import INDEX, CompactEpisodes, mapped
from language_rearrangement.episodes.official import TRAINING_FILE, iterate_official
from language_rearrangement.episodes.record import Episode
from llarp_base.errors import InputError
from llarp_base.storage import user_path

MAPPED_FROM_BYTES = 32 << 20
_JSON_LINES = json_lines.SUFFIX, ".ndjson", ".json"


def read_episodes(path: str | Path) -> Sequence[Episode]:
    """An official or JSON Lines file, a folder's evaluation files, or a compact folder.

    A large file is converted once and mapped.
    """
    path = user_path(path)
    if (path / INDEX).is_file():
        return CompactEpisodes(path)
    if path.is_dir():
        return _read_folder(path)
    if path.is_file() and path.stat().st_size >= MAPPED_FROM_BYTES:
        return mapped(path, _iterate)
    return list(_iterate(path))


def read_training_episodes(path: str | Path) -> Sequence[Episode]:
    """As `read_episodes`, but a folder of official files means its training file, never the others."""
    return read_episodes(training_file(path))


def training_file(path: str | Path) -> Path:
    """What `read_training_episodes` reads."""
    path = user_path(path)
    if not path.is_dir() or (path / INDEX).is_file():
        return path
    if not (found := [file for file in _episode_files(path) if file.stem == "train"]):
        raise InputError(f"{path} has no {TRAINING_FILE}, and its other files are for evaluation.")
    return found[-1]


def evaluation_files(path: str | Path) -> list[Path]:
    """The file itself, or those of a folder but for its training file."""
    path = user_path(path)
    return [file for file in _episode_files(path) if file.stem != "train"] if path.is_dir() else [path]


def _episode_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in (".pickle", *_JSON_LINES))


def _read_folder(folder: Path) -> list[Episode]:
    episodes = []
    sources = dict[str, Path]()
    for file in evaluation_files(folder):
        for episode in _iterate(file):
            if (first := sources.setdefault(episode.id, file)) != file:
                raise InputError(f"{first} and {file} both hold the episode {episode.id!r}. Move one away.")
            episodes.append(episode)
    if not episodes:
        raise InputError(f"{folder} holds no evaluation files (*.pickle or *.jsonl).")
    return episodes


def _iterate(path: Path) -> Iterator[Episode]:
    is_text = path.suffix.lower() in _JSON_LINES
    return json_lines.iterate_json_lines(path) if is_text else iterate_official(path)
