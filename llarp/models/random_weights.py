"""Models with random weights, for tests, benchmarks and controls. They come out the same every time."""

import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

from llarp.common.memory import check_fits
from llarp_base.errors import InputError

PREFIX = "random:"
_SHAPE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_MOST_LAYERS = 1024
_NAMED_SHAPES = {
    "tiny": "2x32x64x4x2",
    "135m": "30x576x1536x9x3",
    "7b": "32x4096x11008x32x32",
    "13b": "40x5120x13824x40x40",
}


def is_random(name: str) -> bool:
    return name.startswith(PREFIX)


def random_config(name: str) -> LlamaConfig:
    shape = name.removeprefix(PREFIX)
    numbers = _NAMED_SHAPES.get(shape, shape)
    if not re.fullmatch(r"[1-9]\d{0,5}(x[1-9]\d{0,5}){4}", numbers):
        raise InputError(
            f"unknown random language model {shape!r}. Give {', '.join(_NAMED_SHAPES)}, or "
            "LAYERSxWIDTHxMLP_WIDTHxHEADSxKEY_HEADS."
        )
    layers, width, _, heads, key_heads = sizes = list(map(int, numbers.split("x")))
    if width % (2 * heads) or heads % key_heads:
        raise InputError(
            f"in {shape}, the width must be a multiple of twice the heads, and those of the key heads."
        )
    if layers > _MOST_LAYERS:
        raise InputError(f"a random model has at most {_MOST_LAYERS:,} layers, not {layers:,}.")
    fields: dict[str, Any] = dict(zip(_SHAPE_FIELDS, sizes, strict=True))
    return LlamaConfig(vocab_size=4096, initializer_range=width**-0.5, **fields)


def random_llama(config: Any, dtype: torch.dtype, with_head: bool) -> Any:
    with torch.device("meta"):
        model = LlamaModel(config).to(dtype)
        whole = LlamaForCausalLM(config) if with_head else None
    check_fits(sum(weight.nbytes for weight in model.parameters()), "that model", "Choose a smaller shape.")
    model.rotary_emb = type(model.rotary_emb)(config)
    randomise(model)
    if whole is None:
        return model
    whole.model = model
    whole.lm_head.weight = model.embed_tokens.weight
    return whole


def hashed_words(text: str, vocabulary: int) -> list[int]:
    return [zlib.crc32(word.encode()) % vocabulary for word in re.findall(r"\w+|\S", text.lower())]


def drawn(name: str, like: Tensor, scale: float) -> Tensor:
    if like.ndim == 1:
        return torch.zeros(like.shape, dtype=like.dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(like.shape, generator=generator).mul_(scale).to(like.dtype)


def randomise(model: Any, keep_embeddings: bool = False) -> None:
    """The weights are drawn one by one, so that a 7B model never exists whole in fp32."""
    kept = model.get_input_embeddings().weight if keep_embeddings else None
    old = {name: weight for name, weight in model.named_parameters() if weight is not kept}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        new = pool.map(partial(drawn, scale=model.config.initializer_range), old, old.values())
    model.load_state_dict(dict(zip(old, new, strict=True)), strict=False, assign=True)
    for module in model.modules():
        # A norm starts at one in most families, and at zero in those that add one to it.
        if "Norm" in type(module).__name__:
            model._init_weights(module)


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Frozen weights are never saved, so random ones have to come out the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
