"""What a decoder chooses actions by. Shapes: N steps, A skills, P parts or numbers, K choices of a part."""

from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

_LEAST_LOG = -1e4
"""A decoder may rule a skill out with minus infinity."""
_MOST_UNIFORM = 1 - 1e-12


class Distribution:
    """One for each of N steps. Every method gives a value or an action for each."""

    def log_probability(self, action_N: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def divergence(self, other: Self) -> Tensor:
        """KL(self ‖ other)."""
        raise NotImplementedError

    def sample(self, uniform: Tensor) -> Tensor:
        """From numbers in (0, 1]. The caller draws those, so that each episode can have its own."""
        raise NotImplementedError

    def mode(self) -> Tensor:
        raise NotImplementedError

    def without(self, forbidden_NA: Tensor) -> "Distribution":
        """Only a list of skills has an action mask."""
        return self


class Categorical(Distribution):
    def __init__(self, log_probabilities_NA: Tensor) -> None:
        self.log_probabilities_NA = log_probabilities_NA

    def log_probability(self, action_N: Tensor) -> Tensor:
        return self.log_probabilities_NA.gather(1, action_N[:, None])[:, 0]

    def entropy(self) -> Tensor:
        return entropy_of(self.log_probabilities_NA)

    def divergence(self, other: Self) -> Tensor:
        return divergence_of(self.log_probabilities_NA, other.log_probabilities_NA)

    def sample(self, uniform: Tensor) -> Tensor:
        return gumbel_max(self.log_probabilities_NA, uniform)

    def mode(self) -> Tensor:
        return self.log_probabilities_NA.argmax(dim=1)

    def without(self, forbidden_NA: Tensor) -> Distribution:
        return Categorical(self.log_probabilities_NA.masked_fill(forbidden_NA, -torch.inf).log_softmax(dim=1))


class Factored(Distribution):
    """Independent choices, as `MultiDiscrete` has."""

    def __init__(self, log_probabilities_NPK: Tensor) -> None:
        self.log_probabilities_NPK = log_probabilities_NPK

    def log_probability(self, action_N: Tensor) -> Tensor:
        return self.log_probabilities_NPK.gather(2, action_N.long()[..., None]).sum(dim=(1, 2))

    def entropy(self) -> Tensor:
        return entropy_of(self.log_probabilities_NPK).sum(dim=1)

    def divergence(self, other: Self) -> Tensor:
        return divergence_of(self.log_probabilities_NPK, other.log_probabilities_NPK).sum(dim=1)

    def sample(self, uniform: Tensor) -> Tensor:
        return gumbel_max(self.log_probabilities_NPK, uniform.view_as(self.log_probabilities_NPK))

    def mode(self) -> Tensor:
        return self.log_probabilities_NPK.argmax(dim=2)


class Gaussian(Distribution):
    """Independent numbers, as `Box` has."""

    def __init__(self, mean_NP: Tensor, deviation_NP: Tensor) -> None:
        self.normal = Normal(mean_NP, deviation_NP, validate_args=False)

    def log_probability(self, action_N: Tensor) -> Tensor:
        by_number_NP: Tensor = self.normal.log_prob(action_N)
        return by_number_NP.sum(dim=1)

    def entropy(self) -> Tensor:
        by_number_NP: Tensor = self.normal.entropy()
        return by_number_NP.sum(dim=1)

    def divergence(self, other: Self) -> Tensor:
        return kl_divergence(self.normal, other.normal).sum(dim=1)

    def sample(self, uniform: Tensor) -> Tensor:
        standard_NP: Tensor = torch.special.ndtri(uniform.clamp_max(_MOST_UNIFORM)).float()
        return self.normal.loc + self.normal.scale * standard_NP

    def mode(self) -> Tensor:
        return self.normal.loc


def entropy_of(log_p: Tensor) -> Tensor:
    return cross_entropy_of(log_p.exp(), log_p)


def cross_entropy_of(p: Tensor, log_q: Tensor) -> Tensor:
    return -(p * log_q.clamp_min(_LEAST_LOG)).sum(dim=-1)


def divergence_of(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p.clamp_min(_LEAST_LOG) - log_q.clamp_min(_LEAST_LOG))).sum(dim=-1)


def gumbel_max(log_p: Tensor, uniform: Tensor) -> Tensor:
    """argmax(log p - log(-log u)) is a draw from p."""
    exponential = -uniform.log()
    gumbel = -exponential.clamp_min(1e-300).log()
    return (log_p + gumbel.float()).argmax(dim=-1)
