"""A whole frozen LLaMA that gives the likelihood of many continuations of a text, and reads it only once.

Shapes: B texts of equal length, N new and T earlier tokens, L layers, 2 for keys and values, H heads,
E head width, D model width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from language_rearrangement import InputError
from llarp.devices import choose_device, choose_reading_dtype, send
from llarp.policy import transformer
from llarp.policy.backbones import load_causal_model
from llarp.policy.fusion import freeze

Tokens = NDArray[np.int64]


class Read(NamedTuple):
    """Texts as far as they have been read."""

    layers_2BHTE: list[Tensor]
    hidden_BND: Tensor
    """Of the tokens that were read last."""

    @property
    def length(self) -> int:
        return self.layers_2BHTE[0].shape[3]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.layers_2BHTE, self.hidden_BND))


class FrozenModel:
    def __init__(self, name: str, setting: str, device: str = "auto", precision: str = "auto") -> None:
        chosen = choose_device(device)
        whole, self.tokeniser = load_causal_model(name, choose_reading_dtype(precision, chosen), setting)
        freeze(whole, chosen)
        self._name, self._model, self._head = name, whole.model, whole.lm_head

    def check_room(self, tokens: int) -> None:
        if tokens > (most := self._model.config.max_position_embeddings):
            raise InputError(f"{self._name} reads at most {most:,} tokens, and this takes {tokens:,}.")

    def read(self, tokens_BN: Tokens, before: Read | None = None) -> Read:
        start = before.length if before else 0
        self.check_room(start + tokens_BN.shape[1])
        position_N = start + np.arange(tokens_BN.shape[1])
        return self._run(tokens_BN, position_N, np.arange(position_N[-1] + 1) <= position_N[:, None], before)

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
        return self._run(last_BN, position_N, visible_NT, trunk, keep=False).hidden_BND

    def log_likelihoods(self, hidden: Tensor) -> Tensor:
        """Of each token of the vocabulary, as the next one."""
        logits: Tensor = self._head(hidden.to(self._head.weight.dtype))
        return logits.float().log_softmax(dim=-1)

    def shares(self, hidden: Tensor, tokens: Sequence[int]) -> NDArray[np.float64]:
        """The next token's probabilities, given that it is one of `tokens`."""
        logits: Tensor = hidden @ self._head.weight[list(tokens)].float().T
        return logits.cpu().double().softmax(dim=-1).numpy()

    @torch.no_grad()
    def _run(
        self,
        tokens_BN: Tokens,
        position_N: Tokens,
        visible_NT: NDArray[np.bool_],
        before: Read | None,
        keep: bool = True,
    ) -> Read:
        model, device, layers = self._model, self._model.device, []
        mask = transformer.additive_mask(model, send(visible_NT[None], device))

        def attend(layer: int, queries_NHE: Tensor, entries_N2HE: Tensor) -> Tensor:
            entries = entries_N2HE.unflatten(0, tokens_BN.shape).permute(2, 0, 3, 1, 4)
            entries = (
                torch.cat([before.layers_2BHTE[layer], entries], dim=3) if before else entries.contiguous()
            )
            layers.extend([entries] * keep)
            return transformer.attention(queries_NHE.unflatten(0, tokens_BN.shape), entries, mask).flatten(
                0, 1
            )

        embeddings = model.embed_tokens(send(tokens_BN.flatten(), device))
        hidden = transformer.run_layers(
            model, embeddings, send(np.tile(position_N, len(tokens_BN)), device), attend
        )
        return Read(layers, hidden.unflatten(0, tokens_BN.shape))
