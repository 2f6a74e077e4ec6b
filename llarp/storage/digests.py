"""Digests of the files that settings name, so that a change shows even if the name stays."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from llarp_base import textfiles
from llarp_base.errors import InputError
from llarp_base.storage import user_path
from llarp_base.textfiles import Entry

_TEXT = ".jsonl", ".ndjson", ".json"
_MOST_TEXT_BYTES = 4 << 30


def of_yaml(path: str) -> str:
    """Comments, quotes and the encoding do not count."""

    def plain(entry: Entry) -> object:
        if isinstance(entry.value, dict):
            return {key: plain(inner) for key, inner in entry.value.items()}
        return list(map(plain, entry.value)) if isinstance(entry.value, list) else entry.value

    return _digest([json.dumps(plain(textfiles.read_yaml(user_path(path)))).encode()])


def of_episodes(path: Path) -> str:
    """In a text file, blank lines and the encoding do not count."""
    if path.suffix.lower() in _TEXT and path.is_file():
        return _digest(line.strip().encode() for _, line in textfiles.lines(path, _MOST_TEXT_BYTES))
    return _digest(_of_files(sorted(path.glob("[!.]*.bin")) if path.is_dir() else [path]))


def of_model(*paths: Path, counts: Callable[[Path], bool]) -> str | None:
    """Of these files, and of each that `counts` in these folders. None if none is local."""
    files: list[Path] = []
    for path in paths:
        files += filter(counts, sorted(path.glob("[!.]*")) if path.is_dir() else [])
        files += [path] * path.is_file()
    return _digest(_of_files(files)) if files else None


def _of_files(paths: Iterable[Path]) -> Iterator[bytes]:
    for path in paths:
        try:
            with path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
