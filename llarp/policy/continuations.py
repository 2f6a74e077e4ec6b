"""Many texts that go on from one prompt, which is computed once and never copied.

Shapes: B texts, R of them being extended, N new tokens in all, S new and T own tokens in one text,
P prompt tokens, 2 for keys and values, H key heads, G query heads for each, E head width.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad
from transformers import LlamaModel

from llarp.devices import send
from llarp.policy import transformer

_GROWTH = 16


@torch.no_grad()
def read_prompt(model: LlamaModel, tokens: Sequence[int]) -> list[Tensor]:
    """Each layer's keys and values 2HPE."""
    written = transformer.extend(
        model, model.embed_tokens(send(np.array(tokens), model.device)), [len(tokens)]
    )[1]
    return [entries.permute(1, 2, 0, 3).float().contiguous() for entries in written]


class Continuations:
    def __init__(self, model: LlamaModel, prompt_2HPE: Sequence[Tensor], count: int) -> None:
        self._model, self._prompt_2HPE = model, prompt_2HPE
        _, heads, self._start, width = prompt_2HPE[0].shape
        self._own_2HBTE = [layer.new_zeros(2, heads, count, 0, width) for layer in prompt_2HPE]
        self._lengths = np.zeros(count, np.int64)

    @torch.no_grad()
    def extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        """Append to some of the texts, and return the hidden state at the end of each of those."""
        model, device = self._model, self._model.device
        rows, counts = np.array(list(tokens)), np.array([len(part) for part in tokens.values()])
        column_RS = self._lengths[rows, None] + np.arange(counts.max())
        index, offset = np.nonzero(np.arange(counts.max()) < counts[:, None])
        self._lengths[rows] += counts
        longest = int(self._lengths[rows].max())
        if (short := longest - self._own_2HBTE[0].shape[3]) > 0:
            self._own_2HBTE = [pad(own, (0, 0, 0, short + _GROWTH)) for own in self._own_2HBTE]
        row_R, hidden_RST = send(rows, device), send(np.arange(longest) > column_RS[..., None], device)
        index_N, offset_N, column_N = send(np.stack([index, offset, column_RS[index, offset]]), device)

        def attend(layer: int, queries_NHE: Tensor, entries_N2HE: Tensor) -> Tensor:
            self._own_2HBTE[layer][:, :, row_R[index_N], column_N] = entries_N2HE.permute(1, 2, 0, 3).float()
            own = self._own_2HBTE[layer][:, :, row_R, :longest]
            queries = own.new_zeros(*column_RS.shape, *queries_NHE.shape[1:])
            queries[index_N, offset_N] = queries_NHE.float() * queries_NHE.shape[-1] ** -0.5
            return _attention(queries, self._prompt_2HPE[layer], own, hidden_RST)[index_N, offset_N].to(
                model.dtype
            )

        embeddings = model.embed_tokens(send(np.concatenate(list(tokens.values())), device))
        ends = send(np.cumsum(counts) - 1, device)
        return transformer.run_layers(model, embeddings, self._start + column_N, attend, wanted=ends)


def _attention(queries: Tensor, prompt_2HPE: Tensor, own_2HRTE: Tensor, hidden_RST: Tensor) -> Tensor:
    """One softmax over the prompt and a text's own tokens. All texts meet the prompt in a single product."""
    queries = rearrange(queries, "r s (h g) e -> h r s g e", h=prompt_2HPE.shape[1]).contiguous()
    shape = *queries.shape[:-1], -1
    on_prompt = (queries.flatten(1, 3) @ prompt_2HPE[0].mT).view(shape)
    on_own = (
        (queries.flatten(2, 3) @ own_2HRTE[0].mT).view(shape).masked_fill_(hidden_RST[:, :, None], -torch.inf)
    )
    weights = torch.cat([on_prompt, on_own], dim=-1).softmax(dim=-1)
    on_prompt, on_own = weights.split([on_prompt.shape[-1], on_own.shape[-1]], dim=-1)
    mixed: Tensor = (on_prompt.flatten(1, 3) @ prompt_2HPE[1]).view(shape) + (
        on_own.flatten(2, 3) @ own_2HRTE[1]
    ).view(shape)
    return rearrange(mixed, "h r s g e -> r s (h g) e")
