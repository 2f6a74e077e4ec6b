"""Files: atomic writes, versioned JSON, and the place for what can be made again."""

import glob
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from llarp_base.errors import InputError, RunError

Content = bytes | str | Iterable[str]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full or read-only disk by name."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise RunError(f"cannot write {path}: {error.strerror}. What was saved before is intact.") from error


def write_atomically(path: Path, content: Content) -> None:
    """Leaves the old file or the whole new one, even if the machine goes down."""
    write_together({path: content})


def write_together(contents: Mapping[Path, Content]) -> None:
    """`write_atomically` for several files. None is replaced until all are written."""
    partials = {path: partial_of(path) for path in contents}
    try:
        for path, content in contents.items():
            with writing(path), partials[path].open("wb") as file:
                for part in [content] if isinstance(content, bytes | str) else content:
                    file.write(part.encode() if isinstance(part, str) else part)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            with writing(path):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def partial_of(path: Path) -> Path:
    """A hidden name to write under, which no other writer has. What killed ones have left is removed."""
    for left in path.parent.glob(f".{glob.escape(path.name)}.*-*.partial"):
        process = left.suffixes[-2][1:].partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            with suppress(OSError):
                shutil.rmtree(left) if left.is_dir() else left.unlink()
    return path.with_name(f".{path.name}.{os.getpid()}-{secrets.token_hex(4)}.partial")


def check_replaceable(path: Path, what: str, is_ours: Callable[[Path], object]) -> None:
    """Only what this program wrote may be written over. A file that `is_ours` cannot read is not that."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if not os.path.lexists(path) or (path.is_file() and is_ours(path)):
            return
    raise InputError(f"{path} is not {what} of llarp's. Move it away, or write somewhere else.")


def has_keys(text: bytes, *keys: str) -> bool:
    """Whether this is a JSON object with a `format_version`, and these."""
    return isinstance(content := json.loads(text), dict) and {"format_version", *keys} <= content.keys()


def as_json(value: object, **options: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)


def user_path(path: str | Path) -> Path:
    """With `~` expanded. One that names no user stays as it is, and is then simply not found."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    return user_path(os.environ.get("LLARP_CACHE") or "~/.cache/llarp").resolve()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        hint = " Set LLARP_CACHE to one that can be written." * path.is_relative_to(cache_folder())
        raise InputError(f"cannot use {path} as a folder: {error.strerror}.{hint}") from error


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
