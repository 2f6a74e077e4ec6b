"""What the judge thinks of a step, from 0 to 1.

A prompt turns the step into a question, and the answer that speaks for the step. An endpoint's verdict is 1
if it gives that answer. A small model likes some answers whatever the task, so a local one's verdict is

    max(0, P(answer | question) - P(answer | the question with no real instruction))

It also takes a failed attempt for progress. So once a verb has been seen to change the hand, a step with that
verb which leaves the hand as it was gets 0, and the model is not asked.

Shapes: N steps.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from llarp.config.settings import JudgeSettings
from llarp.envs.protocol import Array
from llarp.models.lru import LRUCache
from llarp.training.judge.answers import EndpointAnswers, LocalAnswers
from llarp.training.judge.prompt import Asked, Case, Prompt

NO_INSTRUCTION = "Do something."
_CACHE_BYTES = 1 << 28
"""As the cache counts them. That is 260,000 answers, and 3 MB of a checkpoint."""


class Verdicts:
    def __init__(self, settings: JudgeSettings, device: str, precision: str) -> None:
        self._is_local = not settings.endpoint
        self._prompt = Prompt(settings.prompt or ("next_step" if self._is_local else "yes_no"))
        self._answers = (
            LocalAnswers(str(settings.model), device, precision)
            if self._is_local
            else EndpointAnswers(settings)
        )
        self._cache: LRUCache[np.float32] = LRUCache(_CACHE_BYTES)
        self.hand_verbs: set[str] = set()
        """Those that have been seen to change the hand."""
        self.questions = 0
        """How many have been put to the model."""

    def of(self, cases: Sequence[Case]) -> Array:
        self.hand_verbs |= {case.step.verb for case in cases if case.step.changed_hand}
        is_judged_N = np.array([not case.step.has_failed(self.hand_verbs) for case in cases], bool)
        verdict_N = np.zeros(len(cases))
        verdict_N[is_judged_N] = self.of_the_model(list(compress(cases, is_judged_N)))
        return verdict_N

    def of_the_model(self, cases: Sequence[Case]) -> Array:
        if not self._is_local:
            return self.probabilities(cases)
        without_instruction = [case._replace(instruction=NO_INSTRUCTION) for case in cases]
        own_N, usual_N = self.probabilities([*cases, *without_instruction]).reshape(2, len(cases))
        gain_N: Array = own_N - usual_N
        return gain_N.clip(0)

    def probabilities(self, cases: Sequence[Case]) -> Array:
        """Of each one's answer."""
        asked = list(map(self._prompt.asked, cases))

        def ask(missing: list[int]) -> list[np.float32]:
            self.questions += len(missing)
            return list(map(np.float32, self._answers.probabilities([asked[index] for index in missing])))

        return np.array(self._cache.fetch(list(map(self._digest, asked)), ask), np.float64)

    def snapshot(self) -> dict[str, Tensor]:
        """An answer's last bits depend on the batch that it came in, so an exact resume needs the cache."""
        cached = dict(self._cache.items())
        return {
            "digests": torch.tensor(list(cached), dtype=torch.int64),
            "probabilities": torch.from_numpy(np.array(list(cached.values()), np.float32)),
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        pairs = zip(tensors["digests"].tolist(), tensors["probabilities"].numpy(), strict=True)
        self._cache.replace(dict(pairs))

    def _digest(self, asked: Asked) -> int:
        # A run may move to an endpoint as it resumes, whose answers are of another kind.
        digest = hashlib.blake2b(json.dumps([self._is_local, *asked]).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)
