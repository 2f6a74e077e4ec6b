"""Plans for instructions, each written once and then kept on disk for every run that asks again."""

import hashlib
import logging
import sqlite3
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from language_rearrangement import storage
from llarp.policy import plan_writer
from llarp.policy.backbones import identity
from llarp.policy.memory import Plan, Skills

MOST_PLANS = 200_000
_METHOD = 1
"""Raise it when the same model and prompt would give another plan."""
_BATCH_CHARACTERS = 3000
_log = logging.getLogger(__name__)


class Reader:
    def __init__(
        self, name: str, skills: Skills, device: torch.device, dtype: torch.dtype, random_layers: bool
    ) -> None:
        self._arguments = name, skills, device, dtype, random_layers
        self._skills = len(skills.arguments_A)
        names = skills.verbs_A.tolist(), skills.arguments_A.tolist()
        self._premises = repr(
            (_METHOD, identity(name), plan_writer.prompt(skills), names, dtype, random_layers)
        )
        self._store = _open_store(storage.cache_folder() / "plans.sqlite")

    def plans(self, texts: Sequence[str]) -> list[Plan]:
        found = {text: self._stored(text) for text in texts}
        if missing := [text for text, plan in found.items() if plan is None]:
            self._write(missing)
        return [plan if (plan := found[text]) is not None else self.plans([text])[0] for text in texts]

    def prepare(self, texts: Iterable[str], console: Console) -> None:
        """Read ahead in large batches, which is many times faster, and then let go of the model."""
        batches: list[list[str]] = []
        size = _BATCH_CHARACTERS
        for text in sorted(dict.fromkeys(texts), key=len):
            if self._stored(text) is None:
                if size >= _BATCH_CHARACTERS:
                    batches.append([])
                    size = 0
                batches[-1].append(text)
                size += len(text)
        if batches:
            console.print(
                f"Reading {sum(map(len, batches)):,} new instructions with {self._arguments[0]}, once."
            )
            for batch in track(batches, "Reading", console=console, disable=not console.is_terminal):
                self.plans(batch)
        vars(self).pop("_writer", None)

    @cached_property
    def _writer(self) -> plan_writer.PlanWriter:
        return plan_writer.PlanWriter(*self._arguments)

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(repr((self._premises, text)).encode()).digest()

    def _stored(self, text: str) -> Plan | None:
        row = self._store.execute("SELECT plan FROM plans WHERE key = ?", [self._key(text)]).fetchone()
        return None if row is None else np.frombuffer(row[0], "<f4").reshape(-1, self._skills)

    def _write(self, texts: Sequence[str]) -> None:
        """A plan's last bits depend on its batch. The first one stored stands, so a resumed run is exact."""
        plans = self._writer.write(texts)
        rows = [(self._key(text), p.astype("<f4").tobytes()) for text, p in zip(texts, plans, strict=True)]
        try:
            _insert(self._store, rows)
        except sqlite3.Error as error:
            self._store = _in_memory(error)
            _insert(self._store, rows)


def _insert(store: sqlite3.Connection, rows: list[tuple[bytes, bytes]]) -> None:
    with store:
        store.executemany("INSERT OR IGNORE INTO plans VALUES (?, ?)", rows)
        store.execute("DELETE FROM plans WHERE rowid <= (SELECT max(rowid) FROM plans) - ?", [MOST_PLANS])


def _open_store(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return _connect(path)
    except (OSError, sqlite3.Error) as error:
        return _in_memory(f"{path}: {error}")


def _in_memory(cause: object) -> sqlite3.Connection:
    _log.warning(
        "Warning: cannot keep the reader's plans on disk (%s), so they last for this run only.", cause
    )
    return _connect(":memory:")


def _connect(path: Path | str) -> sqlite3.Connection:
    store = sqlite3.connect(path, timeout=60, check_same_thread=False)
    store.execute("CREATE TABLE IF NOT EXISTS plans (key BLOB PRIMARY KEY, plan BLOB)")
    return store
