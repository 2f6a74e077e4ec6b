"""What every image encoder does for a policy, whichever model is inside.

Shapes: N frames, H and W rows and columns.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llarp.common.devices import fused_attention, start_to_device, to_device
from llarp.models.lru import LRUCache
from llarp.models.settings import VisionSettings
from llarp_base.errors import InputError


class FrameEncoder(nn.Module):
    of_black: Tensor
    """The features of a black frame."""
    is_cut = False

    def __init__(self, settings: VisionSettings) -> None:
        super().__init__()
        self._is_blind = settings.blind
        self._frame_shape = (settings.image_size, settings.image_size, 3)
        self.tuning = "frozen" if settings.blind else settings.tune_vision
        is_kept = settings.frame_cache_mb and not self.is_tuned
        self._cache: LRUCache[Tensor] | None = LRUCache(settings.frame_cache_mb << 20) if is_kept else None

    @property
    def is_tuned(self) -> bool:
        return self.tuning != "frozen"

    @property
    def encodes_every_frame(self) -> bool:
        return bool(self.shape.numel()) and not self._is_blind and self._cache is None

    @property
    def shape(self) -> torch.Size:
        """Of one frame's features: (width) if they are pooled, and else (patches, width)."""
        return self.of_black.shape[1:]

    def as_black(self, frames: int) -> Tensor:
        return self.of_black.expand(frames, *self.shape)

    def features(self, frames_NHW3: Tensor) -> Tensor:
        """`forward`, with gradients."""
        raise NotImplementedError

    @torch.no_grad()
    def forward(self, frames_NHW3: Tensor) -> Tensor:
        return self.features(frames_NHW3)

    def train(self, mode: bool = True) -> "FrameEncoder":
        # Batch normalisation would otherwise learn, and mix the rows of a batch.
        return super().train(False)

    def keep_features(self, megabytes: int) -> None:
        """From now on, a frame that comes again is not encoded again. The weights must stay as they are."""
        self._cache = LRUCache(megabytes << 20)

    def encode(self, frames: NDArray[np.uint8], rows: Sequence[int]) -> Tensor:
        return self.start_encoding(frames, rows)()

    def start_encoding(self, frames: NDArray[np.uint8], rows: Sequence[int]) -> Callable[[], Tensor]:
        """The function returned gives the features. Until it is called, `frames` must stay as they are."""
        if frames.shape[1:] != self._frame_shape or frames.dtype != np.uint8:
            raise InputError(
                f"the policy takes uint8 frames of shape {self._frame_shape}, not {frames.dtype} "
                f"{frames.shape[1:]}. Make the environment with image_size={self._frame_shape[0]}."
            )
        if self._is_blind:
            return lambda: self.as_black(len(rows))
        if (cache := self._cache) is not None:
            return lambda: self._from_cache(cache, frames[list(rows)])
        sent = start_to_device(frames, rows, self.of_black.device)
        return lambda: self._encoded(sent())

    def _look_at_black(self, device: torch.device | None = None) -> None:
        black = torch.zeros(1, *self._frame_shape, dtype=torch.uint8, device=device)
        self.register_buffer("of_black", self(black), persistent=False)

    def _encoded(self, frames_NHW3: Tensor) -> Tensor:
        with fused_attention(frames_NHW3.device):
            features: Tensor = self(frames_NHW3)
        return features

    def _from_cache(self, cache: LRUCache[Tensor], frames: NDArray[np.uint8]) -> Tensor:
        """A new frame is encoded alone, so that its last bits are the same whatever the cache holds."""

        def encoded(missing: list[int]) -> list[Tensor]:
            return [self._encoded(to_device(frames[[n]], self.of_black.device)) for n in missing]

        return torch.cat(cache.fetch([hashlib.sha256(frame.data).digest() for frame in frames], encoded))


class NoCamera(FrameEncoder):
    """For an environment that shows no image. A frame has no features."""

    def __init__(self, settings: VisionSettings) -> None:
        super().__init__(settings)
        self.tuning = "frozen"
        self.register_buffer("of_black", torch.zeros(1, 0), persistent=False)

    def start_encoding(self, frames: NDArray[np.uint8], rows: Sequence[int]) -> Callable[[], Tensor]:
        return lambda: self.of_black.expand(len(rows), 0)
