"""The policy's language model, and what it makes of an instruction before any frame is seen.

Shapes: N tokens, P of the preamble, B instructions, D model width, L layers, 2 for keys and values, H heads,
E head width.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from llarp.common.devices import precision_of, to_device
from llarp.common.ranks import Ranks
from llarp.models.attention import Integers, KVCache, as_prompt, origins
from llarp.models.backbone import Backbone, Prefill, keys_and_values
from llarp.models.disk_cache import DiskCache
from llarp.models.kernels.onednn import prepack, use_stock_kernels
from llarp.models.loading import load_language_model
from llarp.models.lora import Lora
from llarp.models.lru import LRUCache
from llarp.models.numerics import narrow, saves_memory
from llarp.models.preprocessing import preprocessing_of
from llarp.models.settings import LanguageSettings
from llarp.models.stock_layers import layers_name
from llarp.models.tokens import INSTRUCTION, Tokeniser
from llarp.policy.instruction import Instruction, split
from llarp.storage.checkpoint_format import under
from llarp_base.errors import InputError

PREFILLED_AT_ONCE = 32
_EXPECTED_AT_ONCE = 192
_MOST_LOOKED_AHEAD = 8192
"""Generating an episode takes milliseconds, and a pool may have a few sentences over and over."""
_READ_ON = "read on/"


class _Reader(Protocol):
    """A feature that has a `prefill`."""

    premises: object

    def prefill(self, cache: KVCache, hidden_BD: Tensor) -> dict[str, Tensor]: ...


class Language(nn.Module):
    def __init__(
        self,
        settings: LanguageSettings,
        device: torch.device,
        dtype: torch.dtype,
        output_layer: bool = False,
        shard_over: Ranks | None = None,
        commit: str | None = None,
        lend: Callable[[Any], None] | None = None,
    ) -> None:
        """`commit` is that of a model on the Hub. `lend` is given the whole model, such as a VLM."""
        super().__init__()
        if settings.prompt.count(INSTRUCTION) != 1:
            raise InputError(f"policy.prompt must hold {INSTRUCTION} once, and {settings.prompt!r} does not.")
        self.device = device
        self._commit = commit
        self.lora: Lora | None = None
        self._keeps_past = settings.core == "transformer"
        self.is_trained = settings.trains_language
        self.dtype = torch.float32 if settings.train_language else dtype
        self._int8_layers = range(0)
        if shard_over and shard_over.size > 1:
            self._load_sharded(settings, device, output_layer, shard_over)
        else:
            whole = self._load_whole(settings, device, output_layer)
            if lend:
                lend(whole)
        self.precision = "int8" if self._int8_layers else precision_of(self.dtype)
        self._prompt = preprocessing_of(settings).prompt(self.tokeniser, settings)
        self.is_late = settings.step_layers is not None
        self.first_layer = self._entry(settings) if settings.step_layers else 0
        self.has_int8_steps = self.first_layer in self._int8_layers
        self.preamble_tokens: list[int] = []
        self._preamble_PL2HE: Tensor | None = None
        self.width: int = self.model.get_input_embeddings().weight.shape[1]
        self.cache: LRUCache[Instruction] = LRUCache(0 if self.is_trained else settings.cache_mb << 20)
        self.describers: list[Callable[[Language, Tensor, list[int]], dict[str, Tensor]]] = []
        """The extensions' `describe`."""
        self.readers: list[_Reader] = []
        self._disk: DiskCache | None = None

    def tokens(self, instruction: str) -> list[int]:
        return self._prompt.tokens(instruction)

    @property
    def room(self) -> int:
        """The tokens that the model's context holds after the preamble."""
        return self.most_tokens - len(self.preamble_tokens)

    @torch.no_grad()
    def begin_with(self, preamble: str, slots: Mapping[str, str]) -> None:
        """Every instruction goes on from this text, whose keys and values all of them share.

        They are those of the pretrained weights: LoRA acts only from the prompt on.
        """
        self._prompt.begin_with(preamble, slots)
        self.preamble_tokens = tokens = self._prompt.shared
        if self.room < 1:
            raise InputError(
                f"policy.preamble must be shorter than the model's context of {self.most_tokens} tokens."
            )
        if tokens:
            past_PL2HE = self.backbone.prefill(self._embed(tokens), [len(tokens)]).past_NL2HE
            self._preamble_PL2HE = as_prompt(past_PL2HE)

    @torch.no_grad()
    def after_no_instruction(self) -> Tensor:
        """The last hidden state of the prompt alone."""
        tokens = self.tokens("") or [0]
        return self._encode(self._embed(tokens), [len(tokens)]).hidden_ND[-1]

    def keep_on_disk(self, identity: object) -> None:
        """What `prefill_ahead` computes serves later runs too, if the weights stay those of `identity`."""
        of_readers = [reader.premises for reader in self.readers]
        premises = [identity, self.first_layer, list(self._int8_layers), self.preamble_tokens, of_readers]
        if not self.is_trained and None not in of_readers:
            self._disk = DiskCache(premises, self.device, self.precision)

    def logits(self, hidden: Tensor, tokens: Sequence[int]) -> Tensor:
        """What the model's output layer gives some tokens."""
        return self.logits_of(tokens)(hidden)

    def logits_of(self, tokens: Sequence[int]) -> Callable[[Tensor], Tensor]:
        return self.backbone.logits_of(tokens)

    @property
    def shared_PL2HE(self) -> Tensor | None:
        """The preamble's keys and values in the layers that steps pass."""
        return None if self._preamble_PL2HE is None else self._preamble_PL2HE[:, self.first_layer :]

    @torch.no_grad()
    def instructions(self, texts: Sequence[str], keeps: bool = False) -> list[Instruction]:
        return self.cache.fetch(texts, lambda missing: self.prefill([texts[p] for p in missing], keeps=keeps))

    def expect(self, texts: Sequence[str]) -> None:
        """Prefill them together, and not as each episode starts. They may take up half of the cache."""
        if held := len(self.cache.items()):
            fitting = list(dict.fromkeys(texts))[: held * self.cache.max_bytes // (2 * self.cache.nbytes)]
            for start in range(0, len(fitting), _EXPECTED_AT_ONCE):
                self.instructions(fitting[start : start + _EXPECTED_AT_ONCE])

    def prefill_ahead(self, texts: Iterable[str]) -> None:
        """As many as the cache holds. Prefilling a few at a time, as episodes start, would take longer.

        With more than twice that many it does none, since most would be dropped before their turn.
        """
        room = 0.9 * self.cache.max_bytes
        cached = (self.backbone.depth - self.first_layer) * keys_and_values(self.model.config)
        token_bytes = cached * self.dtype.itemsize + self.width * torch.float32.itemsize
        distinct: set[str] = set()
        size = 0
        for text in islice(texts, _MOST_LOOKED_AHEAD):
            if text not in distinct:
                distinct.add(text)
                size += len(self.tokens(text)) * token_bytes
            if size > 2 * room:
                return
        # In sorted order, the texts of a batch begin alike.
        ordered = sorted(distinct)
        for start in range(0, len(ordered), PREFILLED_AT_ONCE):
            batch = self.instructions(ordered[start : start + PREFILLED_AT_ONCE], keeps=True)
            room -= sum(instruction.nbytes for instruction in batch)
            if room <= 0:
                return

    def prefill(self, texts: Sequence[str], reads_on: bool = True, keeps: bool = False) -> list[Instruction]:
        """`instructions` without the cache. If it `keeps` them, they go to the disk."""
        sentences = [self.tokens(text) for text in texts]
        lengths = [len(sentence) for sentence in sentences]
        if not 0 < min(lengths) <= max(lengths) <= self.room:
            raise InputError(
                f"an instruction or a text must have from 1 to {self.room} tokens for this model's context."
            )
        embeddings_ND = self._embed([token for sentence in sentences for token in sentence])
        computed = self._disk.read(sentences) if self._disk else None
        if computed is None:
            computed = self._compute(sentences, embeddings_ND, reads_on and bool(self.readers))
            if self._disk and keeps:
                self._disk.write(sentences, computed)

        instructions = self.described(
            embeddings_ND, computed["hidden"], computed["past"], lengths, tuple(texts)
        )
        read_on = under(_READ_ON, computed)
        for row, instruction in enumerate(instructions):
            if self.is_late:
                instruction.entry_D = computed["entry"][row].clone()
            instruction.read_on = {name: rows[row].clone() for name, rows in read_on.items()}
        return instructions

    def reread(self, texts: Sequence[str]) -> list[Instruction]:
        """Under the present weights, with no reading on. Equal texts, as a group's are, are read once."""
        distinct = list(dict.fromkeys(texts))
        read = dict(zip(distinct, self.prefill(distinct, reads_on=False), strict=True))
        return [read[text] for text in texts]

    def _compute(
        self, sentences: list[list[int]], embeddings_ND: Tensor, reads_on: bool
    ) -> dict[str, Tensor]:
        """All of a prefill that takes the model's layers."""
        lengths = [len(sentence) for sentence in sentences]
        # Only with late entry is prefill so much of the work that it pays to look for shared beginnings.
        origin_N = origins(sentences) if self.is_late and not self.is_trained else None
        last_B = to_device(np.cumsum(lengths) - 1, embeddings_ND.device)
        computed: dict[str, Tensor] = {}
        if reads_on and self.lora:
            # No gradient passes what is read on, so PPO could not bound how far LoRA would move it.
            with self.lora.switched_off():
                _, computed = self._read_on(embeddings_ND, lengths, origin_N)
            read = self._encode(embeddings_ND, lengths, origin_N)
        elif reads_on:
            read, computed = self._read_on(embeddings_ND, lengths, origin_N)
        else:
            read = self._encode(embeddings_ND, lengths, origin_N)
        entry_BD = read.entering_ND.index_select(0, last_B).float()
        return computed | {"hidden": read.hidden_ND, "past": read.past_NL2HE, "entry": entry_BD}

    def _read_on(
        self, embeddings_ND: Tensor, lengths: list[int], origin_N: Integers | None
    ) -> tuple[Prefill, dict[str, Tensor]]:
        """The prompts' keys and values are kept in every layer, so that each reader can go on from them."""
        cache = KVCache(len(lengths), prompt_PL2HE=self._preamble_PL2HE)
        rows = range(len(lengths))
        read = self.backbone.prefill(embeddings_ND, lengths, cache, self.first_layer, origin_N, rows)
        hidden_BD = read.hidden_ND[to_device(np.cumsum(lengths) - 1, embeddings_ND.device)]
        found: dict[str, Tensor] = {}
        for reader in self.readers:
            cache.lengths[:] = lengths
            with torch.no_grad():
                found |= {_READ_ON + name: rows for name, rows in reader.prefill(cache, hidden_BD).items()}
        return read, found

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
        return split(columns, lengths, batch)

    def snapshot(self) -> dict[str, Any]:
        """What the cache holds, oldest first, as each text and the number of its batch."""
        batches: dict[tuple[str, ...], int] = {}
        texts = [(text, batches.setdefault(its.batch, len(batches))) for text, its in self.cache.items()]
        return {"texts": texts, "batches": list(batches)}

    @torch.no_grad()
    def prefill_again(self, wanted: Sequence[tuple[str, Sequence[str]]]) -> list[Instruction]:
        """Each text exactly as it came out of its batch."""
        places: dict[tuple[str, ...], list[int]] = {}
        for place, (_, batch) in enumerate(wanted):
            places.setdefault(tuple(batch), []).append(place)
        found: dict[int, Instruction] = {}
        cached = dict(self.cache.items())
        for batch, its_places in places.items():
            is_cached = all(text in cached and cached[text].batch == batch for text in batch)
            read = [cached[text] for text in batch] if is_cached else self.prefill(batch)
            found |= {place: read[batch.index(wanted[place][0])] for place in its_places}
        return [found[place] for place in range(len(wanted))]

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        wanted = [(text, snapshot["batches"][number]) for text, number in snapshot["texts"]]
        self.cache.replace(dict(zip((text for text, _ in wanted), self.prefill_again(wanted), strict=True)))

    def _load_whole(self, settings: LanguageSettings, device: torch.device, output_layer: bool) -> Any:
        if saves_memory(settings, device):
            # What the loader's own threads have allocated is not used again once it is freed.
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        whole, self.tokeniser = self._load(settings, self.dtype, output_layer)
        self.model = model = whole.get_decoder() if output_layer else whole
        whole.requires_grad_(False).eval()
        prepack(model.requires_grad_(settings.train_language))
        if settings.lora_rank:
            self.lora = Lora(model, settings)
        self._int8_layers = narrow(model, settings, device)
        self.most_tokens = self._ready(whole.to(device), settings.language)
        if device.type == "cpu":
            # The few weights that are still views of their file would keep all of it in memory.
            for weight in whole.parameters():
                if not weight.untyped_storage().resizable():
                    weight.data = weight.data.clone()
        return whole

    def _load_sharded(
        self, settings: LanguageSettings, device: torch.device, output_layer: bool, ranks: Ranks
    ) -> None:
        from llarp.models.sharded_loading import load_sharded  # Slow to import.
        from llarp.models.sharding import Shards

        if settings.lora_rank or settings.train_language or settings.pretrained != "all":
            raise InputError("shard=true is for a frozen model with its own weights, and with no LoRA.")
        shards = Shards(ranks, device)
        whole, self.tokeniser = load_sharded(
            settings.language,
            settings.layers,
            self.dtype,
            output_layer,
            shards,
            self._commit,
            preprocessing_of(settings),
        )
        self.model = whole.eval().to(device).get_decoder()
        self.backbone = Backbone.checked(whole, settings.language, fused=False)
        self.most_tokens = self.backbone.most_tokens

    def _load(
        self, settings: LanguageSettings, dtype: torch.dtype, output_layer: bool
    ) -> tuple[Any, Tokeniser]:
        return load_language_model(
            settings.language,
            settings.layers,
            dtype,
            settings.pretrained,
            output_layer,
            commit=self._commit,
            preprocessing=preprocessing_of(settings),
        )

    def _ready(self, model: Any, name: str) -> int:
        """Called once the model is on its device. Returns the most tokens that it reads."""
        self.backbone = Backbone.checked(model, name)
        return self.backbone.most_tokens

    def _entry(self, settings: LanguageSettings) -> int:
        entry = settings.entry(self.backbone.depth)
        # The earlier layers get large batches only, for which a packed copy is not worth its memory.
        use_stock_kernels(getattr(self.model, layers_name(self.model))[:entry])
        return entry

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        words = self.model.get_input_embeddings()
        embeddings_ND: Tensor = words(to_device(np.array(tokens), words.weight.device))
        return embeddings_ND

    def _encode(self, embeddings_ND: Tensor, lengths: list[int], origin_N: Integers | None = None) -> Prefill:
        cache = KVCache(len(lengths), prompt_PL2HE=self._preamble_PL2HE)
        read = self.backbone.prefill(embeddings_ND, lengths, cache, self.first_layer, origin_N)
        return read if self._keeps_past else read._replace(past_NL2HE=read.hidden_ND[:, :0])
