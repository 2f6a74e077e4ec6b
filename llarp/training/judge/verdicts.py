"""What the judge thinks of a step, from 0 to 1.

A prompt turns the step into a question, and the answer that speaks for the step. An endpoint's verdict is 1
if it gives that answer. A small model likes some answers whatever the task, so a local one's verdict is the
share of the answer's probability that is owed to the instruction:

    verdict = max(0, 1 - (P(answer | question with no real instruction) + 0.01) / P(answer | question))

Shapes: N steps.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llarp.config.settings import JudgeSettings
from llarp.envs.protocol import Array
from llarp.evaluation.chat.prompts import Templates
from llarp.models.lru import LRUCache
from llarp.training.judge.answers import Asked, EndpointAnswers, LocalAnswers
from llarp_base.errors import InputError
from llarp_base.storage import user_path

PROMPTS = {path.stem: path for path in Path(__file__).with_name("prompts").glob("*.yaml")}
NO_INSTRUCTION = "Do something."
_LEAST_PROBABILITY = 0.01
"""An answer that stays below this earns nothing, however much the instruction has raised it."""
_CACHE_BYTES = 1 << 28
"""As the cache counts them. That is 260,000 answers, and 3 MB of a checkpoint."""


class Step(NamedTuple):
    verb: str
    argument: str
    hand: str
    """`empty`, `fills`, `full` or `empties`."""

    @classmethod
    def of(cls, verb: str, argument: str, held_before: bool, holds_after: bool) -> "Step":
        if not argument:
            # A skill that is one text, such as `open red door`.
            verb, _, argument = verb.partition(" ")
        return cls(verb, argument, (("empty", "fills"), ("empties", "full"))[held_before][holds_after])

    @property
    def skill(self) -> str:
        return f"{self.verb} {self.argument}".strip()


class Case(NamedTuple):
    """All that the judge is told. The policy knows all of it too."""

    instruction: str
    earlier: Sequence[Step]
    step: Step


class Prompt:
    def __init__(self, name: str) -> None:
        self._name = name
        self._templates = Templates(PROMPTS.get(name) or user_path(name), ("question", "answer"))
        # A mistake should show before the run begins.
        step = Step("grab", "towel", "fills")
        self.asked(Case(NO_INSTRUCTION, [step], step))

    def asked(self, case: Case) -> Asked:
        changes = [step for step in case.earlier if step.hand in ("fills", "empties")]
        given = case._asdict() | {"changes": changes}
        asked = Asked(*(self._templates.render(key, given).strip() for key in Asked._fields))
        if not all(re.search(r"\w", text) for text in asked):
            raise InputError(f"{self._name} must give both the question and the answer at least one word.")
        return asked


class Verdicts:
    def __init__(self, settings: JudgeSettings, device: str, precision: str) -> None:
        self._is_local = not settings.endpoint
        self.prompt = Prompt(settings.prompt or ("next_step" if self._is_local else "yes_no"))
        self.answers = (
            LocalAnswers(str(settings.model), device, precision)
            if self._is_local
            else EndpointAnswers(settings)
        )
        self._cache: LRUCache[np.float32] = LRUCache(_CACHE_BYTES)
        self.questions = 0
        """How many have been put to the model."""

    def of(self, cases: Sequence[Case]) -> Array:
        if not self._is_local:
            return self.probabilities(cases)
        without_instruction = [case._replace(instruction=NO_INSTRUCTION) for case in cases]
        probabilities = self.probabilities([*cases, *without_instruction])
        own_N, usual_N = probabilities.reshape(2, -1)
        bar_N = usual_N + _LEAST_PROBABILITY
        return 1 - bar_N / np.maximum(own_N, bar_N)

    def probabilities(self, cases: Sequence[Case]) -> Array:
        """Of each one's answer."""
        asked = list(map(self.prompt.asked, cases))

        def ask(missing: list[int]) -> list[np.float32]:
            self.questions += len(missing)
            return list(map(np.float32, self.answers.probabilities([asked[index] for index in missing])))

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
