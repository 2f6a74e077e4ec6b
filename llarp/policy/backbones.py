"""Loads the frozen models by name, and says what is wrong when it cannot."""

import inspect
import os
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaModel

from language_rearrangement.errors import InputError, unknown
from language_rearrangement.storage import user_path

# transformers renamed it within the versions that we support.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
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

    def encode_after_word(self, text: str) -> list[int]:
        """As `text` is split inside a sentence, which some tokenisers do differently from a start."""
        return self.encode(f"the{text}")[len(self.encode("the")) :]


def is_random(name: str) -> bool:
    return name.startswith(_RANDOM)


def split_stage(name: str) -> tuple[str, int | None]:
    """A vision model's name, and the stage after which `NAME:stageN` cuts it."""
    cut = re.fullmatch(r"(.+):stage(\d{1,2})", name)
    return (cut[1], int(cut[2])) if cut else (name, None)


def language_config(name: str, layers: int | None, setting: str = "policy.language") -> LlamaConfig:
    """The model's shape, cut to its first `layers`."""
    config: transformers.PreTrainedConfig
    if is_random(name):
        config = _random_config(name.removeprefix(_RANDOM))
    else:
        with loading("language model", name, setting):
            config = AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    if not isinstance(config, LlamaConfig):
        raise InputError(f"{name} is a {config.model_type} model; {setting} needs a LLaMA one.")
    if layers is not None and layers > config.num_hidden_layers:
        raise InputError(
            f"{setting.partition('.')[0]}.layers is {layers}, but the model has {config.num_hidden_layers}."
        )
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def load_language_model(
    name: str, layers: int | None, dtype: torch.dtype, pretrained: str = "all"
) -> tuple[LlamaModel, Tokeniser]:
    """`pretrained` says which of the weights to keep: all, embeddings or none. The others are random."""
    config = language_config(name, layers)
    if is_random(name):
        return _random_language_model(config, dtype)
    model, tokeniser = load_pretrained(LlamaModel, name, "policy.language", config=config, dtype=dtype)
    if pretrained != "all":
        _randomise(model, keep="embed_tokens" if pretrained == "embeddings" else None)
    return model, tokeniser


def load_causal_model(
    name: str, dtype: torch.dtype, setting: str, *, layers: int | None = None, random_layers: bool = False
) -> tuple[LlamaForCausalLM, Tokeniser]:
    """With the output embeddings. `setting` is the one that a message should name."""
    config = language_config(name, layers, setting)
    if is_random(name):
        with torch.device("meta"):
            whole = LlamaForCausalLM(config)
        whole.model, tokeniser = _random_language_model(config, dtype)
        whole.lm_head.weight = whole.model.embed_tokens.weight
        return whole, tokeniser
    whole, tokeniser = load_pretrained(LlamaForCausalLM, name, setting, config=config, dtype=dtype)
    if random_layers:
        _randomise(whole.model, keep="embed_tokens")
    return whole, tokeniser


def load_pretrained(kind: Any, name: str, setting: str, **options: Any) -> tuple[Any, Tokeniser]:
    source = os.path.expanduser(name)
    with loading("language model", name, setting):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise InputError(f"{name} lacks weights, such as {min(report['missing_keys'])}.")

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"])

    return model, Tokeniser(encode, [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id])


def identity(name: str) -> object:
    """Changes whenever the model behind `name` does."""
    revision = getattr(language_config(name, None, "policy.reader"), "_commit_hash", None)
    folder = user_path(name)
    files = sorted(path for path in folder.glob("*") if path.is_file())
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files] or (
        name,
        revision,
    )


def load_vision_model(name: str, image_size: int, stage: int | None = None) -> nn.Module:
    """A timm model without its classifier, or else cut after `stage`."""
    source = name.removeprefix(_RANDOM).removeprefix("timm/")
    if (folder := user_path(name)).is_dir():
        source = f"local-dir:{folder}"
    elif "/" in source and ":" not in source:
        source = f"hf-hub:{source}"
    elif ":" not in source and not timm.is_model(source):
        raise unknown("vision model", source, timm.list_models())
    with loading("vision model", name, "policy.vision"), _fixed_seed():
        with torch.device("meta"):
            fixed_size = timm.create_model(source).pretrained_cfg.get("fixed_input_size")  # type: ignore[union-attr,operator]
        size: dict[str, Any] = {"img_size": image_size} if fixed_size else {}
        cut = {"num_classes": 0} if stage is None else {"features_only": True, "out_indices": [stage]}
        return timm.create_model(source, pretrained=not is_random(name), **cut, **size)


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
        model = LlamaModel(config).to(dtype)
    model.rotary_emb = type(model.rotary_emb)(config)
    _randomise(model)

    def encode(text: str) -> list[int]:
        return [zlib.crc32(word.encode()) % config.vocab_size for word in re.findall(r"\w+|\S", text.lower())]

    return model, Tokeniser(encode, [0])


def _randomise(model: LlamaModel, keep: str | None = None) -> None:
    """The same weights every time, drawn one by one so that a 7B model never exists whole in fp32."""

    def draw(name: str, like: Tensor) -> Tensor:
        if like.ndim == 1:
            return torch.full(like.shape, "norm" in name, dtype=like.dtype)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return (
            torch.randn(like.shape, generator=generator).mul_(model.config.initializer_range).to(like.dtype)
        )

    old = {name: weight for name, weight in model.named_parameters() if name.partition(".")[0] != keep}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        drawn = dict(zip(old, pool.map(draw, old, old.values()), strict=True))
    model.load_state_dict(drawn, strict=False, assign=True)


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
