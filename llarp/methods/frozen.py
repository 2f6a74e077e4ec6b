"""A whole frozen language model that gives the likelihood of many continuations of a text, and reads it once.

Shapes: B texts of equal length, N new and T earlier tokens, L layers, 2 for keys and values, H heads,
E head width, D model width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llarp.common.devices import choose_device, choose_reading_dtype
from llarp.models.attention import KVCache, Tree
from llarp.models.backbone import Backbone
from llarp.models.loading import load_causal_model
from llarp_base.errors import InputError

Tokens = NDArray[np.int64]


class Read(NamedTuple):
    """Texts as far as they have been read."""

    cache: KVCache
    hidden_BND: Tensor
    """Of the tokens that were read last."""

    @property
    def length(self) -> int:
        return int(self.cache.lengths[0])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.cache.layers_2BHTE.values(), self.hidden_BND))


class FrozenModel:
    def __init__(
        self,
        name: str,
        setting: str,
        device: str = "auto",
        precision: str = "auto",
        for_numbers: bool = False,
    ) -> None:
        chosen = choose_device(device)
        dtype = choose_reading_dtype(precision, chosen)
        whole, self.tokeniser = load_causal_model(name, dtype, setting, for_numbers=for_numbers)
        self._name = name
        self._model = Backbone.frozen(whole, name, chosen)

    def check_room(self, tokens: int) -> None:
        if tokens > (most := self._model.most_tokens):
            raise InputError(f"{self._name} reads at most {most:,} tokens, and this takes {tokens:,}.")

    def read(self, tokens_BN: Tokens, before: Read | None = None) -> Read:
        """`before` stays as it is, so that it can go on in other ways too."""
        texts, count = tokens_BN.shape
        model = self._model
        self.check_room(length := count + (before.length if before else 0))
        cache = before.cache.copy(room=length) if before else KVCache(texts, room=length)
        hidden = model.extend(
            cache, range(texts), model.embed(tokens_BN.flatten()), [count] * texts, every_token=True
        )
        return Read(cache, hidden.unflatten(0, tokens_BN.shape))

    @torch.no_grad()
    def branch(self, trunk: Read, paths: Sequence[tuple[int, tuple[int, ...]]]) -> Tensor:
        """The hidden states BND at the ends of `paths`, which grow on every text alike.

        A path is how many of the trunk's tokens it follows, and its own tokens. Its beginnings are paths too.
        """
        index = {path: trunk.length + number for number, path in enumerate(paths)}
        visible_NT = np.zeros((len(paths), trunk.length + len(paths)), bool)
        for visible_T, (start, tokens) in zip(visible_NT, paths, strict=True):
            visible_T[:start] = visible_T[[index[start, tokens[: n + 1]] for n in range(len(tokens))]] = True
        last_BN = np.tile([tokens[-1] for _, tokens in paths], (len(trunk.hidden_BND), 1))
        position_N = np.array([start + len(tokens) - 1 for start, tokens in paths])
        embeddings = self._model.embed(last_BN.flatten())
        counts = [len(paths)] * len(last_BN)
        hidden = self._model.forward(embeddings, counts, trunk.cache, tree=Tree(position_N, visible_NT))
        return hidden.view(*last_BN.shape, -1)

    def log_likelihoods(self, hidden: Tensor) -> Tensor:
        """Of each token of the vocabulary, as the next one."""
        return self._model.logits(hidden).log_softmax(dim=-1)

    def shares(self, hidden: Tensor, tokens: Sequence[int]) -> NDArray[np.float64]:
        """The next token's probabilities, given that it is one of `tokens`."""
        return self._model.logits(hidden, tokens).cpu().double().softmax(dim=-1).numpy()
