"""Learned relevance: marks the patches that the instruction is about, and learns from its rewarded steps.

With x_p a patch's features, and i the mean hidden state of the instruction:

    match(p)     = K standardised(x_p) · Q LayerNorm(i - mean i) / √D
    relevance(p) = trust · sigmoid(sharpness · (match(p) - threshold))

It learns to tell from a rewarded step's frame which instruction it had, which only what was asked for helps
with. Its numbers are `policy.learned_relevance.*`.

Shapes: N steps, P patches, C features of a patch, D model width, K key width, E examples, A skills.
"""

import math
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool2d, binary_cross_entropy_with_logits, layer_norm

from llarp.common.devices import to_device
from llarp.common.ranks import Ranks
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Extension, Feature, Optimise
from llarp.policy.features.looks import looks
from llarp.policy.features.trust import trust_of
from llarp.policy.layers import inverse_deviation
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps


class Relevance(Extension):
    """Writes `relevance` NP, from 0 to 1."""

    needs_patches = True
    frames_EPC: Tensor
    instructions_ED: Tensor
    skill_E: Tensor

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.settings = policy.settings.learned_relevance
        self._has_trust = policy.settings.trust
        self._is_blind = policy.settings.blind
        self.learning_rate_scale = self.settings.rate_scale
        patches, features = policy.vision.shape
        width = policy.language.width
        self.key = nn.Linear(features, self.settings.width)
        self.query = nn.Linear(width, self.settings.width, bias=False)
        nn.init.zeros_(self.query.weight)
        self.where_AP = nn.Parameter(torch.zeros(len(policy.skills), patches))
        """Where in the frame the cause of each skill's reward usually is."""
        self.mean_C = nn.Buffer(torch.zeros(features))
        self.scale_C = nn.Buffer(torch.ones(features))
        self.mean_D = nn.Buffer(torch.zeros(width))
        self.register_buffer("frames_EPC", torch.zeros(0, patches, features).bfloat16(), persistent=False)
        self.register_buffer("instructions_ED", torch.zeros(0, width), persistent=False)
        self.register_buffer("skill_E", torch.zeros(0, dtype=torch.int64), persistent=False)

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        keys_NPK = self._keys(spans.steps["features"])
        queries_NK = self._queries(spans.pooled_ND)
        match_NP = torch.einsum("npk,nk->np", keys_NPK, queries_NK)
        marks_NP = (self.settings.sharpness * (match_NP - self.settings.threshold)).sigmoid()
        return {"relevance": trust_of(spans.steps, self._has_trust) * marks_NP}

    def remarks(self, spans: Spans, decision: Decision) -> list[dict[str, Any]]:
        mark_N, patch_N = spans.steps["relevance"].max(dim=1)
        side = math.isqrt(self.where_AP.shape[1])
        return [] if self._is_blind else looks(patch_N, mark_N, side, ["the instruction"] * len(patch_N))

    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Returns `relevance_loss`: that of the first batch, once any rank has had a reward."""
        self._keep_examples(spans)
        if not self._measure(ranks):
            return {}
        losses = []
        for _ in range(self.settings.passes):
            loss = self._pairing_loss(rng) / ranks.size
            optimise(loss)
            losses.append(loss.detach())
        return {"relevance_loss": sum(ranks.gather(losses[0].item()))}

    def _keys(self, frames_NPC: Tensor) -> Tensor:
        keys_NPK: Tensor = self.key((frames_NPC.float() - self.mean_C) * self.scale_C)
        return keys_NPK

    def _queries(self, instructions_ND: Tensor) -> Tensor:
        """What all instructions share is taken off, so a patch can only match one rather than another."""
        own_ND = layer_norm(instructions_ND - self.mean_D, self.mean_D.shape)
        queries_NK: Tensor = self.query(own_ND) / math.sqrt(len(self.mean_D))
        return queries_NK

    @torch.no_grad()
    def _keep_examples(self, spans: Spans) -> None:
        newest = slice(-self.settings.examples, None)
        is_rewarded_N = spans.steps["reward"] > 0
        rewarded = spans.steps.where(is_rewarded_N)
        self.frames_EPC = torch.cat([self.frames_EPC, rewarded["features"].bfloat16()])[newest]
        instructions_ND = spans.pooled_ND[is_rewarded_N]
        self.instructions_ED = torch.cat([self.instructions_ED, instructions_ND])[newest]
        self.skill_E = torch.cat([self.skill_E, rewarded["skill"]])[newest]

    @torch.no_grad()
    def _measure(self, ranks: Ranks) -> bool:
        """Every rank gets the same moments. Returns whether any has an example."""
        count = sum(ranks.gather(len(self.skill_E)))
        if not count:
            return False
        frames_EPC = self.frames_EPC.float()
        columns = frames_EPC.mean(dim=1), frames_EPC.square().mean(dim=1), self.instructions_ED
        sums = torch.cat(columns, dim=1).sum(dim=0)
        ranks.all_reduce(sums)
        mean_C, square_C, mean_D = (sums / count).split([column.shape[1] for column in columns])
        self.mean_C.copy_(mean_C)
        self.scale_C.copy_(inverse_deviation(mean_C, square_C, self.settings.variance_floor))
        self.mean_D.copy_(mean_D)
        return True

    def _pairing_loss(self, rng: np.random.Generator) -> Tensor:
        """Every frame of a batch against every instruction, as in SigLIP. A match is then a log odds."""
        if not len(self.skill_E):
            return 0 * self.where_AP.sum()
        batch = self.settings.batch
        chosen = to_device(rng.integers(len(self.skill_E), size=batch), self.skill_E.device)
        keys = self._keys(self.frames_EPC[chosen])
        queries = self._queries(self.instructions_ED[chosen])
        where = self.settings.place_gain * self.where_AP.index_select(0, self.skill_E[chosen])
        match = torch.einsum("fpk,ik->fip", keys, queries)
        odds = (where.log_softmax(dim=1)[:, None] + match).logsumexp(dim=2)
        is_pair = torch.eye(batch, device=odds.device)
        return batch * binary_cross_entropy_with_logits(odds - math.log(batch - 1), is_pair)


class RelevanceEmbedding(Feature):
    """Its part of the step's token: W (token_gain · the greatest relevance in each cell of the grid)."""

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self._side = policy.settings.grid
        self._gain = policy.settings.learned_relevance.token_gain
        self.cells = nn.Linear(self._side**2, policy.language.width, bias=False)

    def embed(self, steps: Steps) -> Tensor:
        relevance_NP = steps["relevance"]
        maps = rearrange(relevance_NP, "n (h w) -> n 1 h w", h=math.isqrt(relevance_NP.shape[1]))
        embedded_ND: Tensor = self.cells(self._gain * adaptive_max_pool2d(maps, self._side).flatten(1))
        return embedded_ND
