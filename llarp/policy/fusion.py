"""Joins a LLaMA layer's projections of one input into one wider product, which runs faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM, LlamaModel

from llarp.policy.onednn import prepack


def freeze(whole: LlamaForCausalLM, device: torch.device) -> None:
    """Ready a model that only ever reads."""
    prepack(whole.requires_grad_(False).eval().to(device))
    fuse_projections(whole.model)


def fuse_projections(model: LlamaModel) -> None:
    """Call it once the model is on its device. The original layers stay, as views of the joined weights."""
    layer: Any
    for layer in model.layers:
        for owner, parts in ((layer.self_attn, _attention_parts(layer)), (layer.mlp, _mlp_parts(layer))):
            # LoRA's layers, and trained ones, stay apart.
            if all(isinstance(part, nn.Linear) and not part.weight.requires_grad for part in parts):
                owner.joined = _joined(parts)


def queries_keys_values(layer: Any, x: Tensor) -> Sequence[Tensor]:
    return _project(layer.self_attn, _attention_parts(layer), x)


def gate_and_up(layer: Any, x: Tensor) -> Sequence[Tensor]:
    return _project(layer.mlp, _mlp_parts(layer), x)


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
    for name, _ in list(joined.named_parameters()):
        whole = torch.cat([getattr(part, name) for part in parts]).detach()
        setattr(joined, name, nn.Parameter(whole, requires_grad=False))
        for part, view in zip(parts, whole.split(sizes), strict=True):
            getattr(part, name).data = view
    prepack(joined)
    return joined
