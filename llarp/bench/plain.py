"""The baseline: the same policy, computed as the reference implementation does, on stock transformers.

Instructions are padded to 30 tokens, beside any prompt, and episodes to 32 steps. Instruction and prompt are
recomputed for every episode and update, and every frame is encoded.
Shapes: B rows, T tokens, S tokens per step, D model width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache

from language_rearrangement import MAX_STEPS
from llarp.common.devices import fused_attention, to_device
from llarp.config.installed import PolicySettings
from llarp.envs.protocol import Action
from llarp.models.kernels.onednn import use_stock_kernels
from llarp.models.loading import CACHE_ARGUMENT
from llarp.models.stock_layers import twin
from llarp.policy.actor import Actor, SetAside
from llarp.policy.decoders.base import Decision
from llarp.policy.instruction import Instruction
from llarp.policy.observing import append_steps
from llarp.policy.policy import Policy
from llarp.policy.sequence import Cached
from llarp.policy.sequence import Sequence as Pass
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import StepStore

INSTRUCTION_TOKENS = 30


class PlainPolicy(Policy):
    def __init__(self, settings: PolicySettings, *arguments: Any, **options: Any) -> None:
        super().__init__(replace(settings, int8_prefill=False, int8_steps=False), *arguments, **options)
        use_stock_kernels(self)
        language = self.language
        model = self.language.model
        for weight in model.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.to(language.dtype)
        self._preamble = language.preamble_tokens
        self.padded = len(self._preamble) + len(language.tokens("")) + INSTRUCTION_TOKENS - 1
        """The tokens before an episode's first step."""
        self._parts = {"late": model}
        if entry := language.first_layer:
            self._parts = {"early": twin(model), "late": twin(model)}
            self._parts["early"].layers = self._parts["early"].layers[:entry]
            self._parts["early"].norm = nn.Identity()
            self._parts["late"].layers = self._parts["late"].layers[entry:]
            for index, layer in enumerate(self._parts["late"].layers):
                layer.self_attn.layer_idx = index

    def forward(self, spans: Spans, cache: Cached | None = None) -> Decision:
        tokens_NSD = self.embed(spans.context)
        stops = spans.stop_B.tolist()

        def by_episode(tokens_NSD: Tensor) -> Tensor:
            parts = tokens_NSD.split(stops)
            return torch.stack([pad(part, (0, 0, 0, 0, 0, MAX_STEPS - len(part))) for part in parts])

        steps = by_episode(self.enter(tokens_NSD, Pass(spans, self.layout)))
        words_BTD, real_BT = self.padded_instructions([trajectory.text for trajectory in spans.trajectories])
        inputs = torch.cat(
            [self.before_entry(words_BTD, real_BT), steps.flatten(1, 2).to(words_BTD.dtype)], dim=1
        )
        hidden = self.stock(inputs, pad(real_BT, (0, inputs.shape[1] - self.padded), value=True))

        at_steps = hidden[:, self.padded :].view_as(steps)
        time_T = np.arange(MAX_STEPS)
        wanted = to_device(
            (spans.start_B[:, None] <= time_T) & (time_T < spans.stop_B[:, None]), steps.device
        )
        read = self.described(hidden if self.language.is_trained else hidden.detach(), words_BTD, real_BT)
        return self.decode(
            at_steps[wanted][:, -1], by_episode(tokens_NSD)[wanted], spans.with_instructions(read)
        )

    def tokens_to_replay(self, trajectory: Trajectory, steps: int) -> tuple[int, int]:
        return self.padded, MAX_STEPS * self.settings.tokens_per_frame

    def padded_instructions(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Embeddings, padded on the left, and which of them are real."""
        sentences = [self._preamble + self.language.tokens(text) for text in texts]
        ids = to_device(np.array([[-1] * (self.padded - len(s)) + s for s in sentences]), self.device)
        return self.language.model.get_input_embeddings()(ids.clamp_min(0)), ids >= 0

    def before_entry(self, words_BTD: Tensor, real_BT: Tensor) -> Tensor:
        """With late entry, the instructions first pass the early layers alone."""
        if "early" not in self._parts:
            return words_BTD
        return self.stock(words_BTD, real_BT, part="early").to(words_BTD.dtype)

    def stock(
        self, inputs_BTD: Tensor, real_BT: Tensor, cache: DynamicCache | None = None, part: str = "late"
    ) -> Tensor:
        positions = (real_BT.cumsum(dim=1) - 1).clamp_min(0)[:, -inputs_BTD.shape[1] :]
        with fused_attention(inputs_BTD.device):
            output = self._parts[part](
                inputs_embeds=inputs_BTD,
                attention_mask=real_BT,
                position_ids=positions,
                use_cache=cache is not None,
                **{CACHE_ARGUMENT: cache},
            )
        hidden: Tensor = output.last_hidden_state.float()
        return hidden

    def described(self, hidden_BTD: Tensor, words_BTD: Tensor, real_BT: Tensor) -> list[Instruction]:
        real_BT = real_BT & (real_BT.cumsum(dim=1) > len(self._preamble))
        hidden_ND = hidden_BTD[:, : self.padded][real_BT]
        lengths = real_BT.sum(dim=1).tolist()
        return self.language.described(words_BTD[real_BT], hidden_ND, hidden_ND[:, :0], lengths, ())


class PlainActor(Actor):
    """One stock cache for all rows: the instructions, then a window of the latest steps.

    A stock cache appends at one position for all rows, so a mask hides the steps of earlier episodes.
    """

    policy: PlainPolicy

    def __init__(
        self, policy: PlainPolicy, rows: int, *, compile: bool = False, store: StepStore | None = None
    ) -> None:
        super().__init__(policy, rows, store=store)
        self._rows = rows
        self._stock: Any = None
        self._real_BT = torch.empty(0)
        self._last: list[Tensor] = []

    @torch.no_grad()
    def observe(
        self,
        observation: Mapping[str, Any],
        previous_skills: Mapping[int, Action | None],
        frame_since: object = None,
        training_seeds: Sequence[int] | None = None,
        scores: bool = True,
    ) -> Decision:
        rows = list(previous_skills)
        policy = self.policy
        if starting := [row for row in rows if previous_skills[row] is None]:
            self._start(starting, [observation["instruction"][row] for row in starting], training_seeds)
        with fused_attention(self._real_BT.device):
            features = policy.vision(to_device(observation["image"][rows], self._real_BT.device))
        append_steps(policy, self.store, self.trajectories, features, observation, previous_skills)

        spans = Spans.latest([self.trajectories[row] for row in range(self._rows)])
        tokens_BSD = policy.embed(spans.steps)
        self._real_BT = pad(self._real_BT, (0, tokens_BSD.shape[1]), value=True)
        entering_BSD = policy.enter(
            tokens_BSD, Pass(spans, policy.layout, Cached(self._cache, rows, spans.start_B))
        )
        hidden = policy.stock(entering_BSD.to(policy.language.model.dtype), self._real_BT, self._stock)
        self._drop_oldest(tokens_BSD.shape[1])
        self._last = list(policy.decode(hidden[:, -1], tokens_BSD, spans))
        return self.refresh_cache(rows)

    def refresh_cache(self, rows: Sequence[int], scores: bool = True) -> Decision:
        """It goes on with the cache of the old weights, which costs nothing."""
        return Decision(*(part[rows] for part in self._last))

    def last_values(self, episodes: Sequence[SetAside], *_: Any) -> Tensor:
        """The reference implementation takes a time-out for an end."""
        return torch.zeros(len(episodes), device=self.policy.device)

    def _start(self, rows: list[int], texts: list[str], training_seeds: Sequence[int] | None) -> None:
        words, real = self.policy.padded_instructions(texts)
        fresh: Any = DynamicCache()
        entering = self.policy.before_entry(words, real)
        read = self.policy.described(self.policy.stock(entering, real, fresh), words, real)
        for instruction, entry_D in zip(read, entering[:, -1].float(), strict=True):
            instruction.entry_D = entry_D
        if self.policy.language.readers:
            # The reference implementation reads nothing on, so the baseline computes that in our way.
            for instruction, ours in zip(read, self.policy.language.instructions(texts), strict=True):
                instruction.read_on = ours.read_on
        self._begin(rows, texts, read, training_seeds and [training_seeds[row] for row in rows])
        if self._stock is None:
            self._stock = fresh
            self._real_BT = real
            return
        self._real_BT[rows] = pad(real, (0, self._real_BT.shape[1] - self.policy.padded))
        for layer, new in zip(self._stock.layers, fresh.layers, strict=True):
            layer.keys[rows, :, : self.policy.padded] = new.keys
            layer.values[rows, :, : self.policy.padded] = new.values

    def _drop_oldest(self, count: int) -> None:
        if (length := self._real_BT.shape[1]) > self.policy.padded + MAX_STEPS * count:
            kept = to_device(
                np.r_[: self.policy.padded, self.policy.padded + count : length], self._real_BT.device
            )
            self._real_BT = self._real_BT[:, kept]
            for layer in self._stock.layers:
                layer.keys = layer.keys.index_select(2, kept)
                layer.values = layer.values.index_select(2, kept)
