"""What the language model reads in one pass. Acting and learning both go by this.

    learning    instruction │ step 1   step 2   step 3   step 4        │ parts what is cached from what is
    acting      instruction   step 1   step 2   step 3 │ step 4        read now

The episodes of a batch lie end to end, with no padding. `layout.py` says which tokens a step has.
Shapes: B spans, N steps that are decided, C steps that are read, S soft tokens of one, T tokens,
D model width.
"""

from collections import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device
from llarp.models.attention import Integers, KVCache, ragged
from llarp.policy.language import Language
from llarp.policy.layout import Layout
from llarp.policy.spans import Spans


class Cached(NamedTuple):
    """What the language model has read of each span's episode. A pass adds the rest, and decides its end."""

    keys_and_values: KVCache
    rows: abc.Sequence[int]
    """Each span's, in those."""
    steps_B: Integers
    """How many steps they hold."""
    owed: abc.Sequence[list[int]] = ()
    """With words among the steps: what they lack of the answer to the last of those."""


class Sequence:
    def __init__(self, spans: Spans, layout: Layout, cache: Cached | None = None) -> None:
        self._spans = spans
        self._layout = layout
        self._cache = cache
        self._first_B = cache.steps_B if cache else 0 * spans.start_B
        self._count_B = spans.stop_B - self._first_B
        self._span_C, step_C = ragged(self._count_B)
        self._decided_N = np.flatnonzero(step_C >= (spans.start_B - self._first_B)[self._span_C])
        self.steps = spans.since(self._first_B)
        """Those that are read."""

    def decided(self, by_step: Tensor) -> Tensor:
        """From a row for each of `steps` to one for each that is decided."""
        if len(self._decided_N) == len(by_step):
            return by_step
        return by_step.index_select(0, to_device(self._decided_N, by_step.device))

    def prompt_stream(self) -> Tensor:
        """CD: the residual stream of the prompt's last token, at the layer where steps enter."""
        stream_BD = torch.stack([one.entry_D for one in self._spans.instructions if one.entry_D is not None])
        return stream_BD.index_select(0, to_device(self._span_C, stream_BD.device))

    def read(self, language: Language, soft_CSD: Tensor) -> Tensor:
        """ND: the last hidden state of each step that is decided. Those of `Spans.choices` follow."""
        backbone = language.backbone
        cache = self._cache
        tokens_TD, counts, wanted_N, shift_3T = self._packed(soft_CSD)
        if cache:
            return backbone.extend(cache.keys_and_values, cache.rows, tokens_TD, counts, shift_3N=shift_3T)
        pasts = [instruction.past_TL2HE for instruction in self._spans.instructions]
        instructions = KVCache.of(pasts, language.first_layer, language.shared_PL2HE)
        wanted = to_device(wanted_N, tokens_TD.device)
        return backbone.forward(tokens_TD, counts, instructions, wanted, shift_3N=shift_3T)

    def _packed(self, soft_CSD: Tensor) -> tuple[Tensor, list[int], Integers, Integers | None]:
        """All tokens, how many each span has, those whose hidden states are wanted, and `Layout.shifts`."""
        layout = self._layout
        spans = self._spans
        soft_TD = soft_CSD.flatten(0, 1)
        if layout.is_plain:
            each = layout.soft_tokens
            return soft_TD, (self._count_B * each).tolist(), (self._decided_N + 1) * each - 1, None

        bounds = zip(spans.trajectories, self._first_B, spans.stop_B, strict=True)
        episodes = [trajectory.lines[first:stop] for trajectory, first, stop in bounds]
        owed = self._cache.owed if self._cache else [[]] * len(spans)
        rows, ends_C = layout.packed(episodes, owed)
        decided_at = np.array(ends_C)[self._decided_N].tolist()
        wanted = decided_at + [decided_at[choice.step] + choice.offset for choice in spans.choices]
        shift_3T = layout.shifts(rows, self._first_B.tolist())
        return layout.embedded(rows, soft_TD), list(map(len, rows)), np.array(wanted), shift_3T
