"""A decoder-only language model, run on packed tokens and a `KVCache`.

Shapes: N tokens, R rows that are extended, S new tokens in one, D model width, V vocabulary, L layers, 2 for
keys and values, H heads, E head width.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaModel

from llarp.common.devices import to_device
from llarp.models.attention import Attention, Integers, KVCache, SharingAttention, Tree
from llarp.models.kernels.fused_llama import FusedLlama
from llarp.models.kernels.onednn import prepack
from llarp.models.stock_layers import StockLayers, twin
from llarp_base.errors import InputError

_PROBE_TOKENS = 7
_PROBE_WINDOW = 3


class Prefill(NamedTuple):
    hidden_ND: Tensor
    past_NL2HE: Tensor
    """The keys and values of the layers from the entry on."""
    entering_ND: Tensor
    """The input of the first of those layers."""


class Backbone:
    def __init__(self, model: Any, *, fused: bool = True) -> None:
        """`model` is on its device, with or without its output layer. `fused` allows LLaMA's fast path."""
        self.model = model.get_decoder()
        self.head = model.get_output_embeddings()
        self._words = self.model.get_input_embeddings()
        self.recomputes = False
        """Whether the backward pass computes each layer again, to save memory."""
        config = self.model.config
        self.depth: int = config.num_hidden_layers
        self.most_tokens, self._is_limit_hard = _context(config)
        self._logit_cap: float | None = getattr(config, "final_logit_softcapping", None)
        is_fused = fused and is_plain_llama(self.model)
        self._layers = FusedLlama(self.model) if is_fused else StockLayers(self.model)

    @classmethod
    def checked(cls, model: Any, name: str, fused: bool = True) -> "Backbone":
        """Refuses a model that would compute something else here than in transformers."""
        decoder = model.get_decoder()
        if not is_plain_llama(decoder) or not getattr(decoder.config, "is_causal", True):
            try:
                cause = None if _equals_stock(model) else "its outputs would differ from transformers' own"
            except Exception as error:  # An architecture that does not fit can fail in any way.
                cause = str(error) if isinstance(error, NotImplementedError) else f"{error!r:.200}"
            if cause:
                raise InputError(
                    f"{name}, a {model.config.model_type} model, cannot be a backbone: {cause}. Choose a "
                    "decoder-only transformer, such as LLaMA, Mistral, Qwen, Gemma or Phi-3."
                )
        return cls(model, fused=fused)

    @classmethod
    def frozen(cls, model: Any, name: str, device: torch.device) -> "Backbone":
        prepack(model.requires_grad_(False).eval().to(device))
        return cls.checked(model, name)

    @property
    def device(self) -> torch.device:
        device: torch.device = self._words.weight.device
        return device

    def embed(self, tokens: Sequence[int] | Integers) -> Tensor:
        embeddings: Tensor = self._words(to_device(np.array(tokens), self.device))
        return embeddings

    def logits(self, hidden: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
        """The output layer, for the whole vocabulary or for some `tokens`."""
        if tokens is None:
            return self._capped(self.head(hidden.to(self.head.weight.dtype)).float())
        return self._cut_to(tokens)(hidden)

    def logits_of(self, tokens: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """`logits` for these tokens. A frozen layer's rows are gathered only once."""
        return partial(self.logits, tokens=tokens) if self.head.weight.requires_grad else self._cut_to(tokens)

    def _cut_to(self, tokens: Sequence[int]) -> Callable[[Tensor], Tensor]:
        chosen = to_device(np.array(tokens), self.device)
        weight_VD = self.head.weight[chosen].float()
        bias_V = 0 if self.head.bias is None else self.head.bias[chosen]
        return lambda hidden: self._capped(hidden @ weight_VD.T + bias_V)

    def _capped(self, logits: Tensor) -> Tensor:
        return self._logit_cap * (logits / self._logit_cap).tanh() if self._logit_cap else logits

    def prefill(
        self,
        tokens_ND: Tensor,
        counts: Sequence[int],
        cache: KVCache | None = None,
        entry: int = 0,
        origin_N: Integers | None = None,
        appends_to: Sequence[int] | None = None,
    ) -> Prefill:
        """Read sequences through all layers, and return what later tokens need to enter at layer `entry`.

        With their `origins`, what several sequences begin with is computed once. `appends_to` names rows
        of the cache, which then keep them in all layers, so that more text can follow.
        """
        cache = cache or KVCache(len(counts))
        rows = list(appends_to or range(len(counts)))
        writes = appends_to is not None
        if writes:
            cache.reserve(int((cache.lengths[rows] + counts).max()))
        sharing: dict[str, Any] = {} if origin_N is None else {"kind": SharingAttention, "origin_N": origin_N}
        attention = self.attention(cache, rows, counts, writes=writes, **sharing)
        if writes:
            cache.lengths[rows] += counts
        if isinstance(attention, SharingAttention):
            tokens_ND = tokens_ND[attention.distinct_U]
        entering_ND = self.run(tokens_ND, attention, range(entry)) if entry else tokens_ND
        attention.written = written = dict[int, Tensor]()
        hidden_ND = self.run(entering_ND, attention, range(entry, self.depth))
        attention.written = None
        if isinstance(attention, SharingAttention):
            hidden_ND = hidden_ND[attention.copy_N]
            entering_ND = entering_ND[attention.copy_N]
        return Prefill(
            hidden_ND, torch.stack([written[n] for n in range(entry, self.depth)], dim=1), entering_ND
        )

    def forward(
        self,
        tokens_ND: Tensor,
        counts: Sequence[int],
        cache: KVCache | None = None,
        wanted: Tensor | None = None,
        tree: Tree | None = None,
        shift_3N: Integers | None = None,
    ) -> Tensor:
        """The hidden states of all tokens, or of the `wanted`, with `counts[b]` of them after row b's past.

        The cache stays as it is, and gradients flow.
        """
        cache = cache or KVCache(len(counts))
        attention = self.attention(cache, range(len(counts)), counts, tree=tree, shift_3N=shift_3N)
        return self.run(tokens_ND, attention, range(cache.first_layer, self.depth), wanted)

    @torch.no_grad()
    def branch(
        self,
        cache: KVCache,
        rows: Sequence[int],
        tokens_ND: Tensor,
        counts: Sequence[int],
        parent_N: Integers,
        shift_3N: Integers | None = None,
    ) -> Tensor:
        """The hidden states of a tree of tokens after each of `rows`. The cache stays as it is."""
        attention = self.attention(cache, rows, counts, parent_N=parent_N, shift_3N=shift_3N)
        return self.run(tokens_ND, attention, range(cache.first_layer, self.depth))

    @torch.no_grad()
    def extend(
        self,
        cache: KVCache,
        rows: Sequence[int],
        tokens_ND: Tensor,
        counts: Sequence[int],
        every_token: bool = False,
        shift_3N: Integers | None = None,
    ) -> Tensor:
        """Append `counts[i]` tokens to `rows[i]`, and return the hidden state of each row's last one."""
        cache.reserve(int((cache.lengths[rows] + counts).max()))
        attention = self.attention(cache, rows, counts, writes=True, shift_3N=shift_3N)
        cache.lengths[rows] += counts
        last_R = (
            None
            if every_token or len(tokens_ND) == len(rows)
            else to_device(np.cumsum(counts) - 1, self.device)
        )
        return self.run(tokens_ND, attention, range(cache.first_layer, self.depth), last_R)

    def decode(self, cache: KVCache, rows: Sequence[int], tokens_RSD: Tensor) -> Tensor:
        """`extend` by equally many tokens in each row."""
        return self.extend(cache, rows, tokens_RSD.flatten(0, 1), [tokens_RSD.shape[1]] * len(rows))

    def attention(
        self,
        cache: KVCache,
        rows: Sequence[int],
        counts: Sequence[int],
        kind: type[Attention] = Attention,
        **options: Any,
    ) -> Attention:
        attention = kind(cache, np.array(rows), np.array(counts), self.device, **options)
        if self._is_limit_hard and attention.end > self.most_tokens:
            raise InputError(f"the language model reads at most {self.most_tokens:,} tokens in one sequence.")
        return attention

    def run(
        self, tokens_ND: Tensor, attention: Attention, layers: range, wanted: Tensor | None = None
    ) -> Tensor:
        """Short of the last layer it returns the residual stream, which the next layer can take."""
        tokens_ND = tokens_ND.to(self._words.weight.dtype)
        recompute = self.recomputes and torch.is_grad_enabled()
        return self._layers(tokens_ND, attention, layers, recompute, wanted).float()


def keys_and_values(config: Any) -> int:
    """How many numbers a cache holds of one token in one layer."""
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads) * head_width)


def is_plain_llama(decoder: Any) -> bool:
    """A quantised layer computes with more than the weight and the bias that the fast path would take."""
    return type(decoder) is LlamaModel and not getattr(decoder.config, "quantization_config", None)


def _context(config: Any) -> tuple[int, bool]:
    """The tokens that a model is made for, and whether more would give wrong results or none."""
    most = int(config.max_position_embeddings)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_kind = [part for part in (rope, *rope.values()) if isinstance(part, dict)]
    # Past its first length these change every token's rotation, and with it all that a cache holds.
    for part in by_layer_kind:
        if part.get("rope_type") == "longrope":
            return int(part["original_max_position_embeddings"]), True
    return most, not rope or any(part.get("rope_type") == "dynamic" for part in by_layer_kind)


@torch.no_grad()
def _equals_stock(model: Any) -> bool:
    """Two packed sequences, read in two parts, against each alone. Windows are narrowed until they cut."""
    decoder = model.get_decoder()
    window = {"sliding_window": _PROBE_WINDOW} if getattr(decoder.config, "sliding_window", None) else {}
    stock = twin(decoder, _attn_implementation="eager", **window)
    ours = Backbone(stock)
    half = _PROBE_TOKENS // 2
    tokens_BT = np.arange(2 * _PROBE_TOKENS).reshape(2, -1) % len(decoder.get_input_embeddings().weight)
    first = tokens_BT[:, :half]
    second = tokens_BT[:, half:]
    pasts = ours.prefill(ours.embed(first.flatten()), [half] * 2).past_NL2HE.split(half)
    hidden = ours.forward(ours.embed(second.flatten()), [second.shape[1]] * 2, KVCache.of(pasts))
    tokens = to_device(tokens_BT, ours.device)
    expected = stock(input_ids=tokens, use_cache=False).last_hidden_state
    pairs = [(hidden, expected[:, half:].flatten(0, 1))]
    if model.get_output_embeddings() is not None:
        whole = model(input_ids=tokens, use_cache=False).logits
        pairs.append(
            (Backbone(model).logits(decoder(input_ids=tokens, use_cache=False).last_hidden_state), whole)
        )
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    return all((got - want.float()).norm() <= tolerance * want.float().norm() for got, want in pairs)
