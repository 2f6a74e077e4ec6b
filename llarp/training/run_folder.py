"""A run's folder: its settings, its metrics, and the rules for continuing it. Only rank 0 touches it."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from llarp.config import schema, words
from llarp.storage import numbered
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_HOUSEKEEPING = {"config.yaml", "metrics.jsonl", "wandb"}
_log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, settings: Any, is_fixed: Callable[[str], bool]) -> None:
        """`is_fixed` tells the settings that a run cannot change as it goes on."""
        self._settings = settings
        self._is_fixed = is_fixed
        self.path = user_path(str(settings.run.dir))
        self._config = self.path / "config.yaml"
        self._metrics = self.path / "metrics.jsonl"
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self._made: list[Path] = []
        """What taking the lock has added, to be removed if the run never begins."""
        self._stored: Any = None
        """The settings of config.yaml, if it is whole."""

    def check(self) -> None:
        """Lock the folder, which must be free, or hold a run that these settings can continue."""
        self._take()
        self._stored = self._read_config()
        if self._has_saved():
            self._check_saved()
        elif self._stored is None or not self._metrics.is_file():
            # An empty log is what a run leaves if it is killed as it begins.
            has_log = self._metrics.exists() and self._metrics.stat().st_size
            self._refuse_if(self._config.exists() and self._config, has_log and self._metrics)

    def begin(self, updates: int | None = None) -> None:
        """Record the settings, and keep the metrics of so many updates, or of all."""
        self._made = []
        if self._stored is None and self._config.exists():
            _keep_damaged(self._config)
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        # A last line with no end was being written when the run was killed.
        records = [(line, _record(line)) for line in lines if line.endswith(b"\n")]
        if not all(record for _, record in records):
            _keep_damaged(self._metrics)
        kept = (line for line, r in records if r and (updates is None or r.get("update", 0) <= updates))
        storage.write_atomically(self._metrics, b"".join(kept))
        tree = dataclasses.asdict(self._settings)
        storage.write_atomically(self._config, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def log(self, metrics: dict[str, Any]) -> None:
        with storage.writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(storage.as_json(metrics) + "\n")
            file.flush()
            # A checkpoint must never reach the disk before its update's metrics.
            os.fsync(file.fileno())

    def read_log(self) -> list[dict[str, Any]]:
        """A line that was damaged on disk is left out."""
        return list(filter(None, map(_record, self._metrics.read_bytes().splitlines())))

    def close(self) -> None:
        self._lock.release(force=True)
        with suppress(OSError):
            for path in self._made:
                path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)

    def _has_saved(self) -> bool:
        """A run that has saved nothing may start again under any settings."""
        names = {path.name for path in self.path.glob("[!.]*")}
        return self._stored is not None and bool(names - _HOUSEKEEPING)

    def _check_saved(self) -> None:
        self._refuse_fixed(self._changes_from(schema.values(self._stored)))

    def _changes_from(self, before: Mapping[str, Any]) -> dict[str, str]:
        return {
            key: f"{key} was {before[key]} and is now {value}"
            for key, value in schema.values(self._settings).items()
            if key in before and key != "run.dir" and not _same(value, before[key])
        }

    def _refuse_fixed(self, changes: Mapping[str, str]) -> None:
        if refused := [text for key, text in changes.items() if self._is_fixed(key)]:
            raise InputError(
                f"{self.path} holds a run that cannot go on with these settings: {'; '.join(refused)}. "
                f"Choose another run.dir, or resume that run as it was, with config={self._config} alone."
            )

    def _refuse_if(self, *taken: object) -> None:
        for path in filter(None, taken):
            raise InputError(
                f"{path} exists, but {self.path} is no run of this command. Choose another run.dir."
            )

    def _read_config(self) -> Any:
        with suppress(InputError):
            entries = words.read_yaml(self._config)
            if words.is_whole(entries):
                return self._settings_from(entries)
        return None

    def _settings_from(self, stored: Mapping[str, object]) -> Any:
        return schema.build(type(self._settings), stored)

    def _take(self) -> None:
        lock = Path(self._lock.lock_file)
        missing = list(takewhile(lambda path: not os.path.lexists(path), (lock, *lock.parents)))
        storage.make_folder(self.path)
        try:
            with storage.writing(self.path):
                self._lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is training in {self.path}. Stop it, or choose another run.dir."
            ) from None
        self._made = missing


def _keep_damaged(path: Path) -> None:
    aside = numbered.set_aside(path, f"{path.name}.damaged")
    _log.warning("Warning: %s was damaged, and is written again. It is kept as %s.", path, aside.name)


def _record(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get("update", record.get("steps")), int):
            return record
    return None


def _same(one: object, other: object) -> bool:
    """Two ways to write one path are the same."""
    if one == other or not (isinstance(one, str) and isinstance(other, str)):
        return one == other
    first, second = (os.path.realpath(user_path(text)) for text in (one, other))
    return first == second and bool(one and other) and os.path.exists(first)
