"""The policy's language model, and what it makes of an instruction before any frame is seen.

Shapes: N tokens, T of one instruction, D model width, L layers, 2 for keys and values, H heads, E head width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from language_rearrangement.errors import InputError
from llarp import released
from llarp.devices import send
from llarp.models.backbone import Backbone
from llarp.models.loading import Tokeniser, load_language_model
from llarp.models.lru import LRUCache
from llarp.models.onednn import prepack
from llarp.settings import PolicySettings

_SLOT = "{instruction}"
_LORA_TARGETS = "q_proj", "v_proj", "qkv_proj", "query_key_value", "c_attn"


@dataclass(eq=False)
class Instruction(released.InstructionMembers):
    past_TL2HE: Tensor
    """Keys and values. The instruction comes first, so in a frozen model nothing trained has a say."""
    hidden_TD: Tensor
    pooled_D: Tensor
    by_token: dict[str, Tensor]
    """What extensions say of each token."""
    batch: tuple[str, ...] = ()
    """The texts that it was read with. Its last bits depend on them, so an exact resume reads them again."""

    @property
    def nbytes(self) -> int:
        return sum(
            x.nbytes for x in (self.past_TL2HE, self.hidden_TD, self.pooled_D, *self.by_token.values())
        )


class Language(nn.Module):
    def __init__(self, settings: PolicySettings, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        if settings.prompt.count(_SLOT) != 1:
            raise InputError(f"policy.prompt must hold {_SLOT} once, and {settings.prompt!r} does not.")
        if settings.lora_rank and settings.train_language:
            raise InputError("choose one of policy.lora_rank and policy.train_language.")
        self._prompt, self._keeps_past = settings.prompt, settings.core == "transformer"
        model, self.tokeniser = self._load(settings, torch.float32 if settings.train_language else dtype)
        self.model = model.requires_grad_(settings.train_language).eval()
        prepack(self.model)
        if settings.lora_rank:
            _add_lora(self.model, settings.lora_rank)
        self.model.to(device)
        self.most_tokens = self._ready(settings.language)
        self.is_trained = settings.train_language or settings.lora_rank > 0
        self.width: int = model.get_input_embeddings().weight.shape[1]
        self.cache: LRUCache[Instruction] = LRUCache(0 if self.is_trained else settings.cache_mb << 20)
        self.describers: list[Callable[[Language, Tensor, list[int]], dict[str, Tensor]]] = []
        """The extensions' `describe`."""

    def tokens(self, instruction: str) -> list[int]:
        return self.tokeniser.start + self.tokeniser.encode(self._prompt.replace(_SLOT, instruction))

    @torch.no_grad()
    def instructions(self, texts: Sequence[str]) -> list[Instruction]:
        return self.cache.fetch(texts, lambda positions: self.read([texts[p] for p in positions]))

    def read(self, texts: Sequence[str]) -> list[Instruction]:
        """`instructions` without the cache."""
        sentences = [self.tokens(text) for text in texts]
        lengths = [len(sentence) for sentence in sentences]
        if not 0 < min(lengths) <= max(lengths) <= self.most_tokens:
            raise InputError(
                f"an instruction must have from 1 to {self.most_tokens} tokens for this language model."
            )
        embeddings_ND = self.model.get_input_embeddings()(send(np.concatenate(sentences), self.model.device))
        return self.described(embeddings_ND, *self._encode(embeddings_ND, lengths), lengths, tuple(texts))

    def described(
        self,
        embeddings_ND: Tensor,
        hidden_ND: Tensor,
        past_NL2HE: Tensor,
        lengths: list[int],
        batch: tuple[str, ...],
    ) -> list[Instruction]:
        columns = {"past": past_NL2HE, "hidden": layer_norm(hidden_ND, (self.width,))}
        for describe in self.describers:
            columns |= describe(self, embeddings_ND, lengths)
        instructions = []
        for parts in zip(*(column.split(lengths) for column in columns.values()), strict=True):
            # Copies, so that one cached instruction does not keep its whole batch alive.
            own = {name: part.clone() for name, part in zip(columns, parts, strict=True)}
            past, hidden = own.pop("past"), own.pop("hidden")
            instructions.append(Instruction(past, hidden, hidden.mean(dim=0), own, batch))
        return instructions

    def snapshot(self) -> list[tuple[str, tuple[str, ...]]]:
        """What the cache holds, oldest first, as each text and its batch."""
        return [(str(text), instruction.batch) for text, instruction in self.cache.items()]

    @torch.no_grad()
    def reread(self, wanted: Sequence[tuple[str, Sequence[str]]]) -> list[Instruction]:
        """Each text exactly as it came out of its batch."""
        places: dict[tuple[str, ...], list[int]] = {}
        for place, (_, batch) in enumerate(wanted):
            places.setdefault(tuple(batch), []).append(place)
        found: dict[int, Instruction] = {}
        for batch, its_places in places.items():
            read = self.read(batch)
            found |= {place: read[batch.index(wanted[place][0])] for place in its_places}
        return [found[place] for place in range(len(wanted))]

    def restore(self, snapshot: Sequence[tuple[str, Sequence[str]]]) -> None:
        self.cache.replace(dict(zip((text for text, _ in snapshot), self.reread(snapshot), strict=True)))

    def _load(self, settings: PolicySettings, dtype: torch.dtype) -> tuple[Any, Tokeniser]:
        return load_language_model(settings.language, settings.layers, dtype, settings.pretrained)

    def _ready(self, name: str) -> int:
        """Called once the model is on its device. Returns the most tokens that it reads."""
        self.backbone = Backbone.checked(self.model, name)
        return self.backbone.most_tokens

    def _encode(self, embeddings_ND: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """Each token's hidden state, and its keys and values."""
        hidden_ND, past_NL2HE, _ = self.backbone.prefill(embeddings_ND, lengths)
        return hidden_ND, past_NL2HE if self._keeps_past else hidden_ND[:, :0]


def _add_lora(model: nn.Module, rank: int) -> None:
    """On the queries and values, and on the keys too where one layer makes all three."""
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

    present = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    if not (targets := [name for name in _LORA_TARGETS if name in present]):
        raise InputError(f"policy.lora_rank needs a model with layers named {' or '.join(_LORA_TARGETS)}.")
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), model)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
