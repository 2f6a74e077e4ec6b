"""What else an environment observes, in the step's token.

    vector          MLP(asinh((vector - mean) / deviation))
    text            W mean(LM(text)), only where steps do not pass the model's first layer

asinh leaves small numbers as they are, and tames large ones. The moments are those of all training so far,
or 0 and 1 without `policy.normalise_vector`. Elsewhere a step's text stands in the sequence, word for word.
Shapes: N steps, S tokens of one, K numbers of the vector, D model width.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from llarp.common.ranks import Ranks
from llarp.models.frame_encoder import FrameEncoder
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature, Optimise
from llarp.policy.layers import mlp
from llarp.policy.spans import Spans
from llarp.policy.steps import MORE_FEATURES, TEXT_SUMMARY, VECTOR, Steps

_VARIANCE_FLOOR = 1e-8


class MoreCameras(Feature):
    """The tokens of each further camera follow the first's."""

    depends_on_actions = False

    def __init__(self, policy: PolicyDescription, own_adapters: Sequence[nn.Module | None]) -> None:
        """Without adapters of their own, they share the first camera's."""
        super().__init__()
        adapters = own_adapters or [policy.adapter] * (policy.interface.cameras - 1)
        self._adapters = [adapter for adapter in adapters if adapter is not None]
        for camera, adapter in enumerate(own_adapters):
            self.add_module(str(camera), adapter)

    def after_adapter(self, tokens_NSD: Tensor, steps: Steps) -> Tensor:
        more = [adapter(steps[MORE_FEATURES][:, n].float()) for n, adapter in enumerate(self._adapters)]
        return torch.cat([tokens_NSD, *more], dim=1)


class VectorEmbedding(Feature):
    depends_on_actions = False

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        size = policy.interface.vector
        self.mlp = mlp(size, policy.settings.adapter_width, policy.language.width)
        self._normalises = policy.settings.normalise_vector
        # In double precision, since a number may vary by a millionth of its mean.
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean_K = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.variance_K = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def embed(self, steps: Steps) -> Tensor:
        standard_NK = (steps[VECTOR] - self.mean_K) * (self.variance_K + _VARIANCE_FLOOR).rsqrt()
        embedded_ND: Tensor = self.mlp(standard_NK.float().asinh())
        return embedded_ND

    @torch.no_grad()
    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Adds all ranks' steps to the moments, by the formula of Chan et al. (1979)."""
        if self._normalises:
            centred_NK = spans.steps[VECTOR] - self.mean_K
            sums_3K = torch.stack([centred_NK.pow(power).sum(dim=0) for power in range(3)])
            ranks.all_reduce(sums_3K)
            total = self.count + sums_3K[0, 0]
            shift_K = sums_3K[1] / total
            self.variance_K.copy_(
                ((self.count * self.variance_K + sums_3K[2]) / total - shift_K**2).clamp_min(0)
            )
            self.mean_K.add_(shift_K)
            self.count.copy_(total)
        return {}


class TextEmbedding(Feature):
    depends_on_actions = False

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.layer = nn.Linear(policy.language.width, policy.language.width)

    def embed(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.layer(steps[TEXT_SUMMARY])
        return embedded_ND


def encoded_again(vision: FrameEncoder, steps: Steps) -> dict[str, Tensor]:
    """The columns of features, from an encoder that has learned since."""
    frames = steps["frames"]
    features = vision.features(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
    return {"features": features[:, 0]} | ({MORE_FEATURES: features[:, 1:]} if frames.shape[1] > 1 else {})
