"""How large a policy's backbones are. A language model's weights are not loaded for that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, T5EncoderModel

from llarp.config.installed import PolicySettings
from llarp.models.backbone import is_plain_llama, keys_and_values
from llarp.models.identity import Identity
from llarp.models.loading import language_config, stored_config
from llarp.models.random_weights import is_random
from llarp.models.settings import OWN
from llarp.models.vision import Vision
from llarp.models.vlm import Vlm
from llarp.policy.backbones import vision_output
from llarp.policy.language import Language
from llarp.policy.lstm import language_kind


class LanguageSizes(NamedTuple):
    weights: int
    tower_weights: int
    """Those of a VLM's tower and connector, which are among `weights`."""
    layers: int
    layer_weights: int
    width: int
    heads: int
    keys_and_values: int
    """The numbers of one token in one layer."""
    activations: int
    """The numbers that a backward pass keeps of one token in one layer, but for attention's scores."""
    stored_bytes: int
    """Of a weight in its file, or 0 if there is none."""
    is_plain_llama: bool


class EncoderSizes(NamedTuple):
    """All but the first are numbers for one frame."""

    weights: int = 0
    features: int = 0
    activations: int = 0
    """What all of its layers give."""
    largest_output: int = 0
    tokens: int = 0
    """Those that the language model gets."""


def language_sizes(
    name: str, layers: int | None, commit: str | None, may_be_t5: bool = False
) -> LanguageSizes:
    is_t5 = may_be_t5 and language_kind(name, commit) is not Language
    config = (
        stored_config(name, "policy.language", commit)
        if is_t5
        else language_config(name, layers, commit=commit)
    )
    with torch.device("meta"):
        model: Any = T5EncoderModel(config) if is_t5 else AutoModel.from_config(config)
    text = config.get_text_config()
    width = text.hidden_size
    inner = getattr(text, "intermediate_size", None) or 4 * width
    embeddings = model.get_input_embeddings().weight.numel()
    output_layer = 0 if getattr(config, "tie_word_embeddings", True) else embeddings
    decoder = model if is_t5 else model.get_decoder()
    # The most that a quantised model is shrunk by: from 16 bits to 4.
    shrinking = 4 if getattr(config, "quantization_config", None) else 1
    return LanguageSizes(
        weights=(_count(model) + output_layer) // shrinking,
        tower_weights=_count(model) - _count(decoder),
        layers=text.num_hidden_layers,
        layer_weights=(_count(decoder) - embeddings) // text.num_hidden_layers // shrinking,
        width=width,
        heads=text.num_attention_heads,
        keys_and_values=keys_and_values(text),
        # Two norms keep two vectors each, attention three, and the gated MLP three wide ones.
        activations=7 * width + 3 * inner + 2 * keys_and_values(text),
        stored_bytes=0 if is_random(name) else (config.dtype or torch.float32).itemsize,
        is_plain_llama=is_plain_llama(decoder),
    )


def encoder_sizes(settings: PolicySettings, backbones: Identity) -> EncoderSizes:
    if settings.vision == OWN:
        commit = backbones.commit("language")
        vlm = Vlm(settings.language, commit, settings.image_size)
        tower = language_config(settings.language, None, commit=commit).vision_config
        features = (vlm.pixels_a_side // tower.patch_size) ** 2 * tower.hidden_size
        # A ViT's layer gives about sixteen times its width, and its MLP four of those.
        activations = 16 * features * getattr(tower, "num_hidden_layers", 1)
        return EncoderSizes(0, features, activations, 4 * features, vlm.tokens_a_side**2)
    vision = Vision(settings, torch.float32, vision_output(settings), backbones.commit("vision"))
    outputs = []

    def note(_layer: nn.Module, _inputs: object, output: object) -> None:
        outputs.append(output.numel() if isinstance(output, Tensor) else 0)

    for layer in vision.encoder.modules():
        if not any(layer.children()):
            layer.register_forward_hook(note)
    vision(torch.zeros(1, settings.image_size, settings.image_size, 3, dtype=torch.uint8))
    return EncoderSizes(
        _count(vision), vision.shape.numel(), sum(outputs), max(outputs), settings.tokens_per_frame
    )


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
