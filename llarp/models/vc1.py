"""VC-1 (Majumdar et al., 2023) in plain timm. Its weights are licensed CC-BY-NC 4.0."""

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize

from llarp.models.checks import loading
from llarp.models.encoders import Encoder
from llarp.models.pixels import PixelMap
from llarp_base.errors import InputError
from llarp_base.storage import user_path

ARCHITECTURES = {"vc1-base": "vit_base_patch16_224", "vc1-large": "vit_large_patch16_224"}
FILE = "pytorch_model.bin"
# timm's default for these architectures, 0.5, is wrong for VC-1.
_MEAN = timm.data.IMAGENET_DEFAULT_MEAN
_DEVIATION = timm.data.IMAGENET_DEFAULT_STD


class _Ignored:
    """Takes the place of whatever a checkpoint holds besides tensors, such as its training settings."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def repository(name: str) -> str:
    return f"facebook/{name}"


def load_vc1(name: str, file: str | None, commit: str | None) -> Encoder:
    """Its output is the class token after the final norm."""
    if file is None:
        with loading("vision model", repository(name), "policy.vision_file"):
            file = hf_hub_download(repository(name), FILE, revision=commit)
    path = user_path(file)
    with loading("VC-1 checkpoint", file, "policy.vision_file"):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Ignored, name) for name in names]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    with torch.device("meta"):
        model = timm.create_model(ARCHITECTURES[name], num_classes=0)
    try:
        weights = {
            k: v for k, v in checkpoint["model"].items() if "decoder" not in k and "mask_token" not in k
        }
        model.load_state_dict(weights, strict=True, assign=True)
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{file} does not hold the weights of {name} under 'model': {error!s:.300}"
        ) from error
    return Encoder(model, PixelMap(_MEAN, _DEVIATION))


def resize_and_crop(frames_NCHW: Tensor) -> Tensor:
    cropped: Tensor = center_crop(resize(frames_NCHW, [256], InterpolationMode.BICUBIC), [224])
    return cropped
