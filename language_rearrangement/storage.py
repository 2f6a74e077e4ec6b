"""Files: atomic writes, versioned JSON, and the place for what can be made again."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from language_rearrangement.errors import InputError, RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full or read-only disk by name."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise RunError(f"cannot write {path}: {error.strerror}. What was saved before is intact.") from error


def write_atomically(path: Path, content: bytes | str | Iterable[str]) -> None:
    """Leaves the old file or the whole new one, even if the machine goes down."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                for part in [content] if isinstance(content, bytes | str) else content:
                    file.write(part.encode() if isinstance(part, str) else part)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def user_path(path: str | Path) -> Path:
    """With `~` expanded. One that names no user stays as it is, and is then simply not found."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    return user_path(os.environ.get("LLARP_CACHE") or "~/.cache/llarp").resolve()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {path} as a folder: {error.strerror}.") from error


def parse_versioned(text: bytes | str, source: Path | str, version: int) -> dict[str, Any]:
    """A JSON object whose `format_version` is from 1 to `version`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}.") from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise InputError(f"{source} was not written by llarp: it has no format_version.")
    if content["format_version"] not in range(1, version + 1):
        raise InputError(
            f"{source} has format version {content['format_version']}, and this release reads "
            f"up to version {version}. Upgrade llarp."
        )
    return content
