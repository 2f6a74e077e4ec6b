"""Checks that a model's parts fit each other, and says why one cannot be loaded."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub
from torch import Tensor, nn

from llarp_base.errors import InputError
from llarp_base.storage import user_path

_PROBE = "move", "the", "apple", "to", "sofa", "go", "red", "a"
_OF_THE_HUB = hub.HfHubHTTPError, hub.LocalEntryNotFoundError, hub.OfflineModeIsEnabled, ConnectionError
_OF_THE_DISK = errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR, errno.EDQUOT
_POINTER = b"version https://git-lfs"
# Constants that older versions of transformers stored, and the token for masked patches in pretraining.
_NO_WEIGHT = re.compile(
    r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|position_ids|mask_token)$"
)
_log = logging.getLogger(__name__)


def checked_model(kind: Any, source: str, is_cut: bool = False, **options: Any) -> Any:
    """transformers would fill in what is missing at random, and drop what is left over."""
    options |= {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = kind.from_pretrained(source, **options)
    for key, stored, expected in sorted(report["mismatched_keys"]):
        raise InputError(
            f"the weights of {source} do not fit its config.json: {key} is {list(stored)}, "
            f"not {list(expected)}."
        )
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise InputError(f"{source} lacks weights, such as {min(missing)}.")
    if report["missing_keys"]:
        # A classifier's checkpoint has no pooler, and one with random weights would pass for trained.
        model.pooler = None
    check_unused(report["unexpected_keys"], model, source, is_cut)
    for key, weight in model.named_parameters():
        if not is_finite(weight):
            raise InputError(f"{source} has weights that are not finite, in {key}.")
    return model


def is_finite(weight: Tensor) -> bool:
    return not weight.numel() or bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def check_unused(keys: Iterable[str], model: Any, source: str, is_cut: bool) -> None:
    """`keys` are stored, and `model` has no place for them. Only heads and cut layers may be so."""
    prefix = f"{model.base_model_prefix}."
    own_parts = {key.partition(".")[0] for part in (model, model.base_model) for key in part.state_dict()}
    for key in sorted(keys):
        is_of_a_head = not key.startswith(prefix) and key.partition(".")[0] not in own_parts
        # A VLM may store its output layer within its language model.
        is_of_a_head |= "lm_head" in key.split(".") and "lm_head" not in own_parts
        if is_of_a_head or _NO_WEIGHT.search(key):
            continue
        if not is_cut_off(key.removeprefix(prefix), model.base_model):
            raise InputError(
                f"{source} has weights that its config.json has no place for, such as {key}, and would "
                "compute something else without them. If it is quantised, give the unquantised model. "
                "Otherwise mend config.json."
            )
        if not is_cut:
            raise InputError(f"{source} has weights for more layers than its config.json, such as {key}.")


def is_cut_off(key: str, model: nn.Module) -> bool:
    """Whether the weight is of a layer past the end of one of the model's stacks."""
    found = re.match(r"(.+?)\.(\d+)\.", key)
    stack = dict(model.named_modules()).get(found[1]) if found else None
    return bool(found and isinstance(stack, nn.ModuleList) and int(found[2]) >= len(stack))


def check_tokenizer(tokenizer: Any, model: Any, name: str, for_numbers: bool = False) -> None:
    """A model that is `for_numbers`, as a forecaster's is, need not know any word."""
    vocabulary = tokenizer.get_vocab()
    rows = len(model.get_input_embeddings().weight)
    words = sorted(set(vocabulary) - set(tokenizer.all_special_tokens), key=vocabulary.get)

    def distinct(texts: Any) -> int:
        return len({tuple(tokenizer(text, add_special_tokens=False)["input_ids"]) for text in texts})

    added = tokenizer("")["input_ids"]
    if not words or distinct([*_PROBE, *islice(words, 300)]) < 2:
        raise InputError(
            f"the tokenizer of {name} has no vocabulary, so every instruction would read alike. Add its "
            "tokenizer.json or tokenizer.model."
        )
    if (last := max(vocabulary[words[-1]], tokenizer.bos_token_id or 0, *added)) >= rows:
        raise InputError(
            f"the tokenizer of {name} has tokens up to number {last:,}, and the model has embeddings for "
            f"{rows:,}. They are not of one model."
        )
    if distinct(_PROBE) < 2 and not for_numbers:
        raise InputError(
            f"the tokenizer of {name} knows none of the words {', '.join(_PROBE)}, so instructions would "
            "read alike. Give the model its own tokenizer, or choose a model that reads English."
        )
    if len(vocabulary) < 0.8 * rows:
        message = "Warning: the tokenizer of %s has %s tokens for %s embeddings. Is it this model's?"
        _log.warning(message, name, len(vocabulary), rows)


@contextmanager
def loading(kind: str, name: str, setting: str) -> Iterator[None]:
    # Leaving out layers is deliberate, so transformers' report of unused weights would mislead.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The hub, the file readers and the model libraries share no base class.
        raise InputError(f"cannot load the {kind} {name!r}. {_explained(error, name, setting)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _explained(error: BaseException, name: str, setting: str) -> str:
    chain = [error]
    folder = user_path(name)
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < 20:
        chain.append(earlier)

    def first(*kinds: type[BaseException]) -> Any:
        return next((cause for cause in chain if isinstance(cause, kinds)), None)

    words = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    if first(hub.GatedRepoError):
        return "It is gated: accept its terms on huggingface.co, and run `hf auth login`."
    if not os.path.exists(folder) and (name.startswith((".", "/", "~")) or first(hub.HFValidationError)):
        return f"There is no such folder. Check the path, and give a local copy as {setting}."
    for file in sorted(folder.glob("*")) if os.path.isdir(folder) else ():
        is_small = os.access(file, os.R_OK) and file.is_file() and file.stat().st_size < 200
        if is_small and file.read_bytes().startswith(_POINTER):
            return f"{file.name} is only a pointer of Git LFS. Run `git lfs pull` there."
    if missing := first(ImportError):
        return f"It needs another package: {' '.join(str(missing).split()):.400}"
    unwritable = [e for e in chain if isinstance(e, OSError) and e.errno in _OF_THE_DISK]
    if unwritable and not os.path.exists(folder):
        return f"It cannot be stored ({unwritable[0]}). Set HF_HOME to a folder that can be written."
    if first(*_OF_THE_HUB) and not os.path.exists(folder):
        return f"Check the name and the network, or give a local copy as {setting}. ({words})"
    return words
