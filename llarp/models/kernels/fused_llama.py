"""A faster way through a LLaMA's layers: fewer kernels, and one product for the projections of one input.

Shapes: N tokens, D model width, H heads, E head width.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint

from llarp.models.attention import Attention
from llarp.models.kernels.onednn import prepack


class FusedLlama:
    def __init__(self, model: Any) -> None:
        """The model's own projections stay, as views of the joined weights."""
        self._model = model
        for layer in model.layers:
            for owner, parts in ((layer.self_attn, _attention_parts(layer)), (layer.mlp, _mlp_parts(layer))):
                # LoRA's layers, and trained ones, stay apart.
                if all(isinstance(part, nn.Linear) and not part.weight.requires_grad for part in parts):
                    owner.joined = _joined(parts)

    def __call__(
        self, tokens_ND: Tensor, attention: Attention, layers: range, recompute: bool, wanted: Tensor | None
    ) -> Tensor:
        cos_N1E, sin_N1E = self._model.rotary_emb(tokens_ND, attention.position_N[:, None])
        half = sin_N1E.shape[-1] // 2
        signed_sin_N1E = torch.cat([-sin_N1E[..., :half], sin_N1E[..., half:]], dim=-1)

        def rotate(x_NHE: Tensor) -> Tensor:
            return torch.addcmul(x_NHE * cos_N1E, x_NHE.roll(half, dims=-1), signed_sin_N1E)

        def block(index: int, layer: Any, hidden: Tensor) -> Tensor:
            normed = _normed(layer.input_layernorm, hidden)
            projected = _project(layer.self_attn, _attention_parts(layer), normed)
            queries, keys, values = (x.view(len(hidden), -1, layer.self_attn.head_dim) for x in projected)
            mixed = attention(index, rotate(queries), torch.stack([rotate(keys), values], dim=1))
            # Tokens that are only context skip the rest of the last layer.
            if wanted is not None and index == layers.stop - 1:
                hidden = hidden.index_select(0, wanted)
                mixed = mixed.index_select(0, wanted)
            hidden = hidden + layer.self_attn.o_proj(mixed.flatten(1))
            gate, up = _project(layer.mlp, _mlp_parts(layer), _normed(layer.post_attention_layernorm, hidden))
            output: Tensor = hidden + layer.mlp.down_proj(layer.mlp.act_fn(gate) * up)
            return output

        run_block = partial(checkpoint, block, use_reentrant=False) if recompute else block
        hidden = tokens_ND
        for index in layers:
            hidden = run_block(index, self._model.layers[index], hidden)
        if layers.stop == len(self._model.layers):
            hidden = self._model.norm(hidden)
        return hidden


def _normed(norm: Any, hidden_ND: Tensor) -> Tensor:
    """One kernel on a GPU, where transformers' own takes seven."""
    return rms_norm(hidden_ND, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _attention_parts(layer: Any) -> list[Any]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _mlp_parts(layer: Any) -> list[Any]:
    return [layer.mlp.gate_proj, layer.mlp.up_proj]


def _project(owner: Any, parts: list[Any], x: Tensor) -> Sequence[Tensor]:
    if not hasattr(owner, "joined"):
        return [part(x) for part in parts]
    return list(owner.joined(x).split([part.out_features for part in parts], dim=-1))


def _joined(parts: list[Any]) -> nn.Linear:
    sizes = [part.out_features for part in parts]
    joined = nn.Linear(parts[0].in_features, sum(sizes), bias=parts[0].bias is not None, device="meta")
    # It takes the parts' kernel, which knows how their weights are stored.
    joined.__class__ = type(parts[0])
    for name, _ in parts[0].named_parameters():
        whole = torch.cat([getattr(part, name) for part in parts]).detach()
        setattr(joined, name, nn.Parameter(whole, requires_grad=False))
        for part, view in zip(parts, whole.split(sizes), strict=True):
            getattr(part, name).data = view
    prepack(joined)
    return joined
