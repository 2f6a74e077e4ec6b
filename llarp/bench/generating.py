"""The baseline for skills as words: a plain loop over transformers' `generate`, with the same model and LoRA.

Each step is a prompt of its own, with the preamble, the instruction and the episode so far. It is read once
to act, and once more to learn. Shapes: N steps, T tokens, D model width.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llarp.common.devices import fused_attention, to_device
from llarp.envs.protocol import Array
from llarp.models.kernels.onednn import use_stock_kernels
from llarp.models.loading import empty_model
from llarp.policy.actor import Actor
from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.words import WordsDecoder
from llarp.policy.policy import Policy
from llarp.policy.sequence import Cached
from llarp.policy.spans import Spans, Trajectory
from llarp.rl.ppo import PPO
from llarp.rl.rollout import Segment


class RereadingPolicy(Policy):
    head: WordsDecoder

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        use_stock_kernels(self)
        whole = empty_model(self.settings.language, self.revisions.get("language"))
        setattr(whole, whole.base_model_prefix, self.language.model)
        whole.set_output_embeddings(self.language.backbone.head)
        self.generate = whole.generate

    def prompts(self, spans: Spans, with_answers: bool) -> tuple[Tensor, Tensor, Tensor]:
        """One for each of `spans.steps`, padded on the left; which tokens are real; the steps' own tokens."""
        layout = self.layout
        tokens_CSD = self.embed(spans.context)
        prompts = []
        by_span = zip(spans.trajectories, spans.start_B, tokens_CSD.split(spans.stop_B.tolist()), strict=True)
        for trajectory, start, own_CSD in by_span:
            before = self.language.preamble_tokens + self.language.tokens(trajectory.text)
            for step in range(start, len(own_CSD)):
                words = before + layout.tokens(trajectory.lines[: step + 1])
                words += layout.answer(trajectory.lines[step]) if with_answers else []
                prompts.append(layout.embedded([words], own_CSD[: step + 1].flatten(0, 1)))
        real = [torch.ones(len(prompt), dtype=torch.int64, device=prompt.device) for prompt in prompts]
        prompts_NTD, real_NT = (
            pad_sequence(x, batch_first=True, padding_side="left") for x in (prompts, real)
        )
        return prompts_NTD.to(self.language.dtype), real_NT, tokens_CSD[spans.in_context_N]

    def forward(self, spans: Spans, cache: Cached | None = None) -> Decision:
        prompts_NTD, real_NT, tokens_NSD = self.prompts(spans, with_answers=True)
        positions = (real_NT.cumsum(dim=1) - 1).clamp_min(0)
        with fused_attention(real_NT.device):
            output = self.language.model(
                inputs_embeds=prompts_NTD, attention_mask=real_NT, position_ids=positions
            )
        hidden_NTD = output.last_hidden_state.float()
        lines = spans.lines
        decided_at = [-1 - len(self.layout.answer(line)) for line in lines]
        steps = [*range(len(lines)), *(choice.step for choice in spans.choices)]
        places = decided_at + [decided_at[choice.step] + choice.offset for choice in spans.choices]
        return self.decode(hidden_NTD[steps, places], tokens_NSD, spans)

    def tokens_to_replay(self, trajectory: Trajectory, steps: int) -> tuple[int, int]:
        return 0, len(self.language.preamble_tokens) + sum(super().tokens_to_replay(trajectory, steps))


class StepwisePPO(PPO):
    def _micro_batches(self, minibatch: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Of single steps, since all the prompts of one long episode would not fit in memory."""
        steps = [
            Segment(s.trajectory, s.start + n, s.row, s.time + n, 1)
            for s in minibatch
            for n in range(s.length)
        ]
        return super()._micro_batches(steps)


class GeneratingActor(Actor):
    policy: RereadingPolicy

    def refresh_cache(self, rows: Sequence[int], scores: bool = True) -> Decision:
        """It keeps no cache, so it goes on with the skills that it has already written."""
        return Decision(self._log_probabilities[list(rows)], self._values[list(rows)])

    def draw(self, rows: Sequence[int], decision: Decision, uniform: Array) -> tuple[Tensor, Decision]:
        return self._skills[list(rows)], self.refresh_cache(rows)

    def _decide(self, rows: list[int], spans: Spans, restarted: Sequence[int], scores: bool) -> Decision:
        policy = self.policy
        spellings = [list(its or ()) for its in spans.lines[0].offered.tokens]
        ending = spellings[0][-1]

        def allowed(_row: int, written: Tensor) -> list[int]:
            so_far = written.tolist()
            return [its[len(so_far)] for its in spellings if its[: len(so_far)] == so_far != its] or [ending]

        prompts_NTD, real_NT, tokens_NSD = policy.prompts(spans, with_answers=False)
        with fused_attention(real_NT.device):
            output = policy.generate(
                inputs_embeds=prompts_NTD,
                attention_mask=real_NT,
                prefix_allowed_tokens_fn=allowed,
                max_new_tokens=max(map(len, spellings)),
                eos_token_id=ending,
                pad_token_id=ending,
                do_sample=True,
                top_k=0,
                output_scores=True,
                output_hidden_states=True,
                return_dict_in_generate=True,
            )
        by_token_NT = (
            torch.stack(output.scores, dim=1).log_softmax(dim=2).gather(2, output.sequences[..., None])
        )
        written = [tokens[: tokens.index(ending) + 1] for tokens in output.sequences.tolist()]
        decision = policy.decode(output.hidden_states[0][-1][:, -1].float(), tokens_NSD, spans)

        if not hasattr(self, "_skills"):
            self._skills = torch.zeros(len(rows), dtype=torch.int64, device=real_NT.device)
            self._values = torch.zeros(len(rows), device=real_NT.device)
            self._log_probabilities = torch.zeros(len(rows), len(spellings), device=real_NT.device)
        self._skills[rows] = to_device(np.array(list(map(spellings.index, written))), real_NT.device)
        self._values[rows] = decision.values_N
        # Only the entry of the skill that it has written is ever read.
        self._log_probabilities[rows] = by_token_NT.sum(dim=1)
        return decision
