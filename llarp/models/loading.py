"""Loads language models by name, and says what is wrong when it cannot."""

import inspect
import os
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from llarp.models.adapters import base_of, has_tokenizer, is_adapter
from llarp.models.checks import check_tokenizer, checked_model, loading
from llarp.models.preprocessing import LIBRARY, Preprocessing
from llarp.models.random_weights import is_random, random_config, random_llama, randomise
from llarp.models.tokens import Tokeniser, random_tokeniser
from llarp_base.errors import InputError

# transformers renamed it within the versions that we support.
CACHE_ARGUMENT = (
    "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
)


def language_config(
    name: str, layers: int | None, setting: str = "policy.language", commit: str | None = None
) -> Any:
    """The model's configuration, with its language model cut to its first `layers`."""
    config = random_config(name) if is_random(name) else stored_config(name, setting, commit)
    text = config.get_text_config()
    if config.is_encoder_decoder or not (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_vlm(config)
    ):
        raise InputError(f"{name} is a {config.model_type} model; {setting} needs a decoder-only one.")
    if layers is not None:
        if layers > text.num_hidden_layers:
            raise InputError(
                f"{setting.partition('.')[0]}.layers is {layers}, but the model has {text.num_hidden_layers}."
            )
        _cut(text, layers)
    return config


def stored_config(name: str, setting: str, commit: str | None) -> Any:
    with loading("language model", name, setting):
        base = base_of(name, commit)
        return AutoConfig.from_pretrained(base.name, revision=base.revision, trust_remote_code=False)


def is_t5(name: str, commit: str | None = None) -> bool:
    """Its encoder can embed a sentence for the LSTM."""
    return not is_random(name) and stored_config(name, "policy.language", commit).model_type == "t5"


def empty_model(name: str, commit: str | None, layers: int | None = None) -> Any:
    """The model with its output layer, and with no weights."""
    config = language_config(name, layers, commit=commit)
    kind: Any = AutoModelForImageTextToText if is_vlm(config) else AutoModelForCausalLM
    with loading("language model", name, "policy.language"), torch.device("meta"):
        return kind.from_config(config)


def load_language_model(
    name: str,
    layers: int | None,
    dtype: torch.dtype,
    pretrained: str = "all",
    with_head: bool = False,
    *,
    commit: str | None = None,
    preprocessing: Preprocessing = LIBRARY,
) -> tuple[Any, Tokeniser]:
    """`pretrained` names weights to keep: all, embeddings or none. Others are random.

    `commit` is that of the model on the Hub, or of an adapter's base model there.
    """
    whole, tokeniser = _load(name, "policy.language", layers, dtype, with_head, commit, preprocessing)
    if pretrained != "all" and not is_random(name):
        randomise(whole.get_decoder(), keep_embeddings=pretrained == "embeddings")
        if with_head and pretrained == "none":
            whole.get_output_embeddings().weight = whole.get_input_embeddings().weight
    return whole if with_head else whole.get_decoder(), tokeniser


def load_causal_model(
    name: str,
    dtype: torch.dtype,
    setting: str,
    *,
    layers: int | None = None,
    random_layers: bool = False,
    commit: str | None = None,
    preprocessing: Preprocessing = LIBRARY,
    for_numbers: bool = False,
) -> tuple[Any, Tokeniser]:
    """With the output embeddings. `setting` is the one that a message should name."""
    whole, tokeniser = _load(name, setting, layers, dtype, True, commit, preprocessing, for_numbers)
    if random_layers and not is_random(name):
        randomise(whole.get_decoder(), keep_embeddings=True)
    return whole, tokeniser


def load_pretrained(
    kind: Any,
    name: str,
    setting: str,
    commit: str | None,
    preprocessing: Preprocessing,
    is_cut: bool = False,
    for_numbers: bool = False,
    **options: Any,
) -> tuple[Any, Tokeniser]:
    with loading("language model", name, setting):
        tokenizer = load_tokenizer(name, commit)
        base = base_of(name, commit)
        model = checked_model(kind, base.name, is_cut, revision=base.revision, **options)
    if hasattr(model, "peft_config"):
        raise InputError(
            f"{base.name} holds a PEFT adapter. Give the adapter's own local folder as {setting}."
        )
    if is_adapter(name):
        with loading("PEFT adapter", name, setting):
            preprocessing.merge_adapter(model, os.path.expanduser(name), tokenizer, is_cut)
    check_tokenizer(tokenizer, model, name, for_numbers)
    return model, preprocessing.tokeniser(tokenizer, model)


def load_tokenizer(name: str, commit: str | None) -> Any:
    if has_tokenizer(name):
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    base = base_of(name, commit)
    return AutoTokenizer.from_pretrained(base.name, revision=base.revision, trust_remote_code=False)


def _load(
    name: str,
    setting: str,
    layers: int | None,
    dtype: torch.dtype,
    with_head: bool,
    commit: str | None,
    preprocessing: Preprocessing,
    for_numbers: bool = False,
) -> tuple[Any, Tokeniser]:
    config = language_config(name, layers, setting, commit)
    if is_random(name):
        return random_llama(config, dtype, with_head), random_tokeniser(config)
    kind: Any = AutoModel
    if with_head or is_adapter(name):
        kind = AutoModelForImageTextToText if is_vlm(config) else AutoModelForCausalLM
    is_cut = layers is not None
    return load_pretrained(
        kind, name, setting, commit, preprocessing, is_cut, for_numbers, config=config, dtype=dtype
    )


def is_vlm(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _cut(config: Any, layers: int) -> None:
    config.num_hidden_layers = layers
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:layers]
