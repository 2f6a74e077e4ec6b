import pytest
import tasks  # noqa: F401
import torch
from scipy import stats
from tiny import tiny_policy

from llarp import Actor
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.policy.decoders.settings import GaussianSettings


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_before_training_it_lies_at_the_centre_with_the_first_deviation_of_half_the_range(share):
    env = GymnasiumBatch("Dial-v0", 1, image_size=32)
    policy = tiny_policy(env, shaken=False, gaussian=GaussianSettings(first_deviation=share))
    distribution = Actor(policy, 1).observe(env.reset(seed=0)[0], {0: None}).distribution
    (mean,) = distribution.mode().tolist()
    # The dial goes from 10 to 14.
    assert mean == pytest.approx([12, 12], abs=0.1)
    normal = stats.norm(mean, 2 * share)
    action = distribution.sample(torch.tensor([[0.2, 0.9]], dtype=torch.float64))
    assert action[0].tolist() == pytest.approx(normal.ppf([0.2, 0.9]), rel=1e-5)
    ours = distribution.log_probability(action).item(), distribution.entropy().item()
    assert ours == pytest.approx((normal.logpdf(action).sum(), normal.entropy().sum()), abs=1e-4)
