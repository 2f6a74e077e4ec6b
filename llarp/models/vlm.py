"""A VLM's own way from a frame to tokens: its image processor, its tower and its connector.

    frame ── processor ── tower ── features ── connector ── a square of tokens

A token stands for a cell of patches, so the frame's size sets their number. A frame whose side is no
multiple of a cell's is resized to the nearest. Nothing is tiled or cropped.

Shapes: N frames, P patches, C features of one, S tokens of a frame, D model width.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers import AutoProcessor

from llarp.models.adapters import base_of
from llarp.models.checks import loading
from llarp.models.frame_encoder import FrameEncoder
from llarp.models.kernels.onednn import prepack
from llarp.models.loading import language_config
from llarp.models.lora import tune
from llarp.models.random_weights import fixed_seed
from llarp.models.settings import VisionSettings
from llarp_base.errors import InputError


class _Family(NamedTuple):
    tower: str
    connector: str
    """Both are paths within the base model."""
    patches_a_side: Callable[[Any], int]
    """Of one token's cell, given the configuration."""
    processing: Callable[[int], dict[str, Any]]
    """What makes the image processor leave a frame of that side whole."""
    has_grid: bool = False
    """Qwen-VL takes frames as one list of patches, and gives its tokens positions in three dimensions."""


_IDEFICS = _Family(
    "vision_model",
    "connector",
    lambda config: config.scale_factor,
    lambda side: {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": side}},
)
_LLAVA = _Family(
    "vision_tower",
    "multi_modal_projector",
    lambda _: 1,
    lambda _: {"do_resize": False, "do_center_crop": False},
)
_QWEN = _Family(
    "visual",
    "visual.merger",
    lambda config: config.vision_config.spatial_merge_size,
    lambda _: {"do_resize": False},
    has_grid=True,
)
_FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": _LLAVA,
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
}


class Vlm:
    """What is known of one before its weights are loaded."""

    def __init__(self, name: str, commit: str | None, image_size: int) -> None:
        config = language_config(name, None, commit=commit)
        if config.model_type not in _FAMILIES:
            raise InputError(
                f"policy.vision=own needs a VLM of the kind {', '.join(_FAMILIES)} as policy.language, and "
                f"{name} is a {config.model_type} model."
            )
        self.name = name
        self.family = _FAMILIES[config.model_type]
        with loading("processor of", name, "policy.language"):
            base = base_of(name, commit)
            self.processor: Any = AutoProcessor.from_pretrained(
                os.path.expanduser(base.name), revision=base.revision, trust_remote_code=False
            )
        self.patches_of_a_token: int = self.family.patches_a_side(config) ** 2
        cell_pixels = config.vision_config.patch_size * self.family.patches_a_side(config)
        self.tokens_a_side: int = max(round(image_size / cell_pixels), 1)
        self.pixels_a_side: int = self.tokens_a_side * cell_pixels
        self.image_options = self.family.processing(self.pixels_a_side)


class OwnVision(FrameEncoder):
    """Its features NPC are what the connector takes."""

    def __init__(self, settings: VisionSettings, vlm: Vlm, whole: Any) -> None:
        """It takes the connector out of `whole`, which is the loaded model."""
        super().__init__(settings)
        base = whole.base_model
        self.vlm = vlm
        self.encoder = base.get_submodule(vlm.family.tower)
        connector = base.get_submodule(vlm.family.connector)
        if settings.random_connector:
            with fixed_seed():
                for layer in connector.cpu().modules():
                    if hasattr(layer, "reset_parameters"):
                        layer.reset_parameters()
        # In a list, so that its weights belong to the adapter alone.
        self.connectors = [connector.float()]
        # The model's own code then returns the connector's input, in the order of its output.
        base.set_submodule(
            vlm.family.connector, _ByToken(vlm.patches_of_a_token) if vlm.family.has_grid else nn.Identity()
        )
        self._image_features = base.get_image_features
        if self.is_tuned:
            self.encoder.float()
        tune(self.encoder, self.tuning, settings.vision_lora_rank)
        prepack(self.encoder)
        self._look_at_black(whole.device)
        if self.shape[0] != vlm.tokens_a_side**2 * vlm.patches_of_a_token:
            raise InputError(
                f"policy.vision=own needs a tower that gives patches alone, and {vlm.name} does not."
            )

    def features(self, frames_NHW3: Tensor) -> Tensor:
        vlm = self.vlm
        frames = rearrange(frames_NHW3, "n h w c -> n c h w")
        if frames.shape[-1] != vlm.pixels_a_side:
            resized = interpolate(frames.float(), vlm.pixels_a_side, mode="bilinear", antialias=True)
            frames = resized.round().byte()
        images = [[frame] for frame in frames] if vlm.family is _IDEFICS else list(frames)
        inputs = vlm.processor.image_processor(images, return_tensors="pt", **vlm.image_options)
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if vlm.family is _LLAVA else {}
        if vlm.family.has_grid:
            options["image_grid_thw"] = inputs["image_grid_thw"].to(frames.device)
        by_frame = self._image_features(inputs["pixel_values"].to(frames.device), **options).pooler_output
        stacked = torch.stack(list(by_frame))
        if vlm.family.has_grid:
            return rearrange(stacked, "n s (k c) -> n (s k) c", k=vlm.patches_of_a_token)
        return stacked


class Connector(nn.Module):
    """The adapter that a VLM brings."""

    def __init__(self, settings: VisionSettings, vision: OwnVision) -> None:
        super().__init__()
        (self.connector,) = vision.connectors
        self._tokens = vision.vlm.tokens_a_side**2
        tune(self.connector, settings.tune_connector, settings.vision_lora_rank)

    def forward(self, features_NPC: Tensor) -> Tensor:
        tokens: Tensor = self.connector(features_NPC)
        return tokens.reshape(len(features_NPC), self._tokens, -1)


class _ByToken(nn.Module):
    def __init__(self, patches: int) -> None:
        super().__init__()
        self._patches = patches

    def forward(self, patches_PC: Tensor) -> Tensor:
        return rearrange(patches_PC, "(s k) c -> s (k c)", k=self._patches)
