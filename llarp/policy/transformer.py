"""Runs a transformers LLaMA on packed tokens, so that no padding passes through a linear layer.

Shapes: N tokens, B sequences, S new and T earlier tokens in one, D model width, L layers, 2 for keys and
values, H heads, E head width. A token's position is the number of tokens before it in its sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import LlamaModel

from llarp.devices import send
from llarp.policy.fusion import gate_and_up, queries_keys_values

Attend = Callable[[int, Tensor, Tensor], Tensor]
"""(layer, queries NHE, keys and values N2HE) to the attention's output NHE."""

_GROWTH = 32


def extend(
    model: LlamaModel,
    tokens_ND: Tensor,
    lengths: Sequence[int],
    pasts_TL2HE: Sequence[Tensor] | None = None,
    checkpoint_activations: bool = False,
    wanted: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Append `lengths[b]` tokens to each sequence's past, or start sequences if there is none.

    Returns the hidden states of the tokens `wanted`, or of all, and each layer's new keys and values N2HE.
    Tokens that are only context skip most of the last layer.
    """
    count, longest, device = len(lengths), max(lengths), tokens_ND.device
    earlier = np.array([len(past) for past in pasts_TL2HE] if pasts_TL2HE else [0] * count)
    row, column = np.nonzero(np.arange(longest) < np.array(lengths)[:, None])
    slot_N, position_N = send(np.stack([row * longest + column, earlier[row] + column]), device)
    # Keys lie as: the past, padding up to the longest past, then the new tokens.
    key = np.arange(-earlier.max(), longest)
    visible = np.where(
        key < 0, key + earlier.max() < earlier[:, None, None], key <= np.arange(longest)[:, None]
    )
    mask = additive_mask(model, send(visible, device))
    pasts_BT2HE = pad_sequence(list(pasts_TL2HE), batch_first=True).unbind(2) if pasts_TL2HE else None
    ragged, written = min(lengths) < longest, {}

    def unpack(packed: Tensor) -> Tensor:
        if ragged:
            packed = packed.new_zeros(count * longest, *packed.shape[1:]).index_copy_(0, slot_N, packed)
        return packed.view(count, longest, *packed.shape[1:])

    def attend(layer: int, queries_NHE: Tensor, entries_N2HE: Tensor) -> Tensor:
        # A training pass has no use for them, and holding them would undercut activation checkpointing.
        if not torch.is_grad_enabled() or not pasts_TL2HE:
            written[layer] = entries_N2HE
        entries = unpack(entries_N2HE)
        if pasts_BT2HE:
            entries = torch.cat([pasts_BT2HE[layer], entries], dim=1)
        mixed = attention(unpack(queries_NHE), entries.permute(2, 0, 3, 1, 4), mask).flatten(0, 1)
        return mixed.index_select(0, slot_N) if ragged else mixed

    hidden = run_layers(
        model, tokens_ND, position_N, attend, checkpoint_activations and torch.is_grad_enabled(), wanted
    )
    return hidden, list(written.values())


class DecodingCache:
    """Keys and values for a fixed set of rows, each of which restarts whenever it likes."""

    def __init__(self, model: LlamaModel, rows: int, compile: bool = False, length: int = 1) -> None:
        """It has room for `length` tokens in each row, and grows when it must."""
        config: Any = model.config
        shape = 2, rows, config.num_key_value_heads, 0, config.head_dim
        self._model = model
        # One tensor per layer: compiled code would copy a single large one to write into a slice of it.
        self._layers_2BHTE = [model.norm.weight.new_zeros(shape) for _ in model.layers]
        self._lengths, self._room = np.zeros(rows, np.int64), 0
        self._compiled = compile_decoding(self._decode) if compile else None
        self._reserve(length)

    def restart(self, row: int, past_TL2HE: Tensor) -> None:
        self._lengths[row] = length = len(past_TL2HE)
        self._reserve(length)
        places = [layer[:, row, :, :length] for layer in self._layers_2BHTE]
        torch._foreach_copy_(places, past_TL2HE.permute(1, 2, 3, 0, 4).unbind())

    def decode(self, rows: Sequence[int], tokens_RSD: Tensor) -> Tensor:
        """Append S tokens to each of `rows`, and return their hidden states."""
        device, count = tokens_RSD.device, tokens_RSD.shape[1]
        position_BS = send(self._lengths[:, None] + np.arange(count), device)
        row_R = send(np.array(rows), device)
        self._reserve(int(self._lengths.max()) + count)
        self._lengths[rows] += count
        if self._compiled is None:
            return self._decode(tokens_RSD, row_R, position_BS, int(self._lengths[rows].max()))
        # A CUDA graph needs fixed shapes, so idle rows run too. They write past their end, unseen.
        tokens_BSD = tokens_RSD.new_zeros(len(self._lengths), *tokens_RSD.shape[1:]).index_copy_(
            0, row_R, tokens_RSD
        )
        row_B = torch.arange(len(self._lengths), device=device)
        return self._compiled(tokens_BSD, row_B, position_BS, self._room)[row_R]

    def _decode(self, tokens_RSD: Tensor, row_R: Tensor, position_BS: Tensor, longest: int) -> Tensor:
        position_RS = position_BS[row_R]
        # What an earlier episode left behind lies at later positions, so this hides it too.
        mask = additive_mask(
            self._model, torch.arange(longest, device=row_R.device) <= position_BS[..., None]
        )

        def attend(layer: int, queries_NHE: Tensor, entries_N2HE: Tensor) -> Tensor:
            entries_2BHTE = self._layers_2BHTE[layer]
            entries_2BHTE[:, row_R[:, None], :, position_RS] = entries_N2HE.unflatten(0, position_RS.shape)
            # Idle rows get empty queries, which is cheaper than copying the others out of the cache.
            queries = queries_NHE.new_zeros(*position_BS.shape, *queries_NHE.shape[1:])
            queries.index_copy_(0, row_R, queries_NHE.unflatten(0, position_RS.shape))
            return (
                attention(queries, entries_2BHTE[..., :longest, :], mask).index_select(0, row_R).flatten(0, 1)
            )

        return run_layers(self._model, tokens_RSD.flatten(0, 1), position_RS.flatten(), attend).view_as(
            tokens_RSD
        )

    def _reserve(self, length: int) -> None:
        if length <= self._room:
            return
        extra = length + -length % _GROWTH - self._room
        self._room += extra
        for index, layer in enumerate(self._layers_2BHTE):
            self._layers_2BHTE[index] = pad(layer, (0, 0, 0, extra))
            if self._compiled is not None:
                torch._dynamo.mark_static_address(self._layers_2BHTE[index])


def compile_decoding(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=False)


def additive_mask(model: LlamaModel, visible_BST: Tensor) -> Tensor:
    """An additive mask for `attention`, made once for all layers."""
    config: Any = model.config
    mask = torch.where(visible_BST, 0, -torch.inf).to(model.norm.weight.dtype)
    return mask.repeat_interleave(config.num_attention_heads // config.num_key_value_heads, dim=1)[:, None]


def attention(queries_BSHE: Tensor, entries_2BHTE: Tensor, mask: Tensor) -> Tensor:
    """Heads that share a key become more queries of that key's head, which every fused kernel accepts."""
    keys, values = entries_2BHTE
    (count, length, _, width), shared = queries_BSHE.shape, keys.shape[1]
    queries = queries_BSHE.view(count, length, shared, -1, width).transpose(1, 2).flatten(2, 3)
    mixed = scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.view(count, shared, length, -1, width).transpose(1, 2).flatten(2, 3)


def _normed(norm: Any, hidden_ND: Tensor) -> Tensor:
    """One kernel on a GPU, where transformers' own takes seven."""
    return rms_norm(hidden_ND, norm.weight.shape, norm.weight, norm.variance_epsilon)


def run_layers(
    model: LlamaModel,
    tokens_ND: Tensor,
    position_N: Tensor,
    attend: Attend,
    recompute: bool = False,
    wanted: Tensor | None = None,
) -> Tensor:
    hidden = tokens_ND.to(model.norm.weight.dtype)
    cos_N1E, sin_N1E = model.rotary_emb(hidden, position_N[:, None])
    half = sin_N1E.shape[-1] // 2
    signed_sin_N1E = torch.cat([-sin_N1E[..., :half], sin_N1E[..., half:]], dim=-1)

    def rotate(x_NHE: Tensor) -> Tensor:
        return torch.addcmul(x_NHE * cos_N1E, x_NHE.roll(half, dims=-1), signed_sin_N1E)

    def block(index: int, layer: Any, hidden: Tensor) -> Tensor:
        projected = queries_keys_values(layer, _normed(layer.input_layernorm, hidden))
        queries, keys, values = (x.view(len(hidden), -1, layer.self_attn.head_dim) for x in projected)
        mixed = attend(index, rotate(queries), torch.stack([rotate(keys), values], dim=1))
        if wanted is not None and index == len(model.layers) - 1:
            hidden, mixed = hidden.index_select(0, wanted), mixed.index_select(0, wanted)
        hidden = hidden + layer.self_attn.o_proj(mixed.flatten(1))
        gate, up = gate_and_up(layer, _normed(layer.post_attention_layernorm, hidden))
        output: Tensor = hidden + layer.mlp.down_proj(layer.mlp.act_fn(gate) * up)
        return output

    run_block = partial(checkpoint, block, use_reentrant=False) if recompute else block
    for index, layer in enumerate(model.layers):
        hidden = run_block(index, layer, hidden)
    normed_output: Tensor = model.norm(hidden)
    return normed_output.float()
