"""A frozen encoder's embedding of a sentence: the mean of its tokens' states, with length 1."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from language_rearrangement import InputError
from llarp.models.checks import check_tokenizer, checked_model, loading
from llarp.models.loading import load_language_model
from llarp.models.onednn import prepack
from llarp.models.random_weights import is_random

_BATCH = 64


class Sentences:
    """It runs on the CPU, and keeps every embedding."""

    def __init__(self, name: str) -> None:
        self._encode: Callable[[str], list[int]]
        if is_random(name):
            self._model, words = load_language_model(name, None, torch.float32)
            self._encode = lambda text: words.start + words.encode(text)
        else:
            with loading("sentence encoder", name, "encoder"):
                tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
                self._model = checked_model(AutoModel, os.path.expanduser(name))
                check_tokenizer(tokenizer, self._model, name)
            self._encode = lambda text: tokenizer(text)["input_ids"]
        if self._model.config.is_encoder_decoder:
            raise InputError(f"encoder must be an encoder alone, such as BERT, and {name} has a decoder too.")
        prepack(self._model.requires_grad_(False))
        self._known: dict[str, NDArray[np.float32]] = {}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        by_length: dict[int, dict[str, list[int]]] = defaultdict(dict)
        for text in dict.fromkeys(text for text in texts if text not in self._known):
            tokens = self._encode(text)
            by_length[len(tokens)][text] = tokens
        for alike in by_length.values():
            batches = torch.tensor(list(alike.values())).split(_BATCH)
            means_ND = torch.cat(
                [self._model(batch).last_hidden_state.float().mean(dim=1) for batch in batches]
            )
            self._known |= zip(alike, normalize(means_ND, dim=1).numpy(), strict=True)
        return np.stack([self._known[text] for text in texts])
