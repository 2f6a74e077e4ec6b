"""A frozen encoder's view of a sentence: its tokens' states, or their mean with length 1."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

from llarp.models.checks import check_tokenizer, checked_model, loading
from llarp.models.kernels.onednn import prepack
from llarp.models.loading import load_language_model
from llarp.models.random_weights import is_random
from llarp_base.errors import InputError

Embed = Callable[[Sequence[str]], NDArray[np.float32]]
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
        self._means: dict[str, NDArray[np.float32]] = {}
        self._states: dict[str, Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        for text, states_TD in self._read(text for text in texts if text not in self._means):
            self._means[text] = normalize(states_TD.mean(dim=0), dim=0).numpy()
        return np.stack([self._means[text] for text in texts])

    def by_token(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Texts by tokens by features, with zeros after each text's end."""
        self._states |= dict(self._read(text for text in texts if text not in self._states))
        return pad_sequence([self._states[text] for text in texts], batch_first=True).numpy()

    def _read(self, texts: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        by_length: dict[int, dict[str, list[int]]] = defaultdict(dict)
        for text in dict.fromkeys(texts):
            tokens = self._encode(text)
            by_length[len(tokens)][text] = tokens
        for alike in by_length.values():
            batches = torch.tensor(list(alike.values())).split(_BATCH)
            states = (row for batch in batches for row in self._model(batch).last_hidden_state.float())
            yield from zip(alike, states, strict=True)
