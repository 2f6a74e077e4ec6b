"""Motion: what has changed in the first camera's features since the step before, in the step's token.

    MLPAdapter(d / sqrt(mean d² + floor)),    d = features_t - features_{t-1}, and 0 at an episode's start

It does what a stack of frames does for other agents: one frame does not show which way a ball flies.
Shapes: N steps, D model width.
"""

from torch import Tensor

from llarp.policy.adapters.mlp import MLPAdapter
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps

_FLOOR = 1e-4


class Motion(Feature):
    depends_on_actions = False

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        self.adapter = MLPAdapter(policy)

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        change = spans.steps["features"].float() - spans.preceding["features"].float()
        mean_square = change.square().mean(dim=tuple(range(1, change.ndim)), keepdim=True)
        return {"motion": change * (mean_square + _FLOOR).rsqrt()}

    def embed(self, steps: Steps) -> Tensor:
        embedded_ND: Tensor = self.adapter(steps["motion"]).mean(dim=1)
        return embedded_ND
