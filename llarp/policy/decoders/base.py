"""What a decoder returns. Shapes: N steps, A skills."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from llarp.policy.distributions import Categorical, Distribution
from llarp_base.errors import InputError


class Decision(tuple[Any, Tensor]):
    """A distribution over actions and a value, for each step. Tensors that it gets by name are in `extras`.

    Log-probabilities NA stand for a `Categorical`, both when it is made and when it is unpacked as a pair.
    """

    distribution: Distribution
    values_N: Tensor
    extras: Mapping[str, Tensor]

    def __new__(cls, actions: Distribution | Tensor, values_N: Tensor, **extras: Tensor) -> Self:
        distribution = actions if isinstance(actions, Distribution) else Categorical(actions)
        first = distribution.log_probabilities_NA if isinstance(distribution, Categorical) else distribution
        decision = super().__new__(cls, (first, values_N))
        decision.distribution = distribution
        decision.values_N = values_N
        decision.extras = extras
        return decision

    def __getnewargs__(self) -> tuple[Distribution, Tensor]:
        return self.distribution, self.values_N

    @property
    def log_probabilities_NA(self) -> Tensor:
        if not isinstance(self.distribution, Categorical):
            raise InputError("these actions are no list of skills. Use the decision's distribution.")
        return self.distribution.log_probabilities_NA

    def log_probability(self, action_N: Tensor) -> Tensor:
        return self.distribution.log_probability(action_N)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()
