"""While the hand is full, the language model's text goes on with what filled it.

Reading that text at each step would cost a pass through the early layers. So it is read with the instruction,
for the few arguments that the model finds likeliest there. Any other leaves the text as it was.
Shapes: N steps, B instructions, K of their texts, A skills, G distinct arguments, D model width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from language_rearrangement.errors import InputError
from llarp.policy.extension import Extension
from llarp.policy.spans import Spans

_SLOT, _LIKELIEST = "{argument}", 4


class Narration(Extension):
    """Writes `entry` ND, the residual stream that each step starts from, and `held`: a row of G, or -1."""

    argument_A: Tensor

    def __init__(self, policy: Any) -> None:
        super().__init__()
        text, language = policy.settings.narration, policy.language
        if text.count(_SLOT) != 1:
            raise InputError(f"policy.narration must hold {_SLOT} once, and {text!r} does not.")
        arguments = list(dict.fromkeys(argument for _, argument in policy.skills))
        encode = language.tokeniser.encode_after_word
        self._first_tokens = [(encode(f" {argument}") or [0])[0] for argument in arguments]
        self._texts = [encode(f" {text.replace(_SLOT, argument)}") or [0] for argument in arguments]
        self._logits = language.logits
        argument_A = torch.tensor([arguments.index(argument) for _, argument in policy.skills])
        self.register_buffer("argument_A", argument_A, persistent=False)
        language.endings = self.endings

    def endings(self, last_BD: Tensor) -> list[dict[int, Sequence[int]]]:
        """The tokens that each prompt may go on with, by argument, given its last hidden state."""
        said_BG = self._logits(last_BD, self._first_tokens)
        likeliest = said_BG.topk(min(_LIKELIEST, len(self._texts))).indices.tolist()
        return [{argument: self._texts[argument] for argument in row} for row in likeliest]

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        steps = spans.steps
        held_N = torch.full_like(steps["previous_skill"], -1)
        if spans.start_B.any():
            before = spans.preceding
            filled_N = self.argument_A[steps["previous_skill"]]
            is_full_N = steps["holding"] & (steps["previous_skill"] >= 0)
            held_N = torch.where(is_full_N, torch.where(before["holding"], before["held"], filled_N), held_N)
        pairs = zip(spans.instructions, held_N.tolist(), strict=True)
        return {"held": held_N, "entry": torch.stack([one.entries.get(n, one.entry_D) for one, n in pairs])}
