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

from llarp.methods.guided import plan_writer
from llarp.methods.guided.memory import Plan, Skills
from llarp.models.identity import Identity, digest_of
from llarp.models.loading import language_config
from llarp.models.preprocessing import LIBRARY, Preprocessing
from llarp_base import storage
from llarp_base.errors import InputError

MOST_PLANS = 200_000
_METHOD = 1
"""Raise it when the same model and prompt would give another plan."""
_BATCH_CHARACTERS = 3000
_log = logging.getLogger(__name__)


class Reader:
    def __init__(
        self,
        name: str,
        skills: Skills,
        device: torch.device,
        dtype: torch.dtype,
        random_layers: bool,
        backbones: Identity,
        preprocessing: Preprocessing = LIBRARY,
    ) -> None:
        commit = backbones.commit("reader")
        # The weights are loaded only for a plan that is not stored, but a wrong model is refused now.
        language_config(name, None, "policy.reader", commit)
        self._name = name
        self._digest = backbones.digests.get("policy.reader")
        self._preprocessing = preprocessing
        self._arguments = name, skills, device, dtype, random_layers, commit, preprocessing
        self._skills = len(skills.arguments_A)
        names = skills.verbs_A.tolist(), skills.arguments_A.tolist()
        model = self._digest or name, commit, preprocessing is not LIBRARY
        self._premises = repr((_METHOD, model, plan_writer.prompt(skills), names, dtype, random_layers))
        self._store = _open_store(storage.cache_folder() / "plans.sqlite")
        self._unsaved: dict[str, Plan] = {}

    def plans(self, texts: Sequence[str]) -> list[Plan]:
        found = {text: plan for text in texts if (plan := self._stored(text)) is not None}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            found |= self._write(missing)
        return [found[text] for text in texts]

    def prepare(self, texts: Iterable[str], console: Console, start: float = 0) -> None:
        """Read ahead in large batches, which is many times faster, and then let go of the model.

        Ranks that share a disk each `start` at another share of the batches, and find the rest done.
        """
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
            console.print(f"Reading {sum(map(len, batches)):,} new instructions with {self._name}, once.")
            first = int(start * len(batches))
            for batch in track(
                batches[first:] + batches[:first], "Reading", console=console, disable=not console.is_terminal
            ):
                self.plans(batch)
        vars(self).pop("_writer", None)

    @cached_property
    def _writer(self) -> plan_writer.PlanWriter:
        if digest_of(self._name, "policy.reader", self._preprocessing) != self._digest:
            raise InputError(
                f"the files of policy.reader={self._name} have changed since the policy was loaded. Put back "
                "those that it was trained with."
            )
        return plan_writer.PlanWriter(*self._arguments)

    def _key(self, text: str) -> bytes:
        return hashlib.sha256(repr((self._premises, text)).encode()).digest()

    def _stored(self, text: str) -> Plan | None:
        if text in self._unsaved or self._store is None:
            return self._unsaved.get(text)
        try:
            row = self._store.execute("SELECT plan FROM plans WHERE key = ?", [self._key(text)]).fetchone()
            return None if row is None else np.frombuffer(row[0], "<f4").reshape(-1, self._skills)
        except (sqlite3.Error, ValueError, TypeError):
            return None

    def _write(self, texts: Sequence[str]) -> dict[str, Plan]:
        """A plan's last bits depend on its batch. The first one stored stands, so a resumed run is exact."""
        plans = dict(zip(texts, self._writer.write(texts), strict=True))
        if self._store is not None:
            rows = [(self._key(text), plan.astype("<f4").tobytes()) for text, plan in plans.items()]
            try:
                with self._store as store:
                    store.executemany("INSERT OR IGNORE INTO plans VALUES (?, ?)", rows)
                    store.execute(
                        "DELETE FROM plans WHERE rowid <= (SELECT max(rowid) FROM plans) - ?", [MOST_PLANS]
                    )
            except sqlite3.Error as error:
                if not self._unsaved:
                    _warn(error)
        for text in texts:
            if (stored := self._stored(text)) is None:
                self._unsaved[text] = plans[text]
            else:
                plans[text] = stored
        return plans


def _open_store(path: Path) -> sqlite3.Connection | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        store = sqlite3.connect(path, timeout=60, check_same_thread=False)
        store.execute("CREATE TABLE IF NOT EXISTS plans (key BLOB PRIMARY KEY, plan BLOB)")
    except (OSError, sqlite3.Error) as error:
        _warn(f"{path}: {error}")
        return None
    return store


def _warn(cause: object) -> None:
    _log.warning(
        "Warning: cannot keep the reader's plans on disk (%s), so they last for this run only.", cause
    )
