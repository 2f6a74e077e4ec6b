"""Runs any transformers decoder's own forward pass on packed tokens, with our attention in its layers.

Shapes: N tokens, D model width, H heads, E head width.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from llarp.models.attention import Attention

_IMPLEMENTATION = "llarp"
_HARMLESS_OPTIONS = {"position_ids", "use_cache", "cache_position", "sliding_window", "is_causal", "dropout"}


class StockLayers:
    def __init__(self, model: Any) -> None:
        self._twin = twin(model, _attn_implementation=_IMPLEMENTATION)
        name = layers_name(model)
        self.windows = _windows(model.config)
        self._twin._modules[name] = nn.ModuleList(
            _Layer(layer, index, self.windows[index]) for index, layer in enumerate(self._twin._modules[name])
        )

    def __call__(
        self, tokens_ND: Tensor, attention: Attention, layers: range, recompute: bool, wanted: Tensor | None
    ) -> Tensor:
        call = _Call(attention, layers, recompute, tokens_ND[None])
        positions = attention.position_N[None]
        if attention.shift_3N is not None:
            positions = (positions + attention.shift_3N)[:, None]
        output = self._twin(inputs_embeds=call.residual, position_ids=positions, use_cache=False, llarp=call)
        hidden_ND: Tensor = (output.last_hidden_state if layers.stop == len(self.windows) else call.residual)[
            0
        ]
        return hidden_ND if wanted is None else hidden_ND.index_select(0, wanted)


def twin(model: Any, **changes: object) -> Any:
    """The same weights under a changed configuration, and never in training mode. `model` stays as it is."""
    config = copy.deepcopy(model.config)
    for key, value in changes.items():
        setattr(config, key, value)

    def copied(module: Any) -> Any:
        if module is None or (module._parameters and not module._modules):
            return module
        other = copy.copy(module)
        other._modules = {name: copied(child) for name, child in module._modules.items()}
        other.training = False
        if "config" in vars(module):
            other.config = config
        return other

    return copied(model)


def layers_name(model: Any) -> str:
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList) and len(child) == model.config.num_hidden_layers:
            return str(name)
    raise NotImplementedError("it has no single stack of layers")


def _windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise NotImplementedError(f"it has layers of the kind {min(others)}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


@dataclass
class _Call:
    attention: Attention
    layers: range
    recompute: bool
    residual: Tensor


class _Layer(nn.Module):
    """A layer that can be passed over, and that tells its attention which of the cache's layers it is."""

    def __init__(self, layer: nn.Module, index: int, window: int | None) -> None:
        super().__init__()
        self.layer = layer
        self._index = index
        self._window = window

    def forward(self, hidden: Tensor, *arguments: Any, llarp: _Call, **options: Any) -> Tensor:
        if self._index not in llarp.layers:
            return hidden
        attend = partial(llarp.attention, self._index, window=self._window)
        run: Callable[..., Tensor] = partial(self.layer, attend=attend, **options)
        if llarp.recompute:
            run = partial(checkpoint, run, use_reentrant=False)
        llarp.residual = run(llarp.residual if self._index else hidden, *arguments)
        return llarp.residual


def _attend(
    _module: nn.Module,
    queries_1HNE: Tensor,
    keys_1HNE: Tensor,
    values_1HNE: Tensor,
    _mask: object,
    *,
    attend: Callable[..., Tensor],
    scaling: float | None = None,
    softcap: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    for name, value in options.items():
        if name not in _HARMLESS_OPTIONS and value is not None and value is not False:
            raise NotImplementedError(f"its attention takes {name}")
    entries_N2HE = torch.stack([keys_1HNE[0].transpose(0, 1), values_1HNE[0].transpose(0, 1)], dim=1)
    return attend(queries_1HNE[0].transpose(0, 1), entries_N2HE, scaling, softcap=softcap)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
