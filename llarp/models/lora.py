"""LoRA on a frozen language model: W x + (alpha / rank) · B A dropout(x). The layers are peft's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llarp.models.adapters import is_adapter
from llarp.models.loading import empty_model, is_vlm
from llarp.models.random_weights import is_random
from llarp.models.settings import LanguageSettings
from llarp_base import storage
from llarp_base.errors import InputError, unknown

_USUAL_TARGETS = "q_proj", "v_proj", "qkv_proj", "query_key_value", "c_attn"
_EVERY_LAYER = "all-linear"
_ADAPTER = "default"


class Lora:
    def __init__(self, decoder: nn.Module, settings: LanguageSettings) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # Slow to import.
        from peft.tuners.lora import LoraLayer

        self._settings = settings
        rank = settings.lora_rank
        alpha: Any = 2 * rank if settings.lora_alpha is None else settings.lora_alpha
        self._options = {"r": rank, "lora_alpha": alpha, "lora_dropout": settings.lora_dropout}
        inject_adapter_in_model(
            LoraConfig(target_modules=_targets(decoder, settings), **self._options), decoder
        )
        self._layers: dict[str, Any] = {n: x for n, x in decoder.named_modules() if isinstance(x, LoraLayer)}
        for layer in self._layers.values():
            layer.lora_dropout[_ADAPTER] = _DropoutWhileLearning(settings.lora_dropout)
        self.weights = [weight for weight in decoder.parameters() if weight.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """The model computes what the pretrained one does."""
        # The backbone runs shallow copies of the layers, which share this dictionary, and no flag.
        scales = [layer.scaling[_ADAPTER] for layer in self._layers.values()]
        try:
            for layer in self._layers.values():
                layer.scaling[_ADAPTER] = 0.0
            yield
        finally:
            for layer, scale in zip(self._layers.values(), scales, strict=True):
                layer.scaling[_ADAPTER] = scale

    def save(self, path: str | Path, commit: str | None) -> None:
        """As peft saves an adapter of the whole model, with its output layer."""
        from peft import LoraConfig

        settings = self._settings
        if is_random(settings.language) or is_adapter(settings.language) or settings.pretrained != "all":
            raise InputError(
                "peft needs a stored base model, and this policy's has random layers or a merged adapter."
            )
        folder = storage.user_path(path)
        if folder.is_dir() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty. Give a new folder for the adapter.")
        whole = empty_model(settings.language, commit)
        prefix = next(name for name, module in whole.named_modules() if module is whole.get_decoder())
        # Whole names, so that layers past policy.layers, and a VLM's image tower, get no adapter.
        layers = {f"{prefix}.{name}": layer for name, layer in self._layers.items()}
        weights = {
            f"base_model.model.{name}.{part}.weight": getattr(layer, part)[_ADAPTER].weight.detach().cpu()
            for name, layer in layers.items()
            for part in ("lora_A", "lora_B")
        }
        base = storage.user_path(settings.language)
        kind = {"base_model_class": type(whole).__name__, "parent_library": type(whole).__module__}
        config: Any = LoraConfig(
            base_model_name_or_path=str(base.absolute()) if base.exists() else settings.language,
            revision=commit,
            # peft has no task for a VLM, and goes by its class.
            task_type=None if is_vlm(whole.config) else "CAUSAL_LM",
            auto_mapping=kind,
            fan_in_fan_out=any(layer.fan_in_fan_out for layer in layers.values()),
            **self._options,
        )
        described = json.dumps(config.to_dict() | {"target_modules": list(layers)}, indent=2)
        storage.make_folder(folder)
        storage.write_together(
            {
                folder / "adapter_model.safetensors": safetensors.torch.save(weights),
                folder / "adapter_config.json": described,
            }
        )


def tune(model: nn.Module, how: str, rank: int) -> None:
    """Make an encoder or a connector `frozen`, `trained`, or give it `lora` in all its layers."""
    model.requires_grad_(how == "trained")
    if how == "lora":
        from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

        targets = [
            name
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        ]
        inject_adapter_in_model(LoraConfig(target_modules=targets, r=rank, lora_alpha=2 * rank), model)


class _DropoutWhileLearning(nn.Module):
    """A frozen model is never in training mode. It acts with no gradient, and learns with one."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = share

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, self._share, training=torch.is_grad_enabled())


def _targets(decoder: nn.Module, settings: LanguageSettings) -> list[str]:
    linear = (name for name, layer in decoder.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    present = list(dict.fromkeys(name.rpartition(".")[2] for name in linear))
    if settings.lora_targets == [_EVERY_LAYER]:
        return present
    for name in settings.lora_targets or ():
        if name not in present:
            raise unknown("layer in policy.lora_targets", name, present)
    targets = settings.lora_targets or [name for name in _USUAL_TARGETS if name in present]
    if not targets:
        raise InputError(f"policy.lora_rank needs policy.lora_targets for this model: {', '.join(present)}.")
    return targets
