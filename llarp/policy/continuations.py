"""Many texts that go on from one prompt, which is computed once and never copied.

Shapes: N new and T earlier tokens of all texts together, L layers, H heads, E head width, D model width.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaModel

from llarp.devices import send
from llarp.policy import transformer

_SHARED = -1


@torch.no_grad()
def read_prompt(model: LlamaModel, tokens: Sequence[int]) -> list[Tensor]:
    """Each layer's keys and values T2HE."""
    return transformer.extend(model, model.embed_tokens(send(np.array(tokens), model.device)), [len(tokens)])[
        1
    ]


class Continuations:
    """All texts lie in one sequence, and a mask lets each see the prompt and itself."""

    def __init__(self, model: LlamaModel, prompt: Sequence[Tensor], count: int) -> None:
        self._model, self._layers_T2HE = model, list(prompt)
        self._owner_T = np.full(len(prompt[0]), _SHARED)
        self._lengths = np.full(count, len(prompt[0]))

    @torch.no_grad()
    def extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        """Append to some of the texts, and return the hidden state at the end of each of those."""
        model, device = self._model, self._model.device
        rows, counts = list(tokens), [len(part) for part in tokens.values()]
        owner_N = np.repeat(rows, counts)
        position_N = np.concatenate([self._lengths[row] + np.arange(len(tokens[row])) for row in rows])
        self._lengths[rows] += counts
        earlier, self._owner_T = len(self._owner_T), np.concatenate([self._owner_T, owner_N])
        related = (self._owner_T == _SHARED) | (self._owner_T == owner_N[:, None])
        mask = transformer.attention_mask(model, send(np.tril(related, earlier)[None], device))

        def attend(layer: int, queries_NHE: Tensor, entries_N2HE: Tensor) -> Tensor:
            self._layers_T2HE[layer] = entries = torch.cat([self._layers_T2HE[layer], entries_N2HE])
            return transformer.attention(queries_NHE[None], entries.permute(1, 2, 0, 3)[:, None], mask)[0]

        embeddings = model.embed_tokens(send(np.concatenate(list(tokens.values())), device))
        ends = send(np.cumsum(counts) - 1, device)
        return transformer.run_layers(model, embeddings, send(position_N, device), attend, wanted=ends)
