"""The frozen language model, and what it makes of an instruction before any frame is seen.

Shapes: T instruction tokens, A skills, D model width, W tokens in the longest skill argument.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from language_rearrangement.errors import InputError
from llarp.devices import send
from llarp.policy import transformer
from llarp.policy.backbones import Tokeniser, load_language_model
from llarp.policy.cache import Cache
from llarp.policy.onednn import prepack
from llarp.settings import PolicySettings

SHARPNESS = 16.0
"""Turns a likeness into a log weight: a name that is there outweighs one that is half alike."""
_SLOT = "{instruction}"


class Instruction(NamedTuple):
    past_TL2HE: Tensor
    """Keys and values. The instruction comes first, so in a frozen model nothing trained has a say."""
    hidden_TD: Tensor
    gist_D: Tensor
    likeness_TA: Tensor
    """Mean cosine between the embeddings of a skill argument's tokens and of the tokens that end here."""
    batch: tuple[str, ...] = ()
    """The texts that it was read with. Its last bits depend on them, so an exact resume reads them again."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, Tensor))


class Language(nn.Module):
    typical_D: Tensor
    names_AW: Tensor
    shares_AW: Tensor

    def __init__(self, settings: PolicySettings, arguments: Sequence[str], dtype: torch.dtype) -> None:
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
        self.is_trained = settings.train_language or settings.lora_rank > 0
        self.checkpoint_activations = False
        embeddings = model.get_input_embeddings().weight.detach()
        self.width: int = embeddings.shape[1]
        self.cache: Cache[Instruction] = Cache(0 if self.is_trained else settings.cache_mb << 20)
        self.register_buffer("typical_D", embeddings.mean(dim=0, dtype=torch.float32), persistent=False)

        # Each argument's tokens, last first, with weights that sum to a mean.
        names = [self.tokeniser.encode_after_word(f" {argument}".rstrip())[::-1] for argument in arguments]
        width = max(1, *map(len, names))
        padded = torch.tensor([name + [0] * (width - len(name)) for name in names])
        lengths = torch.tensor([[len(name)] for name in names])
        self.register_buffer("names_AW", padded, persistent=False)
        self.register_buffer(
            "shares_AW", (torch.arange(width) < lengths) / lengths.clamp_min(1), persistent=False
        )

    def tokens(self, instruction: str) -> list[int]:
        return self.tokeniser.start + self.tokeniser.encode(self._prompt.replace(_SLOT, instruction))

    @torch.no_grad()
    def instructions(self, texts: Sequence[str]) -> list[Instruction]:
        return self.cache.fetch(texts, lambda positions: self.read([texts[p] for p in positions]))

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

    def read(self, texts: Sequence[str]) -> list[Instruction]:
        """`instructions` without the cache."""
        sentences = [self.tokens(text) for text in texts]
        lengths = [len(sentence) for sentence in sentences]
        if not 0 < min(lengths) <= max(lengths) <= (limit := self._most_tokens()):
            raise InputError(f"an instruction must have from 1 to {limit} tokens for this language model.")
        # One look-up, because with trained embeddings each one costs a gradient the size of the table.
        tokens = torch.cat([send(np.concatenate(sentences), self.model.device), self.names_AW.flatten()])
        embeddings, names = self.model.get_input_embeddings()(tokens).split(
            [sum(lengths), self.names_AW.numel()]
        )
        hidden, pasts = self._encode(embeddings, lengths)
        words = layer_norm(hidden, (self.width,)).split(lengths)
        parts = zip(pasts.split(lengths), words, self._likeness(embeddings, names, lengths), strict=True)
        batch = tuple(texts)
        return [Instruction(p.clone(), w.clone(), w.mean(dim=0), like, batch) for p, w, like in parts]

    def describe(self, past_TL2HE: Tensor, hidden_TD: Tensor, embeddings_TD: Tensor) -> Instruction:
        """For hidden states that were computed elsewhere."""
        words, names = layer_norm(hidden_TD, (self.width,)), self.model.embed_tokens(self.names_AW.flatten())
        (likeness_TA,) = self._likeness(embeddings_TD, names, [len(words)])
        return Instruction(past_TL2HE, words, words.mean(dim=0), likeness_TA)

    def _load(self, settings: PolicySettings, dtype: torch.dtype) -> tuple[Any, Tokeniser]:
        return load_language_model(settings.language, settings.layers, dtype, settings.pretrained)

    def _most_tokens(self) -> int:
        return int(self.model.config.max_position_embeddings)

    def _encode(self, embeddings_ND: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """Each token's hidden state, and its keys and values."""
        hidden, written = transformer.extend(
            self.model, embeddings_ND, lengths, None, self.checkpoint_activations
        )
        return hidden, torch.stack(written, dim=1) if self._keeps_past else hidden[:, :0]

    def _likeness(self, embeddings_ND: Tensor, names: Tensor, lengths: list[int]) -> list[Tensor]:
        names_AWD = self._direction(names).unflatten(0, self.names_AW.shape) * self.shares_AW[..., None]
        cosines_WNA = self._direction(embeddings_ND) @ names_AWD.permute(1, 2, 0)
        position_N1 = send(np.concatenate([np.arange(length) for length in lengths]), names.device)[:, None]
        shifted = [c.roll(back, dims=0) * (position_N1 >= back) for back, c in enumerate(cosines_WNA)]
        return [part.clone() for part in torch.stack(shifted).sum(dim=0).split(lengths)]

    def _direction(self, embeddings: Tensor) -> Tensor:
        # All embeddings share one large component, which would make every pair of words look alike.
        return normalize(embeddings.float() - self.typical_D, dim=-1)


def _add_lora(model: nn.Module, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

    inject_adapter_in_model(
        LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"]), model
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
