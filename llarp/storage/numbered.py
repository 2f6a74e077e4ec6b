"""Places that the user has not named. Where NAME is taken, the next is NAME-2, then NAME-3, and so on."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from llarp_base import storage


def new_folder(first: Path) -> Path:
    return _take(first, "", Path.mkdir)


def new_file(first: Path, content: bytes) -> Path:
    file = _take(first, first.suffix, lambda path: path.touch(exist_ok=False))
    storage.write_atomically(file, content)
    return file


def set_aside(path: Path, name: str | None = None) -> Path:
    """Renames a file or a folder, by default to NAME-earlier, and returns where it is now."""
    first = path.with_name(name) if name else path.with_stem(f"{path.stem}-earlier")
    return _take(first, first.suffix, path.rename)


def _take(first: Path, suffix: str, create: Callable[[Path], object]) -> Path:
    """The number goes before `suffix`. A place that another process creates first is passed over."""
    storage.make_folder(first.parent)
    path = first
    numbers = count(2)
    while True:
        if not os.path.lexists(path):
            with storage.writing(path), suppress(FileExistsError):
                create(path)
                return path
        path = first.with_name(f"{first.name.removesuffix(suffix)}-{next(numbers)}{suffix}")
