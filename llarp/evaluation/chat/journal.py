"""Keeps each reply as it arrives, so that an evaluation which dies asks for none of them again.

The same command plays the episodes again from their starts, and so puts the same questions.
"""

import dataclasses
import hashlib
import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from llarp.config import schema
from llarp.config.settings import EvalSettings
from llarp.evaluation.chat.protocol import Chat, Exchange, Question
from llarp.evaluation.folder import EVALUATIONS
from llarp_base import storage

_MAY_CHANGE = {"agent.reply_tokens", "agent.timeout", "agent.retries", "num_envs", "rank_timeout"}
_MAY_CHANGE |= {"out", "gif_episodes", "report_frames", "video"}
_log = logging.getLogger(__name__)


class Journal:
    def __init__(self, settings: EvalSettings, rank: int, chat: Chat) -> None:
        self.chat = chat
        # What a reply depends on beside its question, and what tells two evaluations apart.
        asked = {key: value for key, value in schema.values(settings).items() if key not in _MAY_CHANGE}
        name = hashlib.sha256(json.dumps([asked, chat.about]).encode()).hexdigest()[:16]
        folder = storage.user_path(settings.out or EVALUATIONS)
        self._path = folder / f"replies-{name}-{rank}.jsonl"
        self._of_all_ranks = partial(folder.glob, f"replies-{name}-*.jsonl")
        self._lock = threading.Lock()
        self._times_asked: Counter[str] = Counter()
        self._kept: dict[str, Exchange] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            # The last line may have been cut short.
            with suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                exchange = Exchange(**entry["exchange"])
                if not exchange.cut_off or entry["limit"] == chat.reply_tokens:
                    self._kept[entry["question"]] = exchange
        if self._kept:
            _log.warning(
                "Going on with the %s replies in %s. Delete it to ask anew.", len(self._kept), self._path
            )

    def exchanges(self, questions: Sequence[Question]) -> list[Exchange]:
        keys = list(map(self._key, questions))
        for key in keys:
            if key in self._kept:
                self.chat.recall(self._kept[key])
        new = [number for number, key in enumerate(keys) if key not in self._kept]
        self.chat.answer([questions[n] for n in new], lambda place, its: self._keep(keys[new[place]], its))
        return [self._kept.pop(key) for key in keys]

    def remove(self) -> None:
        """Those of all ranks, once the results have their replies."""
        for path in self._of_all_ranks():
            path.unlink(missing_ok=True)

    def _key(self, question: Question) -> str:
        """Two episodes may put one question, and a model that samples may answer them differently."""
        digest = hashlib.sha256(json.dumps(question.messages).encode())
        for frame in question.frames:
            digest.update(frame.tobytes())
        self._times_asked[digest.hexdigest()] += 1
        return f"{digest.hexdigest()}-{self._times_asked[digest.hexdigest()]}"

    def _keep(self, key: str, exchange: Exchange) -> None:
        entry = {"question": key, "limit": self.chat.reply_tokens, "exchange": dataclasses.asdict(exchange)}
        with self._lock, storage.writing(self._path):
            self._kept[key] = exchange
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                # On a line of its own, even after one that was cut short.
                file.write(f"\n{json.dumps(entry)}")
                file.flush()
                os.fsync(file.fileno())
