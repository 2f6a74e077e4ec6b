"""Loads a language model a layer at a time, so that no rank ever holds more than its share and one layer."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from llarp.models.adapters import is_adapter
from llarp.models.checks import check_tokenizer, check_unused, loading
from llarp.models.loading import language_config, load_tokenizer
from llarp.models.preprocessing import LIBRARY, Preprocessing
from llarp.models.random_weights import drawn, is_random
from llarp.models.sharding import Shards
from llarp.models.stock_layers import layers_name
from llarp.models.tokens import Tokeniser, random_tokeniser
from llarp_base.errors import InputError
from llarp_base.storage import user_path


def load_sharded(
    name: str,
    layers: int | None,
    dtype: torch.dtype,
    with_head: bool,
    shards: Shards,
    commit: str | None = None,
    preprocessing: Preprocessing = LIBRARY,
) -> tuple[Any, Tokeniser]:
    """As `load_language_model`. Every rank has the embeddings and the output layer whole."""
    if is_adapter(name):
        raise InputError(
            f"shard=true needs a whole model, and {name} is an adapter. Merge it with peft first."
        )
    config = language_config(name, layers, commit=commit)
    config.tie_word_embeddings = is_random(name) or getattr(config, "tie_word_embeddings", False)
    with loading("language model", name, "policy.language"):
        whole = _without_weights(AutoModelForCausalLM if with_head else AutoModel, config, dtype)
        places = {} if is_random(name) else _places(name, commit, whole.base_model_prefix)
        read = (
            _random_weights(whole)
            if is_random(name)
            else _stored_weights(name, places, whole.base_model_prefix)
        )
        if places:
            _check_all_used(name, places, whole, is_cut=layers is not None)
            _fill_buffers(whole, places, read)
        decoder = whole.get_decoder()
        paths = {module: path for path, module in whole.named_modules()}
        for layer in getattr(decoder, layers_name(decoder)):
            _fill(layer, f"{paths[layer]}.", read, shards.device)
            shards.add(layer)
        if with_head and config.tie_word_embeddings:
            embeddings = whole.get_input_embeddings()
            head = whole.get_output_embeddings()
            _fill(embeddings, f"{paths[embeddings]}.", read, shards.device)
            if f"{paths[head]}.weight" in places:
                _fill(head, f"{paths[head]}.", read, shards.device)
            # As in transformers, an output layer that is stored with other values stays apart.
            if head.weight.is_meta or head.weight.equal(embeddings.weight):
                head.weight = embeddings.weight
        _fill(whole, "", read, shards.device)
        if is_random(name):
            return whole, random_tokeniser(config)
        tokenizer = load_tokenizer(name, commit)
        check_tokenizer(tokenizer, whole, name)
    return whole, preprocessing.tokeniser(tokenizer, whole)


Places = dict[str, tuple[Path, str]]
"""For each stored weight, by its name without the base model's prefix: its file, and its name there."""
Read = Callable[[str, Tensor], Tensor]
"""From a weight's name, and an empty one like it."""


def _without_weights(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its buffers are real, since few of them are stored."""

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return nn.Parameter(weight.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        return kind.from_config(config, dtype=dtype, trust_remote_code=False)


def _fill(module: nn.Module, prefix: str, read: Read, device: torch.device) -> None:
    empty = {name: weight for name, weight in module.named_parameters() if weight.is_meta}
    weights = {name: read(prefix + name, like).to(device, like.dtype) for name, like in empty.items()}
    module.load_state_dict(weights, strict=False, assign=True)


def _random_weights(whole: Any) -> Read:
    scale = whole.config.initializer_range
    return lambda key, like: drawn(key.removeprefix("model."), like, scale) + (like.ndim == 1)


def _places(name: str, commit: str | None, prefix: str) -> Places:
    places: Places = {}
    for file in _weight_files(name, commit):
        with safe_open(file, "pt") as stored:
            places |= {key.removeprefix(f"{prefix}."): (file, key) for key in list(stored.keys())}
    return places


def _weight_files(name: str, commit: str | None) -> list[Path]:
    """Those that transformers would read."""

    def fetched(file: str) -> Path:
        if user_path(name).is_dir():
            return (user_path(name) / file).resolve(strict=True)
        return Path(hf_hub_download(name, file, revision=commit))

    with suppress(EntryNotFoundError, FileNotFoundError):
        return [fetched("model.safetensors")]
    try:
        index = json.loads(fetched("model.safetensors.index.json").read_bytes())
    except (EntryNotFoundError, FileNotFoundError) as error:
        raise InputError(f"shard=true needs weights in model*.safetensors, and {name} has none.") from error
    return [fetched(file) for file in sorted(set(index["weight_map"].values()))]


def _check_all_used(name: str, places: Places, whole: Any, is_cut: bool) -> None:
    own = {key.removeprefix(f"{whole.base_model_prefix}.") for key in whole.state_dict()}
    unused = [stored for key, (_, stored) in places.items() if key not in own]
    harmless = whole._keys_to_ignore_on_load_unexpected or ()
    check_unused([key for key in unused if not any(re.search(x, key) for x in harmless)], whole, name, is_cut)


def _fill_buffers(whole: Any, places: Places, read: Read) -> None:
    """Some are learned, such as the bias of a router among experts."""
    persistent = whole.state_dict()
    for key, buffer in whole.named_buffers():
        if key in persistent and key.removeprefix(f"{whole.base_model_prefix}.") in places:
            buffer.copy_(read(key, buffer))


def _stored_weights(name: str, places: Places, prefix: str) -> Read:
    def read(key: str, like: Tensor) -> Tensor:
        if (place := places.get(key.removeprefix(f"{prefix}."))) is None:
            raise InputError(
                f"shard=true needs a plain language model in model*.safetensors, and {name} lacks {key}."
            )
        # A file that stayed open would keep every page that was read from it in this process.
        with safe_open(place[0], "pt") as stored:
            weight: Tensor = stored.get_tensor(place[1]).clone()
        if weight.shape != like.shape or not weight.isfinite().all():
            raise InputError(f"in {name}, {key} is not finite, or does not fit its config.json.")
        return weight

    return read
