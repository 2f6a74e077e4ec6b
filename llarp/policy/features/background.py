"""The background: what the frames of training share is taken off before the adapter sees them.

With x_pc the feature c of the patch p, and means over the frames of training:

    foreground_pc = (x_pc - mean x_pc) / sqrt(mean over p of the variance of x_pc + variance_floor)

With a fixed camera, a small thing that moves then stands out. The numbers are `policy.learned_background.*`.

Shapes: N steps, P patches, C features of one. An encoder that pools has no P.
"""

import numpy as np
import torch
from torch import Tensor, nn

from llarp.common.ranks import Ranks
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature, Optimise
from llarp.policy.spans import Spans


class Background(Feature):
    depends_on_actions = False

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.settings = policy.settings.learned_background
        self.mean_PC = nn.Buffer(torch.zeros(policy.vision.shape))
        self.variance_C = nn.Buffer(torch.ones(policy.vision.shape[-1]))

    def before_adapter(self, encoded: Tensor) -> Tensor:
        scale_C = (self.variance_C + self.settings.variance_floor).rsqrt()
        return (encoded - self.mean_PC) * scale_C

    @torch.no_grad()
    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Mixes this rollout's frames into the moments. The first rollout sets them."""
        features_NPC = spans.steps["features"].float()
        frames = sum(ranks.gather(len(features_NPC)))
        rate = self.settings.rate if self.mean_PC.any() else 1.0

        mean_PC = features_NPC.sum(dim=0) / frames
        ranks.all_reduce(mean_PC)
        self.mean_PC.lerp_(mean_PC, rate)

        spread_PC = (features_NPC - self.mean_PC).square_().sum(dim=0) / frames
        variance_C = spread_PC.view(-1, len(self.variance_C)).mean(dim=0)
        ranks.all_reduce(variance_C)
        self.variance_C.lerp_(variance_C, rate)
        return {}
