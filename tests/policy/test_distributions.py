"""The decoders' distributions, against those of torch."""

import pytest
import torch
from torch import distributions as stock
from torch.testing import assert_close

from llarp.policy.distributions import Categorical, Factored, Gaussian

STEPS = 3
DRAWS = 20_000


def categorical(seed, copies=1):
    logits_NA = torch.randn(STEPS, 5, generator=torch.manual_seed(seed)).repeat(copies, 1)
    logits_NA[:, 2] = -torch.inf
    return Categorical(logits_NA.log_softmax(dim=1)), stock.Categorical(logits=logits_NA), 5


def factored(seed, copies=1):
    logits_NPK = torch.randn(STEPS, 2, 4, generator=torch.manual_seed(seed)).repeat(copies, 1, 1)
    # The first part has only two choices.
    logits_NPK[:, 0, 2:] = -torch.inf
    return (
        Factored(logits_NPK.log_softmax(dim=2)),
        stock.Independent(stock.Categorical(logits=logits_NPK), 1),
        8,
    )


def gaussian(seed, copies=1):
    mean_NP, log_deviation_NP = torch.randn(2, STEPS, 2, generator=torch.manual_seed(seed)).repeat(
        1, copies, 1
    )
    deviation_NP = (log_deviation_NP / 2).exp()
    joint = stock.MultivariateNormal(mean_NP, scale_tril=deviation_NP.diag_embed())
    return Gaussian(mean_NP, deviation_NP), joint, 2


every_kind = pytest.mark.parametrize("kind", [categorical, factored, gaussian])


@every_kind
def test_log_probability_entropy_divergence_and_mode_are_torchs(kind):
    (ours, theirs, _), (our_other, their_other, _) = kind(0), kind(1)
    actions = theirs.sample()
    assert_close(ours.log_probability(actions), theirs.log_prob(actions))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.divergence(our_other), stock.kl_divergence(theirs, their_other))
    assert_close(ours.mode(), theirs.mode)


@every_kind
def test_draws_from_uniform_numbers_are_spread_as_torchs(kind):
    ours, theirs, numbers = kind(0, DRAWS)
    drawn = ours.sample(1 - torch.rand(DRAWS * STEPS, numbers, dtype=torch.float64))
    assert theirs.log_prob(drawn).isfinite().all()

    def shares_below(actions):
        """Of each corner of a grid, for each step. They would also show parts that go together."""
        actions_DN1P = actions.view(DRAWS, STEPS, 1, -1)
        corners_GP = torch.cartesian_prod(*[torch.arange(-2.0, 5)] * actions_DN1P.shape[3])
        return (actions_DN1P <= corners_GP.view(len(corners_GP), -1)).all(dim=3).float().mean(dim=0)

    assert_close(shares_below(drawn), shares_below(theirs.sample()), atol=0.02, rtol=0)


@every_kind
@pytest.mark.parametrize("end", [2.0**-53, 1.0])
def test_either_end_of_the_uniform_numbers_gives_a_possible_action(kind, end):
    ours, theirs, numbers = kind(0)
    assert (
        theirs.log_prob(ours.sample(torch.full((STEPS, numbers), end, dtype=torch.float64))).isfinite().all()
    )


def test_forbidden_skills_leave_their_probability_to_the_others_in_proportion():
    ours, theirs, _ = categorical(0)
    forbidden_NA = torch.eye(STEPS, 5, dtype=torch.bool)
    expected = stock.Categorical(probs=theirs.probs * ~forbidden_NA)
    assert_close(ours.without(forbidden_NA).log_probabilities_NA.exp(), expected.probs)


def test_a_skill_that_is_ruled_out_leaves_the_gradients_finite():
    logits_NA = torch.tensor([[0.3, 1.0, -0.5]], requires_grad=True)
    ours = Categorical(logits_NA.log_softmax(dim=1)).without(torch.tensor([[False, False, True]]))
    other = Categorical(torch.tensor([[0.2, 0.8, 0]]).log())
    theirs = stock.Categorical(logits=logits_NA[:, :2])
    expected = theirs.entropy() + stock.kl_divergence(theirs, stock.Categorical(torch.tensor([[0.2, 0.8]])))
    got = ours.entropy() + ours.divergence(other)
    assert_close(torch.autograd.grad(got, logits_NA), torch.autograd.grad(expected, logits_NA))
