"""A PEFT adapter's folder, merged into its base model."""

import json
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llarp.models.checks import is_cut_off, is_finite
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_PROBE_TOKENS = 8


class Base(NamedTuple):
    name: str
    revision: str | None = None


def is_adapter(name: str) -> bool:
    return (user_path(name) / "adapter_config.json").is_file()


def has_tokenizer(folder: str) -> bool:
    return (user_path(folder) / "tokenizer_config.json").is_file()


def base_of(name: str, commit: str | None = None) -> Base:
    """Where the configuration and most weights are: in the model itself, or in the one that it adapts."""
    if not is_adapter(name):
        return Base(os.path.expanduser(name), commit)
    config = json.loads((user_path(name) / "adapter_config.json").read_bytes())
    return Base(os.path.expanduser(config["base_model_name_or_path"]), commit or config.get("revision"))


@torch.no_grad()
def merge_adapter(whole: Any, folder: str, tokenizer: Any, is_cut: bool) -> bool:
    """`whole` then computes what peft's model of the two does. Returns whether that untied its embeddings."""
    import peft  # Slow to import.

    config = peft.PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning:
        raise InputError(f"{folder} is a learned prompt, which cannot be merged into a model's weights.")
    stored = peft.load_peft_weights(folder, device="cpu")
    # An adapter names its weights after the model that it was made for, with or without an output layer.
    children = dict(whole.named_children())
    model = whole if any(key.split(".")[2] in children for key in stored) else whole.base_model
    with torch.random.fork_rng(devices=[]):
        _resize_embeddings(whole, model, stored, tokenizer, folder)
        plain_ends = _ends(whole)
        adapted = peft.PeftModel(model, config)
    report: Any = peft.set_peft_model_state_dict(adapted, stored)
    # A weight that two layers share is stored once, and listed here once.
    distinct = dict(adapted.named_parameters())
    unfit = [key for key in report.missing_keys if ".default" in key and key in distinct]
    unfit += [key for key in report.unexpected_keys if not (is_cut and is_cut_off(key, adapted))]
    if unfit:
        raise InputError(f"the adapter in {folder} does not fit its base model, at {min(unfit)}.")

    expected = _probe(whole.eval())
    embeddings, head = plain_ends
    unties = _ends(whole) != plain_ends and head.weight is embeddings.weight
    if unties:
        # Merging into one end would change the other too.
        head.weight = nn.Parameter(head.weight.clone())
        whole.config.tie_word_embeddings = False
    adapted.merge_and_unload()
    if not all(is_finite(end.weight) for end in _ends(whole)):
        raise InputError(
            f"the adapter in {folder} has added tokens, and lacks their embeddings or their rows of the "
            "output layer. Merge it with peft where it was tuned, and give the merged model's folder."
        )
    tolerance = 1e-3 if whole.dtype == torch.float32 else 0.1
    if not (_probe(whole) - expected).norm() <= tolerance * expected.norm():
        raise InputError(
            f"merged, the adapter in {folder} would compute something else than in peft. Give a whole "
            "model's folder."
        )
    return unties


def _resize_embeddings(
    whole: Any, model: Any, stored: dict[str, Tensor], tokenizer: Any, folder: str
) -> None:
    """To the size that the adapter was tuned with. New rows are NaN until its weights fill them."""
    embeddings = whole.get_input_embeddings()
    before = len(embeddings.weight)
    path = next(path for path, module in model.named_modules() if module is embeddings)
    keys = f"base_model.model.{path}.weight", f"base_model.model.{path}.base_layer.weight"
    sizes = [len(stored[key]) for key in keys if key in stored]
    words = set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids)
    needed = max(words, default=0) + 1 if has_tokenizer(folder) else before
    rows = max(sizes, default=max(before, needed))
    if rows != before:
        whole.resize_token_embeddings(rows, mean_resizing=False)
        for end in _ends(whole):
            end.weight[before:] = torch.nan


def _ends(whole: Any) -> list[Any]:
    return [whole.get_input_embeddings(), whole.get_output_embeddings()]


def _probe(whole: Any) -> Tensor:
    """The logits for tokens from all over the vocabulary."""
    last = whole.config.get_text_config().vocab_size - 1
    tokens = torch.linspace(0, last, _PROBE_TOKENS).long()
    logits: Tensor = whole(input_ids=tokens[None], use_cache=False).logits.float()
    return logits
