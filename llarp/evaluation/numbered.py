"""Default outputs. Nobody has named their place, so they never replace a result that differs.

A place is taken by creating it, which only one process can do.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from llarp_base import storage

EVALUATIONS = Path("runs/eval")


def take_folder(first: Path, holds_the_same: Callable[[Path], bool]) -> Path:
    """Of `first`, `first-2` and so on, the first that is new, or holds this very result."""
    storage.make_folder(first.parent)
    folders = (first.with_name(first.name + number) for number in _numbers())
    return next(folder for folder in folders if _is_taken_by(folder.mkdir, folder) or holds_the_same(folder))


def write_file(first: Path, content: bytes) -> Path:
    """As `runs/play.gif`, `runs/play-2.gif` and so on. Returns where `content` is."""
    storage.make_folder(first.parent)
    files = (first.with_stem(first.stem + number) for number in _numbers())
    return next(file for file in files if _holds(file, content) or _is_written(file, content))


def _numbers() -> Iterator[str]:
    yield ""
    yield from (f"-{number}" for number in count(2))


def _is_taken_by(create: Callable[[], None], path: Path) -> bool:
    with storage.writing(path), suppress(FileExistsError):
        create()
        return True
    return False


def _holds(file: Path, content: bytes) -> bool:
    with suppress(OSError):
        return file.stat().st_size == len(content) and file.read_bytes() == content
    return False


def _is_written(file: Path, content: bytes) -> bool:
    if not _is_taken_by(lambda: file.touch(exist_ok=False), file):
        return False
    try:
        storage.write_atomically(file, content)
    except BaseException:
        file.unlink()
        raise
    return True
