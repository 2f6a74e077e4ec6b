"""Frames to features, through VC-1, or an encoder of timm or transformers.

Shapes: N frames, C channels, H and W rows and columns, P patches.
"""

import math
from itertools import pairwise
from typing import Any, Literal

import torch
from einops import rearrange
from timm.models import FeatureListNet
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, adaptive_max_pool2d
from torch.nn.utils import fuse_conv_bn_eval

from llarp.models import vc1
from llarp.models.encoders import load_encoder, prefix_tokens, split_stage
from llarp.models.frame_encoder import FrameEncoder
from llarp.models.kernels.onednn import prepack
from llarp.models.lora import tune
from llarp.models.preprocessing import preprocessing_of
from llarp.models.settings import VisionSettings
from llarp_base.errors import InputError

Output = Literal["pooled", "tokens", "patches"]
"""One vector for a frame; the encoder's own tokens; or a square grid, as a cut encoder always gives."""
COLOURS = 3
"""A patch's last features are its mean colour."""
_FRAMES_AT_ONCE = 4
_TUNED_FRAMES_AT_ONCE = 16
"""More, since each part has a gradient of every weight to add."""


class Vision(FrameEncoder):
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        settings: VisionSettings,
        dtype: torch.dtype,
        output: Output = "pooled",
        commit: str | None = None,
    ) -> None:
        """`commit` is that of a model on the Hub."""
        super().__init__(settings)
        name, stages = split_stage(settings.vision)
        size = settings.image_size
        self._is_vc1 = name in vc1.ARCHITECTURES
        self._dtype = torch.float32 if self.is_tuned else dtype
        self._output: Output = "patches" if stages else output
        self._patch_pixels = settings.patch_pixels
        self.is_cut = bool(stages)
        if self._is_vc1 and self.is_cut:
            raise InputError(f"VC-1 is used whole. Set policy.vision={name}.")
        if self._is_vc1:
            encoder, pixels = vc1.load_vc1(name, settings.vision_file, commit)
        elif settings.vision_file:
            raise InputError(
                "policy.vision_file is for VC-1. Give other models as a folder in policy.vision."
            )
        else:
            encoder, pixels = load_encoder(name, size, stages, commit, preprocessing_of(settings))
        self.encoder: Any = encoder.requires_grad_(False).eval()
        if self.is_cut:
            _fold_norms(self.encoder)
        self.encoder.to(self._dtype)
        if not self.is_tuned:
            # The optimiser and the saved files take weights in the usual order.
            self.encoder.to(memory_format=torch.channels_last)
        tune(self.encoder, self.tuning, settings.vision_lora_rank)
        prepack(self.encoder)
        mean, deviation, self._is_bgr = pixels
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(deviation)[:, None, None], persistent=False)
        random_state = torch.get_rng_state()
        try:
            self._look_at_black()
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise InputError(f"{name} cannot take policy.image_size={size}: {error}") from error
        if not torch.equal(random_state, torch.get_rng_state()):
            raise InputError(
                f"{name} gives one frame other features each time, as a model that masks patches does. "
                "Take its encoder in timm's format."
            )

    def features(self, frames_NHW3: Tensor) -> Tensor:
        pixels = rearrange(frames_NHW3.flip(-1) if self._is_bgr else frames_NHW3, "n h w c -> n c h w")
        if self._is_vc1:
            pixels = vc1.resize_and_crop(pixels)
        if self._output == "patches":
            return self._patches(pixels)
        pixels = self._normalised(pixels)
        features: Tensor = (
            self.encoder.forward_features(pixels) if self._output == "tokens" else self.encoder(pixels)
        )
        if features.ndim < 4:
            return features
        return rearrange(self._channels_first(features), "n c h w -> n (h w) c")

    def _normalised(self, pixels: Tensor) -> Tensor:
        """A row at a time: a CPU is slow to broadcast over three channels."""
        mean, deviation = (x.flatten().repeat(pixels.shape[-1]) for x in (self.mean, self.deviation))
        rows = (rearrange(pixels, "n c h w -> n h (w c)").float() - mean) / deviation
        return rearrange(rows.to(self._dtype), "n h (w c) -> n c h w", c=COLOURS)

    def _patches(self, pixels: Tensor) -> Tensor:
        """NPC: the greatest of each feature in a patch, compressed by asinh, and then its mean colour."""
        # An early stage's maps are large, and a few frames' worth still fit in a CPU's cache.
        at_once = _TUNED_FRAMES_AT_ONCE if self.is_tuned else _FRAMES_AT_ONCE
        parts = pixels.split(at_once) if self.is_cut and pixels.is_cpu else [pixels]
        *features, colours = map(torch.cat, zip(*map(self._pooled, parts), strict=True))
        return torch.cat([*map(_asinh, features), colours], dim=3).flatten(1, 2)

    def _pooled(self, pixels: Tensor) -> list[Tensor]:
        """NHWC by patch, for each stage and then for the colours."""
        pixels = self._normalised(pixels)
        stages = self._feature_maps(pixels)
        side = max(min(pixels.shape[-1] // self._patch_pixels, stages[0].shape[-1]), 1)
        greatest = [adaptive_max_pool2d(maps_NCHW, side).permute(0, 2, 3, 1) for maps_NCHW in stages]
        return [*greatest, _mean_colours(pixels, side)]

    def _feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """NCHW for each stage, the finest first."""
        if self.is_cut:
            return [self._channels_first(maps) for maps in self.encoder(pixels)]
        features: Tensor = self.encoder.forward_features(pixels)
        if features.ndim == 4:
            return [self._channels_first(features)]
        # A ViT's class token and registers come before its patches.
        patches_NPC = features[:, prefix_tokens(self.encoder, features.shape[1]) :]
        return [rearrange(patches_NPC, "n (h w) c -> n c h w", h=math.isqrt(patches_NPC.shape[1]))]

    def _channels_first(self, maps: Tensor) -> Tensor:
        is_last = getattr(self.encoder, "output_fmt", None) == "NHWC"
        return rearrange(maps, "n h w c -> n c h w") if is_last else maps


def _fold_norms(encoder: nn.Module) -> None:
    """Where layers are known to run in order, a convolution takes over the batch norm after it."""
    for owner in [module for module in encoder.modules() if type(module) in (nn.Sequential, FeatureListNet)]:
        for (first, convolution), (second, norm) in pairwise(list(owner.named_children())):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(owner, first, fuse_conv_bn_eval(convolution, norm).requires_grad_(False))
                setattr(owner, second, nn.Identity())


def _mean_colours(pixels: Tensor, side: int) -> Tensor:
    """NHWC. A CPU is slow to pool three channels, so it takes whole rows where it can."""
    if pixels.shape[-1] % side:
        return adaptive_avg_pool2d(pixels, side).permute(0, 2, 3, 1)
    rows_NHWC = pixels.permute(0, 2, 3, 1).unflatten(1, (side, -1)).float().mean(dim=2)
    return torch.unflatten(rows_NHWC, 2, (side, -1)).mean(dim=3).to(pixels.dtype)


def _asinh(x: Tensor) -> Tensor:
    """On a CPU, torch's own takes one number at a time."""
    if x.requires_grad:
        return x.asinh()
    size = x.float().abs()
    return (size + (size * size + 1).sqrt()).log().copysign(x).to(x.dtype)
