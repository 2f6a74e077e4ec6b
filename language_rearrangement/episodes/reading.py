"""Opens stored episodes, whichever form they are in."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from language_rearrangement.episodes import json_lines
from language_rearrangement.episodes.compact import INDEX, CompactEpisodes, mapped
from language_rearrangement.episodes.official import TRAINING_FILE, iterate_official
from language_rearrangement.episodes.record import Episode
from language_rearrangement.errors import InputError

MAPPED_FROM_BYTES = 32 << 20


def read_episodes(path: str | Path) -> Sequence[Episode]:
    """An official or JSON Lines file, a folder's evaluation files, or a compact folder.

    A large file is converted once and mapped.
    """
    path = Path(path).expanduser()
    if (path / INDEX).is_file():
        return CompactEpisodes(path)
    if path.is_dir():
        files = sorted(
            file for suffix in (".pickle", json_lines.SUFFIX) for file in path.glob(f"[!.]*{suffix}")
        )
        if not (files := [file for file in files if file.stem != "train"]):
            raise InputError(f"{path} holds no evaluation files (*.pickle or *.jsonl).")
        return [episode for file in files for episode in _iterate(file)]
    if path.is_file() and path.stat().st_size >= MAPPED_FROM_BYTES:
        return mapped(path, _iterate)
    return list(_iterate(path))


def read_training_episodes(path: str | Path) -> Sequence[Episode]:
    """As `read_episodes`, but a folder of official files means its training file, never the others."""
    path = Path(path).expanduser()
    if path.is_dir() and not (path / INDEX).is_file():
        if not (path / TRAINING_FILE).is_file():
            raise InputError(f"{path} has no {TRAINING_FILE}, and its other files are for evaluation.")
        path /= TRAINING_FILE
    return read_episodes(path)


def _iterate(path: Path) -> Iterator[Episode]:
    is_text = path.suffix.lower() in (json_lines.SUFFIX, ".json", ".ndjson")
    return json_lines.iterate_json_lines(path) if is_text else iterate_official(path)
