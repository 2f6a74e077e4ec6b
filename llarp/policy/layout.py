"""Which tokens stand in the sequence for each step.

    plain           ▢ ▢ ▢                                 a step is its soft tokens alone
    with words      You see a door.⏎ ▢ open door⏎ ▢ …     its text, its soft tokens, and then its answer

`policy.step_prompt` gives what is seen, and `policy.words` what is answered. The soft tokens ▢ are those of
`LLaRP.embed`. A step is decided at the last token that is seen.

Shapes: N tokens, C soft ones among them, D model width.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llarp.common.devices import to_device
from llarp.envs.protocol import Array
from llarp.models.attention import Integers
from llarp.models.settings import FRAME, SKILL, TEXT
from llarp.policy.decoders.settings import REASONING
from llarp.policy.language import Language
from llarp.policy.spelling import Fork, Spellings, Tokens, Way
from llarp_base.errors import InputError

SOFT = -1
"""Stands for a soft token among words."""
_KEPT_LISTS = 16
_KEPT_NAMES = 1 << 14


class Choice(NamedTuple):
    """A place in a step's answer at which the model chooses a token."""

    step: int
    offset: int
    """How many tokens of the answer come before it."""
    fork: Fork | None
    """None while it reasons."""
    taken: int | None
    """The fork's branch, or the free token. None if every skill is scored."""


@dataclass
class Line:
    """The words of one step."""

    seen: list[int]
    length: int
    """Its tokens with those of its answer. Until a skill is taken, that is the longest one."""
    spellings: Spellings | None = None
    """Of the skills on offer, if they are spelled, until one is taken. They can be thousands."""
    reasoning: list[int] = field(default_factory=list)
    taken: Way | None = None
    offers: Sequence[str | None] = ()
    """The names that were on offer, once a skill is taken, if the layout `keeps_offers`."""
    choices: Sequence[tuple[int, Fork | None, int]] = ()
    """Those that its answer has made, each as a `Choice` without its step."""
    unnamed_A: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    """For the words decoder's `copy_bonus`: see `Layout.unnamed`."""

    @property
    def offered(self) -> Spellings:
        assert self.spellings, "its skill has been taken"
        return self.spellings

    @property
    def is_allowed_A(self) -> Array:
        return (self.taken or self.offered).is_allowed_A


class Templates(NamedTuple):
    step: str
    answer: str
    reasoning: str | None = None
    reasoning_tokens: int = 0
    start_word: str | None = None


class Layout:
    def __init__(
        self,
        templates: Templates,
        language: Language,
        names: Sequence[str] | None,
        soft_tokens: int,
        grid_side: int | None = None,
    ) -> None:
        """`names` are the skills', if they are spelled. With `grid_side`, frames have Qwen-VL's positions."""
        self.soft_tokens = soft_tokens
        self.is_plain = templates.step == FRAME and names is None and grid_side is None
        self.spells = names is not None
        self.keeps_offers = False
        self._language = language
        self.names = tuple(names or ())
        self._grid_side = grid_side
        self._encode = language.tokeniser.encode_within
        self._soft = [SOFT] * (soft_tokens // templates.step.count(FRAME))
        pieces = re.split(f"({re.escape(FRAME)}|{re.escape(TEXT)})", templates.step)
        self._step: list[list[int] | None] = [self._piece(piece) for piece in pieces if piece]
        self.shows_text = TEXT in pieces
        self._start_word = self._encode(templates.start_word or "")
        if templates.start_word and len(self._start_word) != 1:
            raise InputError(f"policy.start_word must be one token, and {templates.start_word!r} is not.")

        lead, _, ending = templates.answer.partition(SKILL)
        # A space belongs to the token that follows it.
        self._space = lead.removeprefix(lead.rstrip(" "))
        opening, _, closing = (templates.reasoning or "").partition(REASONING)
        self.before_reasoning = self._marked(opening)
        self.after_reasoning = self._marked(closing + lead.rstrip(" "))
        self._most_before_skill = (
            len(self.before_reasoning + self.after_reasoning) + templates.reasoning_tokens
        )
        # Without an ending, "nav fridge" could not be told from the start of "nav fridge handle".
        self._ending = self._marked(ending) or [0] * self.spells
        self._spelled = lru_cache(_KEPT_NAMES)(self._spell)
        self._spellings = lru_cache(_KEPT_LISTS)(self._spell_all)
        self._own_spellings = self._spellings(self.names) if names else None

    def start_word(self) -> Tensor | None:
        """1D: what a step's soft tokens are before any training, if that is a word."""
        return self._language.backbone.embed(self._start_word).float() if self._start_word else None

    def line(self, text: str = "", offered: Sequence[str | None] | None = None) -> Line:
        """`offered` has the skills' names, with None for a forbidden one. By default they are its own."""
        of_text = self._encode(text) if text else []
        seen = [token for piece in self._step for token in (of_text if piece is None else piece)]
        return self._offering(seen, offered)

    def unnamed(self, line: Line, instruction: str) -> Integers:
        """A: how many of each offered skill's tokens, past its first, the instruction lacks."""
        words = self._language.tokeniser.encode_after_word(f" {instruction} {instruction.lower()}")
        named = {*words, *self._ending}
        return np.array([sum(token not in named for token in (its or ())[1:]) for its in line.offered.tokens])

    def take(self, line: Line, skill: int) -> None:
        if line.spellings:
            line.taken = line.spellings.way(skill)
            line.offers = line.spellings.names if self.keeps_offers else ()
            line.spellings = None
            line.length = len(line.seen) + len(self.answer(line))
            free = enumerate(line.reasoning, len(self.before_reasoning))
            start = len(self.before_skill(line))
            line.choices = [
                *((offset, None, token) for offset, token in free),
                *((start + len(fork.beginning), fork, fork.branch_of(skill)) for fork in line.taken.forks),
            ]

    def record(self, line: Line) -> dict[str, Any]:
        """For a checkpoint. No earlier step is learned from again, so it offers only what was taken."""
        record: dict[str, Any] = {"seen": line.seen, "reasoning": line.reasoning}
        if line.taken:
            return record | {"offered": [line.taken.name], "skill": 0}
        return record | {"offered": line.spellings and line.spellings.names, "skill": None}

    def restored(self, record: Mapping[str, Any]) -> Line:
        line = self._offering(record["seen"], record["offered"])
        line.reasoning = record["reasoning"]
        if record["skill"] is not None:
            self.take(line, record["skill"])
        return line

    def before_skill(self, line: Line) -> list[int]:
        """The answer up to the skill. Reasoning that came to an end has begun what follows it."""
        has_ended = bool(line.reasoning) and line.reasoning[-1:] == self.after_reasoning[:1]
        return self.before_reasoning + line.reasoning + self.after_reasoning[has_ended:]

    def answer(self, line: Line) -> list[int]:
        if not self.spells:
            return self._ending
        if line.taken is None:
            return []
        # Someone else may have taken a forbidden skill, which has no spelling.
        return [*self.before_skill(line), *(line.taken.tokens or self._ending)]

    def tokens(self, lines: Sequence[Line]) -> list[int]:
        """Up to where the last is decided."""
        answered = [token for line in lines[:-1] for token in line.seen + self.answer(line)]
        return answered + lines[-1].seen

    def packed(
        self, episodes: Sequence[Sequence[Line]], openings: Sequence[list[int]]
    ) -> tuple[list[list[int]], list[int]]:
        """Each episode's tokens after its opening, and where among them all each step is decided."""
        rows = []
        decided_at = []
        packed = 0
        for lines, opening in zip(episodes, openings, strict=True):
            tokens = list(opening)
            for step, line in enumerate(lines):
                tokens += line.seen
                decided_at.append(packed + len(tokens) - 1)
                tokens += self.answer(line) if step < len(lines) - 1 else self._to_last_fork(line)
            rows.append(tokens)
            packed += len(tokens)
        return rows, decided_at

    def embedded(self, rows: Sequence[Sequence[int]], soft_CD: Tensor | None = None) -> Tensor:
        """ND, with the rows end to end."""
        token_N = np.concatenate([np.array(row, np.int64) for row in rows])
        words_ND = self._language.backbone.embed(token_N.clip(0)).float()
        if soft_CD is None:
            return words_ND
        return words_ND.index_copy(0, to_device(np.flatnonzero(token_N == SOFT), words_ND.device), soft_CD)

    def shifts(self, rows: Sequence[Sequence[int]], steps_before: Sequence[int]) -> Integers | None:
        """3N: how far each token's time, height and width are from its place in the sequence.

        In Qwen-VL, a frame's token in row i and column j is at (p, p + i, p + j), where p is the frame's
        start. The text then goes on at p + side.
        """
        side = self._grid_side
        if side is None:
            return None
        shifts = []
        for tokens, steps in zip(rows, steps_before, strict=True):
            is_soft_N = np.array(tokens) == SOFT
            soft_before_N = steps * self.soft_tokens + np.cumsum(is_soft_N) - is_soft_N
            frames_N, place_N = np.divmod(soft_before_N, side**2)
            within_3N = np.stack([0 * place_N, *np.divmod(place_N, side)]) - place_N
            shifts.append(frames_N * (side - side**2) + within_3N)
        return np.concatenate(shifts, axis=1)

    def _to_last_fork(self, line: Line) -> list[int]:
        """As much of its answer as any choice depends on."""
        if line.taken is None:
            return []
        forks = line.taken.forks
        return [*self.before_skill(line), *(forks[-1].beginning if forks else ())]

    def _offering(self, seen: list[int], offered: Sequence[str | None] | None) -> Line:
        spellings = self._own_spellings if offered is None else self._spellings(tuple(offered))
        of_answer = self._most_before_skill + spellings.longest if spellings else len(self._ending)
        return Line(seen, len(seen) + of_answer, spellings)

    def _piece(self, piece: str) -> list[int] | None:
        """None stands for the step's text."""
        if piece == TEXT:
            return None
        return self._soft if piece == FRAME else self._marked(piece)

    def _marked(self, text: str) -> list[int]:
        return self._encode(text, True) if text else []

    def _spell(self, name: str) -> Tokens:
        return (*self._encode(self._space + name), *self._ending)

    def _spell_all(self, names: tuple[str | None, ...]) -> Spellings:
        tokens = [None if name is None else self._spelled(name) for name in names]
        for first, second in pairwise(sorted(filter(None, tokens))):
            if second[: len(first)] == first:
                one, other, *_ = (n for n, its in zip(names, tokens, strict=True) if its in (first, second))
                raise InputError(
                    f"policy.head=words cannot tell {one!r:.80} from {other!r:.80} in this model's tokens. "
                    "Give the actions distinct names of one line each."
                )
        return Spellings(names, tokens)
