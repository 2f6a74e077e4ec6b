"""Loads the frozen models by name, and says what is wrong when it cannot."""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, LlamaConfig, LlamaModel

from language_rearrangement.errors import InputError, unknown

_RANDOM = "random:"
_SHAPE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_NAMED_SHAPES = {"tiny": "2x32x64x4x2", "135m": "30x576x1536x9x3", "7b": "32x4096x11008x32x32"}


class Tokeniser(NamedTuple):
    encode: Callable[[str], list[int]]
    """Plain text to tokens, with no special ones."""
    start: list[int]


def language_config(name: str, layers: int | None) -> LlamaConfig:
    """The model's shape, cut to its first `layers`."""
    config: transformers.PreTrainedConfig
    if name.startswith(_RANDOM):
        config = _random_config(name.removeprefix(_RANDOM))
    else:
        with loading("language model", name, "policy.language"):
            config = AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    if not isinstance(config, LlamaConfig):
        raise InputError(f"{name} is a {config.model_type} model; policy.language needs a LLaMA one.")
    if layers is not None and layers > config.num_hidden_layers:
        raise InputError(f"policy.layers is {layers}, but the model has {config.num_hidden_layers}.")
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def load_language_model(name: str, layers: int | None, dtype: torch.dtype) -> tuple[LlamaModel, Tokeniser]:
    config, source = language_config(name, layers), os.path.expanduser(name)
    if name.startswith(_RANDOM):
        return _random_language_model(config, dtype)
    with loading("language model", name, "policy.language"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        loaded: Any = LlamaModel.from_pretrained(source, config=config, dtype=dtype, output_loading_info=True)
    model, report = loaded
    if report["missing_keys"]:
        raise InputError(f"{name} lacks weights, such as {min(report['missing_keys'])}.")

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"])

    return model, Tokeniser(encode, [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id])


def load_vision_model(name: str, image_size: int) -> nn.Module:
    """A timm model without its classifier."""
    source = name.removeprefix(_RANDOM).removeprefix("timm/")
    if (folder := Path(name).expanduser()).is_dir():
        source = f"local-dir:{folder}"
    elif "/" in source and ":" not in source:
        source = f"hf-hub:{source}"
    elif ":" not in source and not timm.is_model(source):
        raise unknown("vision model", source, timm.list_models())
    with loading("vision model", name, "policy.vision"), _fixed_seed():
        with torch.device("meta"):
            fixed_size = timm.create_model(source).pretrained_cfg.get("fixed_input_size")  # type: ignore[union-attr,operator]
        size: dict[str, Any] = {"img_size": image_size} if fixed_size else {}
        return timm.create_model(source, pretrained=not name.startswith(_RANDOM), num_classes=0, **size)


def _random_config(shape: str) -> LlamaConfig:
    numbers = _NAMED_SHAPES.get(shape, shape)
    if not re.fullmatch(r"[1-9]\d{0,5}(x[1-9]\d{0,5}){4}", numbers):
        raise InputError(
            f"unknown random language model {shape!r}. Give {', '.join(_NAMED_SHAPES)}, or "
            "LAYERSxWIDTHxMLP_WIDTHxHEADSxKEY_HEADS."
        )
    _, width, _, heads, key_heads = sizes = list(map(int, numbers.split("x")))
    if width % (2 * heads) or heads % key_heads:
        raise InputError(
            f"in {shape}, the width must be a multiple of twice the heads, and those of the key heads."
        )
    fields: dict[str, Any] = dict(zip(_SHAPE_FIELDS, sizes, strict=True))
    return LlamaConfig(vocab_size=4096, initializer_range=width**-0.5, **fields)


def _random_language_model(config: LlamaConfig, dtype: torch.dtype) -> tuple[LlamaModel, Tokeniser]:
    with torch.device("meta"):
        model = LlamaModel(config)
    model.rotary_emb = type(model.rotary_emb)(config)

    def draw(name: str, like: Tensor) -> Tensor:
        if like.ndim == 1:
            return torch.ones(like.shape, dtype=dtype)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randn(like.shape, generator=generator).mul_(config.initializer_range).to(dtype)

    # Weight by weight, so that a 7B model never exists whole in fp32, and takes seconds on many cores.
    shapes = dict(model.named_parameters())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        weights = dict(zip(shapes, pool.map(draw, shapes, shapes.values()), strict=True))
    model.load_state_dict(weights, assign=True)

    def encode(text: str) -> list[int]:
        return [zlib.crc32(word.encode()) % config.vocab_size for word in re.findall(r"\w+|\S", text.lower())]

    return model, Tokeniser(encode, [0])


@contextmanager
def _fixed_seed() -> Iterator[None]:
    """Frozen weights are never saved, so random ones have to come out the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def loading(kind: str, name: str, setting: str) -> Iterator[None]:
    # Leaving out layers is deliberate, so transformers' report of unused weights would mislead.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub, the file readers and the model libraries share no base class.
        fix = f"Check the name and the network, or give a local copy as {setting}."
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            fix = "It is gated: accept its terms on huggingface.co, and run `hf auth login`."
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the {kind} {name!r}. {fix} ({cause})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
