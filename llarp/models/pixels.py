"""What an encoder's image processor does to a pixel.

A processor resizes and crops, which `policy.image_size` decides here, and then maps each pixel alone:

    value = (pixel, perhaps as blue, green, red, from 0 to 1 - mean) / deviation

That holds however many steps it takes, as when EfficientNet's divides twice. The processor is called on plain
colours when the encoder is loaded, and the map is read off its answers. Calling it on every batch would make
the host wait for a GPU.

Shapes: N colours, C channels.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from transformers import AutoImageProcessor, BitImageProcessor

from llarp.models.checks import loading
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_COLOURS = (0, 0, 0), (255, 255, 255), (255, 128, 0), (17, 240, 99), (70, 33, 201)
_PROBE_SIZE = 64, 64


class PixelMap(NamedTuple):
    mean: Sequence[float]
    deviation: Sequence[float]
    is_bgr: bool = False


def pixel_map(name: str, commit: str | None, model_type: str) -> PixelMap:
    with loading("image processor of", name, "policy.vision"):
        processor = _processor(name, commit, model_type)
        values_NC = torch.stack([_value_of(colour, processor, name) for colour in _COLOURS]).double()
    black_C, white_C = values_NC[:2]
    deviation_C = 1 / (white_C - black_C)
    mean_C = -black_C * deviation_C
    colours_NC = torch.tensor(_COLOURS).double() / 255
    for is_bgr in (False, True):
        expected_NC = colours_NC.flip(1) if is_bgr else colours_NC
        if torch.allclose(values_NC * deviation_C + mean_C, expected_NC, rtol=0, atol=1e-4):
            return PixelMap(mean_C.tolist(), deviation_C.tolist(), is_bgr)
    raise _does_more(name)


def _processor(name: str, commit: str | None, model_type: str) -> Any:
    if not lacks_processor(name):
        source = os.path.expanduser(name)
        return AutoImageProcessor.from_pretrained(source, revision=commit, trust_remote_code=False)
    if model_type in ("dinov2", "dinov2_with_registers"):
        # As DINOv2 is published. The class's own default statistics are CLIP's.
        return BitImageProcessor(image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD)
    raise InputError(
        f"{name} has no preprocessor_config.json, so the pixels that it takes are unknown. Save its image "
        "processor there, with save_pretrained."
    )


def lacks_processor(name: str) -> bool:
    folder = user_path(name)
    return folder.is_dir() and not any(folder.glob("*processor_config.json"))


def _value_of(colour: tuple[int, int, int], processor: Any, name: str) -> Tensor:
    """At the middle of the first tile, which no resizing, cropping or padding changes."""
    values: Tensor = processor(Image.new("RGB", _PROBE_SIZE, colour), return_tensors="pt")["pixel_values"]
    if values.ndim < 4 or values.shape[-3] != len(colour):
        raise _does_more(name)
    rows, columns = values.shape[-2:]
    return values.flatten(0, -4)[0, :, rows // 2, columns // 2]


def _does_more(name: str) -> InputError:
    return InputError(
        f"the image processor of {name} does more than to resize a frame, and to reorder, shift and scale "
        "its colours. Choose another policy.vision."
    )
