"""A run's folder: its settings, its metrics, and the rules for continuing it. Only rank 0 touches it."""

import dataclasses
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml
from filelock import FileLock, Timeout

from language_rearrangement import storage
from language_rearrangement.errors import InputError
from language_rearrangement.storage import user_path
from llarp import schema


def _binds_training(key: str) -> bool:
    """The saved weights and the episodes in flight only make sense under these."""
    fixed = "env", "episodes", "policy.", "run.seed", "run.start_from", "task.", "tasks", "world"
    return key.startswith(fixed) and key != "policy.cache_mb"


class RunFolder:
    def __init__(self, settings: Any, is_fixed: Callable[[str], bool] = _binds_training) -> None:
        """`is_fixed` tells the settings that a run cannot change as it goes on."""
        self._settings, self._is_fixed = settings, is_fixed
        self.path = user_path(str(settings.run.dir))
        self.checkpoints, self.policy = self.path / "checkpoints", self.path / "policy"
        self._config, self._metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self._lock = FileLock(self.path / ".lock", timeout=0)
        self.changes: list[str] = []
        """How the settings differ from those that the run had so far."""

    def check(self) -> None:
        """Make sure that the folder is free, or holds a run that these settings can continue."""
        if self._config.is_file() and self._metrics.is_file():
            self._take()
            self._compare_settings()
            if self.policy.exists() and not any(self.checkpoints.glob("*.safetensors")):
                raise InputError(
                    f"{self.path} has a policy but no checkpoint to go on from. Choose another run.dir."
                )
            return
        taken = [path for path in (self._config, self.checkpoints, self.policy) if path.exists()]
        # An empty one is what a run leaves if it is killed as it begins.
        if self._metrics.is_file() and self._metrics.stat().st_size:
            taken.append(self._metrics)
        if taken:
            raise InputError(f"{taken[0]} exists, but {self.path} is not a run. Choose another run.dir.")

    def begin(self, updates: int | None = None) -> None:
        """Record the settings, and keep the metrics of so many updates, or of all."""
        storage.make_folder(self.path)
        self._take()
        lines = self._metrics.read_bytes().splitlines(keepends=True) if self._metrics.exists() else []
        lines = [line for line in lines[:updates] if line.endswith(b"\n")]
        storage.write_atomically(self._metrics, b"".join(lines))
        tree = dataclasses.asdict(self._settings)
        storage.write_atomically(self._config, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def log(self, metrics: dict[str, Any]) -> None:
        with storage.writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
            file.flush()
            # A checkpoint must never reach the disk before its update's metrics.
            os.fsync(file.fileno())

    def read_log(self) -> list[dict[str, Any]]:
        """A line that was damaged on disk is left out."""
        records = []
        for line in self._metrics.read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
        return records

    def close(self) -> None:
        self._lock.release(force=True)

    def _take(self) -> None:
        try:
            with storage.writing(self.path):
                self._lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is training in {self.path}. Stop it, or choose another run.dir."
            ) from None

    def _compare_settings(self) -> None:
        try:
            before = schema.values(schema.build(type(self._settings), schema.read_yaml(self._config)))
        except InputError as error:
            raise InputError(
                f"{self.path} is no run of this command. Choose another run.dir. ({error})"
            ) from error
        changed = {
            key: f"{key} was {before[key]} and is now {value}"
            for key, value in schema.values(self._settings).items()
            if value != before[key] and key != "run.dir"
        }
        if refused := [text for key, text in changed.items() if self._is_fixed(key)]:
            raise InputError(
                f"{self.path} holds a run that cannot go on with these settings: {'; '.join(refused)}. "
                f"Choose another run.dir, or resume that run with config={self._config}."
            )
        self.changes = list(changed.values())
