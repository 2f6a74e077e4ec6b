"""The paper's recurrent baselines: the language model only embeds the sentence, and an LSTM takes the steps.

Shapes: N steps, B episodes, S steps of the longest one, D model width.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import T5EncoderModel

from llarp.common.devices import fused_attention, to_device
from llarp.models.adapters import is_adapter
from llarp.models.attention import ragged
from llarp.models.backbone import Prefill
from llarp.models.loading import is_t5, load_pretrained
from llarp.models.preprocessing import preprocessing_of
from llarp.models.settings import LanguageSettings
from llarp.models.tokens import Tokeniser
from llarp.policy.language import Language
from llarp.policy.spans import Spans
from llarp_base.errors import InputError

_MOST_T5_TOKENS = 1024


class Lstm(nn.Module):
    def __init__(self, model_width: int, width: int) -> None:
        super().__init__()
        self.layer = nn.LSTM(2 * model_width, width, batch_first=True)
        self.output = nn.Linear(width, model_width)

    def forward(self, tokens_ND: Tensor, spans: Spans) -> Tensor:
        """The state at the steps of `spans`, given the tokens of all steps up to their ends."""
        steps_BSD = pad_sequence(list(tokens_ND.split(spans.stop_B.tolist())), batch_first=True)
        pooled_B1D = torch.stack([instruction.pooled_D for instruction in spans.instructions])[:, None]
        inputs = [nn.functional.layer_norm(steps_BSD, steps_BSD.shape[-1:]), pooled_B1D.expand_as(steps_BSD)]
        states = self.layer(torch.cat(inputs, dim=2))[0].flatten(0, 1)
        span_N, offset_N = ragged(spans.stop_B - spans.start_B)
        wanted = span_N * steps_BSD.shape[1] + spans.start_B[span_N] + offset_N
        hidden: Tensor = self.output(states.index_select(0, to_device(wanted, states.device)))
        return hidden


def language_kind(name: str, commit: str | None = None) -> type[Language]:
    return _T5Language if is_t5(name, commit) else Language


class _T5Language(Language):
    def logits_of(self, tokens: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """An encoder has no output layer, so the directions of its embeddings stand in for one."""
        return lambda hidden: hidden @ nn.functional.normalize(self._embed(tokens).float(), dim=1).T

    def _load(
        self, settings: LanguageSettings, dtype: torch.dtype, output_layer: bool
    ) -> tuple[Any, Tokeniser]:
        if settings.layers or settings.lora_rank or settings.pretrained != "all":
            raise InputError(
                "a T5 encoder is used whole: set policy.layers=null policy.lora_rank=0 policy.pretrained=all."
            )
        if is_adapter(settings.language):
            raise InputError(f"{settings.language} is an adapter for T5. Merge it with peft first.")
        return load_pretrained(
            T5EncoderModel,
            settings.language,
            "policy.language",
            self._commit,
            preprocessing_of(settings),
            dtype=dtype,
        )

    def _ready(self, model: Any, name: str) -> int:
        return _MOST_T5_TOKENS

    def _encode(self, embeddings_ND: Tensor, lengths: list[int], origin_N: object = None) -> Prefill:
        real = to_device(np.arange(max(lengths)) < np.array(lengths)[:, None], embeddings_ND.device)
        padded = pad_sequence(list(embeddings_ND.split(lengths)), batch_first=True)
        with fused_attention(padded.device):
            hidden = self.model(inputs_embeds=padded, attention_mask=real).last_hidden_state[real]
        return Prefill(hidden.float(), hidden.new_zeros(len(hidden), 0), embeddings_ND)
