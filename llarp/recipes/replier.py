"""The reply: the language model spells out its own answer to an instruction, once, before any step.

    prompt                      Person: Swap the cup on the sofa with the pear in the sink. Robot: Bring the
    policy.reply.held_line      cup to the                  policy.reply.empty_line      cup from the
    policy.reply.next_line      sink, the
    policy.reply.held_line      pear to the                 policy.reply.empty_line      pear from the

Each line's {argument} is the likeliest of the skills' arguments at that point. An empty line is a side
branch, which the rest does not follow. The reply goes on to a next
line if the model gives a probability of at least `least_weight` to what follows that line's argument, which
here is the comma. So a reply has up to `most_lines` places at which the model names a thing, each with

    weight_1 = 1        weight_{k+1} = weight_k · P(the reply goes on)

It is read through all layers, and no gradient passes it.
Shapes: B instructions, R of them that go on, K lines, D model width, M names.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device, to_host
from llarp.models.attention import Integers, KVCache
from llarp.models.tokens import common_start
from llarp.policy.decoders.groups import log_softmax_within, numbered
from llarp.policy.decoders.naming import Naming
from llarp.policy.language import Language
from llarp.recipes.settings import ARGUMENT, ReplySettings


class Lines(NamedTuple):
    """Of one instruction. While it is written, each part has the batch's B before K."""

    naming_KD: Tensor
    """The hidden states from which the model named each thing."""
    log_weight_K: Tensor
    """Minus infinity past the reply's end."""
    name_K: Tensor
    """What it named, by its place in `names`, or -1."""
    empty_hidden_KD: Tensor
    """At the end of that name's empty line."""
    held_hidden_KD: Tensor
    """At the end of its held line."""
    held_entry_KD: Tensor
    """The residual stream there, at the layer where steps enter."""


class Replier:
    def __init__(self, settings: ReplySettings, names: Sequence[str], language: Language) -> None:
        self.settings = settings
        self._backbone = language.backbone
        self._entry = language.first_layer
        self._naming = Naming(language, names)
        self._same_first_token_M = numbered(self._naming.first_tokens).to(language.device)
        encode = language.tokeniser.encode_after_word
        before, _, after = settings.next_line.partition(ARGUMENT)
        self._held_lines = [encode(settings.held_line.replace(ARGUMENT, name)) or [0] for name in names]
        self._empty_lines = [encode(settings.empty_line.replace(ARGUMENT, name)) or [0] for name in names]
        lines = zip(self._held_lines, self._empty_lines, strict=True)
        self._in_common = [common_start(held[:-1], empty) for held, empty in lines]
        """How many first tokens of a held line are read only once, with its empty line."""
        self._endings = [encode(before + name) or [0] for name in names]
        self._going_on = encode(after) or [0]

    def __call__(self, cache: KVCache, hidden_BD: Tensor) -> Lines:
        """`cache` has the prompts' keys and values in all layers, and `hidden_BD` their last states."""
        instructions, width = hidden_BD.shape
        lines = self.settings.most_lines
        reply = Lines(
            naming_KD=hidden_BD.new_zeros(instructions, lines, width),
            log_weight_K=hidden_BD.new_full((instructions, lines), -torch.inf),
            name_K=hidden_BD.new_full((instructions, lines), -1, dtype=torch.int64),
            empty_hidden_KD=hidden_BD.new_zeros(instructions, lines, width),
            held_hidden_KD=hidden_BD.new_zeros(instructions, lines, width),
            held_entry_KD=hidden_BD.new_zeros(instructions, lines, width),
        )
        rows = np.arange(instructions)
        hidden_RD = hidden_BD
        log_weight_R = hidden_BD.new_zeros(instructions)
        for line in range(lines):
            row_R = to_device(rows, hidden_BD.device)
            name_R = self._likeliest(hidden_RD)
            reply.naming_KD[row_R, line] = hidden_RD
            reply.log_weight_K[row_R, line] = log_weight_R
            reply.name_K[row_R, line] = name_R

            names = to_host(name_R)
            before_branch = cache.lengths.copy()
            hidden_RD, _ = self._append(cache, rows, [self._empty_lines[name] for name in names])
            reply.empty_hidden_KD[row_R, line] = hidden_RD
            cache.lengths = before_branch
            cache.lengths[rows] += [self._in_common[name] for name in names]

            rests = [self._held_lines[name][self._in_common[name] :] for name in names]
            hidden_RD, entry_RD = self._append(cache, rows, rests, self._entry)
            reply.held_hidden_KD[row_R, line] = hidden_RD
            reply.held_entry_KD[row_R, line] = entry_RD
            if line == lines - 1:
                break

            names = to_host(self._likeliest(hidden_RD))
            hidden_RD, _ = self._append(cache, rows, [self._endings[name] for name in names])
            following_RV = self._backbone.logits(hidden_RD).log_softmax(dim=1)
            log_weight_R = log_weight_R + following_RV[:, self._going_on[0]]
            goes_on = np.flatnonzero(to_host(log_weight_R >= math.log(self.settings.least_weight)))
            if not len(goes_on):
                break
            rows = rows[goes_on]
            log_weight_R = log_weight_R[to_device(goes_on, hidden_BD.device)]
            hidden_RD, _ = self._append(cache, rows, [self._going_on] * len(rows))
        return reply

    def _likeliest(self, hidden_RD: Tensor) -> Tensor:
        first_RM, last_RM = self._naming(hidden_RD).unbind(1)
        return (first_RM + log_softmax_within(self._same_first_token_M, last_RM)).argmax(dim=1)

    def _append(
        self, cache: KVCache, rows: Integers, texts: list[list[int]], entry: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Returns each text's last hidden state, and its residual stream before the layer `entry`."""
        counts = [len(text) for text in texts]
        tokens_ND = self._backbone.embed([token for text in texts for token in text])
        read = self._backbone.prefill(tokens_ND, counts, cache, entry, appends_to=rows.tolist())
        last_R = to_device(np.cumsum(counts) - 1, tokens_ND.device)
        return read.hidden_ND[last_R], read.entering_ND[last_R].float()
