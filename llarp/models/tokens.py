"""Text to tokens. A model reads what its own tokenizer gives for the whole text:

    start tokens, preamble, prompt around the instruction, end tokens

Markers such as <|im_start|> are special tokens in the preamble and the prompt. In what fills their slots,
which comes from an environment or its user, they are plain text.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from llarp.models.random_weights import hashed_words
from llarp.models.settings import LanguageSettings
from llarp_base.errors import InputError

INSTRUCTION = "{instruction}"
_PROBES = "Move the apple to a sofa.", "go", "1", ""


class Tokeniser(NamedTuple):
    encode: Callable[[str], list[int]]
    """Plain text to tokens, with no special ones."""
    encode_marked: Callable[[str], list[int]]
    """Likewise, but a marker in the text becomes its token."""
    markers: Mapping[str, int]
    start: list[int]
    """What the tokenizer puts before a text."""
    end: list[int]
    """What it puts after one. A text that the model is to continue has not ended."""
    empty: list[int]
    """Stands for a text of no tokens, as in transformers' `generate`."""
    embeddings: int
    """How many tokens the model has an embedding for."""
    decode: Callable[[list[int]], str]

    def encode_after_word(self, text: str) -> list[int]:
        """As `text` is split inside a sentence, which some tokenisers do differently from a start."""
        return self.encode(f"the{text}")[len(self.encode("the")) :]

    def encode_within(self, text: str, is_marked: bool = False) -> list[int]:
        """As `text` is split after a word if it begins with a space, and else on a new line."""
        encode = self.encode_marked if is_marked else self.encode
        before = "the" if text[:1].isspace() else "\n"
        known = encode(before)
        tokens = encode(before + text)
        return tokens[len(known) :] if tokens[: len(known)] == known else encode(text)


def random_tokeniser(config: Any) -> Tokeniser:
    encode = partial(hashed_words, vocabulary=config.vocab_size)

    def decode(tokens: list[int]) -> str:
        return " ".join(map(str, tokens))

    return Tokeniser(encode, encode, {}, [0], [], [0], config.vocab_size, decode)


def plain_tokeniser(tokenizer: Any, model: Any) -> Tokeniser:
    """It adds no special token, and reads none."""
    encode = partial(_encode, tokenizer, is_plain=True)
    empty = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    embeddings = len(model.get_input_embeddings().weight)
    return Tokeniser(encode, encode, {}, [], [], empty, embeddings, tokenizer.decode)


def tokeniser_of(tokenizer: Any, model: Any) -> Tokeniser:
    probe = tokenizer(_PROBES[0], return_special_tokens_mask=True)
    tokens = list(probe["input_ids"])
    is_added = probe["special_tokens_mask"]
    start = tokens[: len(list(takewhile(bool, is_added)))]
    end = tokens[len(tokens) - (sum(is_added) - len(start)) :]
    markers = {token.content: n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    marked = partial(_encode, tokenizer, is_plain=False)
    return plain_tokeniser(tokenizer, model)._replace(
        encode_marked=marked, markers=markers, start=start, end=end
    )


def _encode(tokenizer: Any, text: str, *, is_plain: bool) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, split_special_tokens=is_plain)["input_ids"])


class Prompt:
    """`policy.preamble` and `policy.prompt`, as the tokens that all instructions share and each one's own."""

    def __init__(self, tokeniser: Tokeniser, settings: LanguageSettings) -> None:
        self.shared: list[int] = []
        self._tokeniser = tokeniser
        self._prompt = settings.prompt
        self._preamble: list[str] = []
        self._preamble_tokens = tokeniser.start
        longest_first = sorted(tokeniser.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._check_markers(settings)

    def begin_with(self, preamble: str, slots: Mapping[str, str]) -> None:
        self._preamble = self._filled(preamble, slots)
        self._preamble_tokens = self._tokeniser.start + self._encode(self._preamble)
        self.shared = self._preamble_tokens
        # The preamble's last characters may share a token with what follows, as a space does with a word.
        for probe in _PROBES:
            self.shared = self.shared[: common_start(self.shared, self._joined(probe))]

    def tokens(self, instruction: str) -> list[int]:
        """Those after `shared`."""
        tokens = self._joined(instruction)
        if tokens[: len(self.shared)] != self.shared:
            tokens = self._apart(instruction)
        tokens = (tokens + self._tokeniser.end) or self._tokeniser.empty
        return tokens[len(self.shared) :]

    def _joined(self, instruction: str) -> list[int]:
        *before, last = self._preamble or [""]
        first, *after = self._filled(self._prompt, {INSTRUCTION: instruction})
        return self._tokeniser.start + self._encode([*before, last + first, *after])

    def _apart(self, instruction: str) -> list[int]:
        return self._preamble_tokens + self._encode(self._filled(self._prompt, {INSTRUCTION: instruction}))

    def _filled(self, template: str, slots: Mapping[str, str]) -> list[str]:
        """Plain text and the template's markers in turn. The first and the last are text."""
        pieces = self._marker.split(template)
        for slot, text in slots.items():
            pieces = [piece.replace(slot, text) for piece in pieces]
        return pieces

    def _encode(self, pieces: list[str]) -> list[int]:
        tokeniser = self._tokeniser
        if len(pieces) == 1:
            return tokeniser.encode(pieces[0])
        if all(tokeniser.encode_marked(text) == tokeniser.encode(text) for text in pieces[::2]):
            return tokeniser.encode_marked("".join(pieces))
        # The text spells a marker out, so the tokenizer cannot be given all of it at once.
        tokens = tokeniser.encode(pieces[0])
        for marker, text in zip(pieces[1::2], pieces[2::2], strict=True):
            tokens += [tokeniser.markers[marker], *tokeniser.encode(text)]
        return tokens

    def _check_markers(self, settings: LanguageSettings) -> None:
        tokeniser = self._tokeniser
        text = (settings.preamble or "") + settings.prompt
        for marker in self._marker.findall(text):
            token = tokeniser.markers[marker]
            setting = "policy.prompt" if marker in settings.prompt else "policy.preamble"
            if token >= tokeniser.embeddings:
                raise InputError(
                    f"{setting} has the special token {marker}, and the model has no embedding for it. "
                    "Leave it out."
                )
            repeats_start = text.startswith(marker) and token in tokeniser.start[-1:]
            repeats_end = text.endswith(marker) and token in tokeniser.end[:1]
            if repeats_start or repeats_end:
                raise InputError(
                    f"the tokenizer itself puts the special token {marker} at the text's "
                    f"{'start' if repeats_start else 'end'}, so the model would read it twice. Leave it out "
                    "there, in policy.preamble or policy.prompt."
                )


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens both begin with."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
