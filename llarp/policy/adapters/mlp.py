"""The paper's adapter: tokens = W₂ ReLU(W₁ features).

An encoder that gives patches has them pooled into a grid first, which keeps what is where.
Shapes: N steps, P patches, C features of one, G cells of the grid, S tokens of a step, D model width.
"""

import math

from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.layers import mlp
from llarp.policy.spans import Spans

POOLED = "pooled features"


class MLPAdapter(nn.Module):
    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        settings = policy.settings
        self._side = settings.grid
        self._tokens = settings.tokens_per_frame
        inputs = policy.vision.shape[-1]
        self.shrinks = policy.vision.shape[:-1].numel() >= (2 * settings.grid) ** 2
        """Whether pooling leaves at most a quarter of the patches."""
        self.cell: nn.Module | None = None
        if len(policy.vision.shape) > 1:
            self.cell = nn.Sequential(nn.Linear(inputs, settings.cell_width), nn.ReLU())
            inputs = settings.cell_width * settings.grid**2
        self.mlp = mlp(inputs, settings.adapter_width, self._tokens * policy.language.width)

    def forward(self, features: Tensor) -> Tensor:
        """From NC or NPC to NSD."""
        if self.cell is not None:
            cells_NGC = self.cell(self.pooled(features))
            # What all cells share, such as the floor, would drown the few that differ.
            features = (cells_NGC - cells_NGC.mean(dim=1, keepdim=True)).flatten(1)
        tokens_NSD: Tensor = self.mlp(features).unflatten(1, (self._tokens, -1))
        return tokens_NSD

    def pooled(self, features_NPC: Tensor) -> Tensor:
        """NGC. It has no weights, and leaves what it has pooled as it is."""
        maps = rearrange(features_NPC, "n (h w) c -> n c h w", h=math.isqrt(features_NPC.shape[1]))
        if maps.shape[-1] == self._side:
            return features_NPC
        return rearrange(adaptive_avg_pool2d(maps, self._side), "n c h w -> n (h w) c")


class Pooling(Feature):
    """Pools a step's patches as it is observed, so that no pass of an update does so again."""

    def __init__(self, adapter: MLPAdapter) -> None:
        super().__init__()
        self._pooled = adapter.pooled

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        return {POOLED: self._pooled(spans.steps["features"].float())}
