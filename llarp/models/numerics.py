"""In which numbers a policy's backbones compute, and how a language model is prepared for that."""

from dataclasses import replace
from typing import Any, TypeVar

import torch

from llarp.common.devices import choose_dtype, choose_reading_dtype, cpu_has_int8
from llarp.models.backbone import is_plain_llama
from llarp.models.kernels.onednn import store_in_bf16
from llarp.models.settings import OWN, BackboneSettings, LanguageSettings

_Settings = TypeVar("_Settings", bound=BackboneSettings)


def for_this_machine(
    settings: _Settings, precision: str, device: torch.device
) -> tuple[_Settings, torch.dtype]:
    """The frozen models' dtype, and the settings without 8 bits where those are not the fastest."""
    is_rough = settings.step_layers or settings.int8_steps
    dtype = (choose_reading_dtype if is_rough else choose_dtype)(precision, device)
    if precision == "auto" and device.type == "cpu" and cpu_has_int8() and settings.vision != OWN:
        return settings, dtype
    return replace(settings, int8_prefill=False, int8_steps=False), dtype


def narrow(decoder: Any, settings: LanguageSettings, device: torch.device) -> range:
    """Keep its frozen weights in as few bits as the settings allow. Returns the layers that have 8."""
    rounded = _int8_layers(settings, len(decoder.layers)) if is_plain_llama(decoder) else range(0)
    if rounded:
        from llarp.models.kernels.int8 import quantise  # Slow to import.

        quantise(decoder.layers[rounded.start : rounded.stop])
    if saves_memory(settings, device):
        store_in_bf16(decoder)
    return rounded


def _int8_layers(settings: LanguageSettings, depth: int) -> range:
    if settings.train_language:
        return range(0)
    entry = settings.entry(depth)
    start = 0 if settings.int8_prefill and not settings.trains_language else entry
    return range(start, depth if settings.int8_steps else entry)


def saves_memory(settings: LanguageSettings, device: torch.device) -> bool:
    """Late entry needs every layer of a model, which is then most of a laptop's memory."""
    return bool(settings.step_layers) and device.type == "cpu"
