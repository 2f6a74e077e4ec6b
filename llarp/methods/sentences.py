"""A frozen encoder's embedding of a sentence: the mean of its tokens' states, with length 1."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from language_rearrangement import InputError
from llarp.policy.backbones import is_random, load_language_model, loading


class Sentences:
    """It keeps every embedding. Each sentence is read alone, so that no batch changes its last bits."""

    def __init__(self, name: str) -> None:
        if is_random(name):
            self._model, words = load_language_model(name, None, torch.float32)
            self._encode = lambda text: words.start + words.encode(text)
        else:
            with loading("sentence encoder", name, "encoder"):
                tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
                self._model = AutoModel.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
            self._encode = lambda text: tokenizer(text)["input_ids"]
        if self._model.config.is_encoder_decoder:
            raise InputError(f"encoder must be an encoder alone, such as BERT, and {name} has a decoder too.")
        self._known: dict[str, NDArray[np.float32]] = {}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        for text in texts:
            if text not in self._known:
                hidden_TD = self._model(torch.tensor([self._encode(text)])).last_hidden_state[0]
                self._known[text] = normalize(hidden_TD.float().mean(dim=0), dim=0).numpy()
        return np.stack([self._known[text] for text in texts])
