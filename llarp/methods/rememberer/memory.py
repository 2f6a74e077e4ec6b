"""The experience memory: records in SQLite, their n-step update, and retrieval by similarity."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llarp.methods.rememberer.settings import MemorySettings
from llarp.methods.sentences import Embed
from llarp_base.errors import InputError, RunError, blame

FILE = "memory.sqlite"
FORMAT_VERSION = 1
_TABLES = f"""
BEGIN;
CREATE TABLE records (task TEXT, observation TEXT, facts TEXT, history TEXT, PRIMARY KEY (task, observation));
CREATE TABLE skills (task TEXT, observation TEXT, skill TEXT, q REAL, visits INTEGER, reward_sum REAL);
CREATE TABLE episodes (name TEXT PRIMARY KEY, success INTEGER, steps INTEGER);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Situation(NamedTuple):
    task: str
    observation: str
    facts: frozenset[str]
    history: tuple[str, ...]
    """Each skill so far, with its feedback."""
    offers: tuple[int, ...] = ()
    """The skills that would change something. A record does not keep them."""

    @property
    def stage(self) -> frozenset[str]:
        """Whether the hand is empty, and the last skill's verb. It stands for the paper's type of page."""
        hand = "hand empty" if "holding nothing" in self.facts else "hand full"
        return frozenset([hand, self.history[-1].split()[0] if self.history else "start"])


class Step(NamedTuple):
    situation: Situation
    skill: str
    reward: float


class Value(NamedTuple):
    q: float = 0.0
    visits: int = 0
    reward_sum: float = 0.0


@dataclass
class Record:
    situation: Situation
    """With the shortest history that has reached it."""
    values: dict[str, Value] = field(default_factory=dict)

    @property
    def visits(self) -> int:
        return sum(value.visits for value in self.values.values())

    @property
    def best(self) -> str:
        return max(self.values, key=lambda skill: self.values[skill].q)


class Memory:
    def __init__(self, settings: MemorySettings, embed: Embed, records: Sequence[Record] = ()) -> None:
        self._settings = settings
        self._embed = embed
        self.records = {record.situation[:2]: record for record in records}

    def nearest(self, situation: Situation, count: int) -> list[Record]:
        """The most similar first. Ties go to the one with more visits."""
        records = list(self.records.values())
        likeness = self.similarities([situation], [record.situation for record in records])[0].round(6)
        order = sorted(range(len(records)), key=lambda n: (-likeness[n], -records[n].visits))
        return [records[n] for n in order[:count]]

    def recalled(self, situation: Situation, count: int) -> list[Record]:
        """The nearest, but those whose best skill is worth less than `least_value` come last."""
        least = self._settings.least_value
        records = self.nearest(situation, len(self.records))
        records.sort(key=lambda record: least is not None and record.values[record.best].q < least)
        if self._settings.distinct:
            by_skill: dict[str, Record] = {}
            records = [record for record in records if by_skill.setdefault(record.best, record) is record]
        return records[:count]

    def similarities(self, some: Sequence[Situation], others: Sequence[Situation]) -> NDArray[Any]:
        """Half the cosine of their tasks, and half the Jaccard overlap of their facts, or of their stages."""
        sets = [s.stage if self._settings.likeness == "stage" else s.facts for s in (*some, *others)]
        known = sorted(frozenset().union(*sets))
        mine, theirs = np.split(
            np.array([[item in its for item in known] for its in sets], float), [len(some)]
        )
        shared = mine @ theirs.T
        jaccard = shared / (mine.sum(axis=1)[:, None] + theirs.sum(axis=1) - shared)
        cosine = self._embed([s.task for s in some]) @ self._embed([s.task for s in others]).T
        return np.asarray((cosine + jaccard) / 2)

    def learn(self, episode: Sequence[Step]) -> None:
        targets = [self._target(episode[start:]) for start in range(len(episode))]
        for (situation, skill, reward), target in zip(episode, targets, strict=True):
            situation = situation._replace(offers=())
            record = self.records.setdefault(situation[:2], Record(situation))
            record.situation = min(record.situation, situation, key=lambda reached: len(reached.history))
            q, visits, reward_sum = record.values.get(skill, Value())
            record.values[skill] = Value(q + (target - q) / (visits + 1), visits + 1, reward_sum + reward)
            if len(values := record.values) > self._settings.skills:
                del values[min(values, key=lambda name: values[name].reward_sum / values[name].visits)]
        while len(self.records) > self._settings.keys:
            self._forget_one()

    def _target(self, rest: Sequence[Step]) -> float:
        gamma = self._settings.gamma
        n = self._settings.n_steps or len(rest)
        rewards = sum(gamma**i * step.reward for i, step in enumerate(rest[:n]))
        if n >= len(rest) or not self.records:
            return rewards
        successor = self.records.get(rest[n].situation[:2]) or self.nearest(rest[n].situation, 1)[0]
        return rewards + gamma**n * successor.values[successor.best].q

    def _forget_one(self) -> None:
        """Of the two most similar records, the less visited."""
        records = list(self.records.values())
        likeness = self.similarities(*[[record.situation for record in records]] * 2)
        np.fill_diagonal(likeness, -np.inf)
        pair = [records[n] for n in divmod(int(likeness.argmax()), len(records))]
        del self.records[min(pair, key=lambda record: record.visits).situation[:2]]


class Store:
    """A memory on disk. An episode and what was learned from it are one transaction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reporting():
            self._db = sqlite3.connect(path, timeout=60)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if not (version or self._db.execute("SELECT 1 FROM sqlite_master").fetchone()):
                self._db.executescript(_TABLES)
            elif version != FORMAT_VERSION:
                raise InputError(
                    f"{path} is no memory of format version {FORMAT_VERSION}, which this release reads."
                )

    def read(self) -> tuple[list[Record], dict[str, tuple[bool, int]]]:
        """The records, and by name the success and steps of each episode that they were learned from."""
        with self._reporting(), self._db:
            self._db.execute("BEGIN")
            rows, skills, episodes = (
                self._db.execute(f"SELECT * FROM {table} ORDER BY rowid").fetchall()
                for table in ("records", "skills", "episodes")
            )
        with blame(str(self._path)):
            records = {
                (task, seen): Record(
                    Situation(task, seen, frozenset(json.loads(facts)), tuple(json.loads(history)))
                )
                for task, seen, facts, history in rows
            }
            for task, seen, skill, *value in skills:
                records[task, seen].values[skill] = Value(*value)
            return [r for r in records.values() if r.values], {
                name: (bool(won), n) for name, won, n in episodes
            }

    def write(self, memory: Memory, episode: str, success: bool, steps: int) -> None:
        with self._reporting(), self._db as db:
            db.execute("INSERT INTO episodes VALUES (?, ?, ?)", (episode, success, steps))
            db.execute("DELETE FROM records")
            db.execute("DELETE FROM skills")
            for key, record in memory.records.items():
                lists = json.dumps(sorted(record.situation.facts)), json.dumps(record.situation.history)
                db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", (*key, *lists))
                rows = [(*key, skill, *value) for skill, value in record.values.items()]
                db.executemany("INSERT INTO skills VALUES (?, ?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise RunError(f"cannot use {self._path}: {error}. What was saved before is intact.") from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self._path} is damaged, or is no memory: {error}.") from error
