"""Loads image encoders in timm's format and in transformers', and makes the second look like the first."""

import inspect
import math
import os
import re
from typing import Any, NamedTuple

import timm
import torch
from timm.data.config import resolve_model_data_config
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

from llarp.models.checks import checked_model, is_finite, loading
from llarp.models.pixels import PixelMap
from llarp.models.preprocessing import Preprocessing
from llarp.models.random_weights import PREFIX, fixed_seed, is_random
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path


class Encoder(NamedTuple):
    model: nn.Module
    """Called, it gives one vector for a frame. Its `forward_features` gives the patches."""
    pixels: PixelMap


def split_stage(name: str) -> tuple[str, list[int] | None]:
    """A vision model's name, and the stages whose features `NAME:stageN` or `NAME:stageN+M` takes."""
    cut = re.fullmatch(r"(.+):stage(\d{1,2}(?:\+\d{1,2})*)", name)
    return (cut[1], sorted(set(map(int, cut[2].split("+"))))) if cut else (name, None)


def load_encoder(
    name: str, image_size: int, stages: list[int] | None, commit: str | None, preprocessing: Preprocessing
) -> Encoder:
    if not _is_for_transformers(name, commit):
        model = load_timm_model(name, image_size, stages, commit)
        data = resolve_model_data_config(model)
        return Encoder(model, PixelMap(data["mean"], data["std"]))
    if stages:
        raise InputError(f"only a timm model can be cut at a stage. Set policy.vision={name}.")
    with loading("vision model", name, "policy.vision"), fixed_seed():
        whole = checked_model(AutoModel, os.path.expanduser(name), revision=commit, dtype=torch.float32)
    tower = whole.get_encoder(modality="image")
    if "pixel_values" not in inspect.signature(tower.forward).parameters:
        raise InputError(
            f"{name} is a {whole.config.model_type} model, with no encoder that takes whole frames."
        )
    return Encoder(_Tower(tower), preprocessing.pixel_map(name, commit, whole.config.model_type))


def timm_repository(name: str) -> str | None:
    """Where on the Hub the weights are of a model that timm knows by name."""
    known = name.removeprefix("timm/")
    if not timm.is_model(known):
        raise unknown("vision model", known, timm.list_models())
    config = timm.get_pretrained_cfg(known)
    return config.hf_hub_id if config else None


def load_timm_model(
    name: str, image_size: int, stages: list[int] | None = None, commit: str | None = None
) -> nn.Module:
    """A timm model without its classifier, or else the maps of some `stages`."""
    source = name.removeprefix(PREFIX).removeprefix("timm/")
    options: dict[str, Any] = {"pretrained": not is_random(name)}
    if (folder := user_path(name)).is_dir():
        source = f"local-dir:{folder}"
        if (weights := folder / "model.safetensors").exists():
            # From a folder, timm hands any file to torch.load, which in torch 2.11 cannot read this kind.
            options["pretrained_cfg_overlay"] = {"source": "", "file": str(weights)}
    elif "/" in source or ":" in source:
        source = source if ":" in source else f"hf-hub:{source}"
        source = f"{source.partition('@')[0]}@{commit}" if commit else source
    elif not timm.is_model(source):
        raise unknown("vision model", source, timm.list_models())
    elif commit:
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{timm_repository(source)}@{commit}"}
    with loading("vision model", name, "policy.vision"), fixed_seed():
        # Only with its classifier does timm insist that the stored weights are the model's, and no others.
        with torch.device("meta" if is_random(name) else "cpu"):
            whole: Any = timm.create_model(source, **options)
        if whole.pretrained_cfg.get("fixed_input_size"):
            options["img_size"] = image_size
        del whole
        cut: dict[str, Any] = {"features_only": True, "out_indices": stages} if stages else {"num_classes": 0}
        model = timm.create_model(source, **cut, **options)
    if not all(map(is_finite, model.parameters())):
        raise InputError(f"{name} has weights that are not finite.")
    return model


def prefix_tokens(model: nn.Module, tokens: int) -> int:
    """How many of a ViT's `tokens` are no patch."""
    if not isinstance(model, _Tower):
        return int(getattr(model, "num_prefix_tokens", 0))
    # Beside its registers it has a square of patches, and at most a class and a distillation token.
    registers = getattr(model.tower.config, "num_register_tokens", 0)
    return tokens - math.isqrt(tokens - registers) ** 2


class _Tower(nn.Module):
    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower
        stretches = "interpolate_pos_encoding" in inspect.signature(tower.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if stretches else {}

    def forward(self, pixels: Tensor) -> Tensor:
        """The model's own pooled output, or else the mean of its patches."""
        output = self.tower(pixel_values=pixels, **self._options)
        pooled = getattr(output, "pooler_output", None)
        features: Tensor = output.last_hidden_state.mean(dim=1) if pooled is None else pooled.flatten(1)
        return features

    def forward_features(self, pixels: Tensor) -> Tensor:
        patches: Tensor = self.tower(pixel_values=pixels, **self._options).last_hidden_state
        return patches


def _is_for_transformers(name: str, commit: str | None) -> bool:
    on_the_hub = "/" in name and ":" not in name and not name.startswith("timm/")
    if not (user_path(name).is_dir() or on_the_hub):
        return False
    with loading("vision model", name, "policy.vision"):
        config, _ = PreTrainedConfig.get_config_dict(os.path.expanduser(name), revision=commit)
    return str(config.get("model_type", "timm_wrapper")) != "timm_wrapper"
