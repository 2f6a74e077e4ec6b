"""Trust: how far the policy goes by its eyes. It scales all that it makes of a frame.

With m a frame's C features, averaged over its patches, and their mean and covariance in training:

    distance = (m - mean)ᵀ (covariance + variance_floor · I)⁻¹ (m - mean) / C        Mahalanobis's, squared
    trust    = 1 / (1 + (distance / half_distance)^sharpness)

A frame like those of training has a distance near 1. Trust is also 0 throughout `blind_share` of the training
episodes, so the policy learns to act without sight. It falls back on that where the world looks unfamiliar.
The numbers are `policy.learned_trust.*`.

Shapes: N steps, C features, S tokens of a step, D model width.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llarp.common.devices import to_device
from llarp.common.ranks import Ranks
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature, Optimise
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import Steps

TRUST = "trust"
"""The column N, from 0 to 1."""
_SEES = "sees"


class Trust(Feature):
    depends_on_actions = False

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.settings = policy.settings.learned_trust
        features = policy.vision.shape[-1]
        self.mean_C = nn.Buffer(torch.zeros(features))
        self.covariance_CC = nn.Buffer(torch.zeros(features, features))
        self.whitening_CC = nn.Buffer(torch.zeros(features, features))
        """Its square is the inverse in the formula. Until it is measured, every frame is familiar."""

    def begin(self, trajectories: Sequence[Trajectory]) -> None:
        for trajectory in trajectories:
            rng = trajectory.training_rng(TRUST)
            trajectory.state[_SEES] = np.array(rng is None or rng.random() >= self.settings.blind_share)

    @torch.no_grad()
    def observe(self, spans: Spans) -> dict[str, Tensor]:
        features = spans.steps["features"].float()
        look_NC = features.mean(dim=1) if features.ndim == 3 else features
        distance_N = ((look_NC - self.mean_C) @ self.whitening_CC.T).square().mean(dim=1)
        familiarity_N = 1 / (1 + (distance_N / self.settings.half_distance) ** self.settings.sharpness)
        sees_N = np.array([trajectory.state[_SEES] for trajectory in spans.trajectories])
        trust_N = familiarity_N * to_device(sees_N, look_NC.device)
        return {TRUST: trust_N, "look": look_NC, "familiarity": familiarity_N}

    def after_adapter(self, tokens_NSD: Tensor, steps: Steps) -> Tensor:
        return tokens_NSD * steps[TRUST][:, None, None]

    def remarks(self, spans: Spans, decision: Decision) -> list[dict[str, Any]]:
        return [{"trust": round(trust, 3)} for trust in spans.steps[TRUST].tolist()]

    @torch.no_grad()
    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Mixes this rollout's frames into the moments. Returns the mean `familiarity` that they had."""
        own = [len(spans.steps["look"]), spans.steps["familiarity"].sum().item()]
        frames, familiarity = np.sum(ranks.gather(own), axis=0).tolist()
        rate = self.settings.rate if self.whitening_CC.any() else 1.0

        # In double precision, since some variances are a millionth of the squared mean.
        centred_NC = spans.steps["look"].double() - self.mean_C
        shift_C = rate * centred_NC.sum(dim=0) / frames
        spread_CC = rate * centred_NC.T @ centred_NC / frames
        ranks.all_reduce(shift_C)
        ranks.all_reduce(spread_CC)
        covariance_CC = (1 - rate) * self.covariance_CC.double() + spread_CC - shift_C.outer(shift_C)
        self.mean_C.add_(shift_C.float())
        self.covariance_CC.copy_(covariance_CC)

        variances_C, directions_CC = torch.linalg.eigh(covariance_CC)
        scale_C = (variances_C.clamp_min(0) + self.settings.variance_floor).rsqrt()
        self.whitening_CC.copy_(scale_C[:, None] * directions_CC.T)
        return {"familiarity": familiarity / frames}


def trust_of(steps: Steps, is_on: bool) -> Tensor | float:
    """N1, or 1 for a policy without the feature."""
    return steps[TRUST][:, None] if is_on else 1.0
