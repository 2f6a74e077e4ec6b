"""What else an environment observes, in the step's token.

    vector          MLP(asinh(vector))      asinh leaves small numbers as they are, and tames large ones
    text            W mean(LM(text))        only where steps do not pass the model's first layer

Elsewhere a step's text stands in the sequence, word for word.
Shapes: N steps, S tokens of one, D model width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from llarp.models.frame_encoder import FrameEncoder
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.layers import mlp
from llarp.policy.steps import MORE_FEATURES, TEXT_SUMMARY, VECTOR, Steps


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
        self.mlp = mlp(policy.interface.vector, policy.settings.adapter_width, policy.language.width)

    def embed(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.mlp(steps[VECTOR].asinh())
        return embedded_ND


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
