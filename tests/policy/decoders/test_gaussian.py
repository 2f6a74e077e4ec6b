import numpy as np
import pytest
import tasks  # noqa: F401
import torch
from scipy import stats
from tiny import SMOKE, tiny_policy

from llarp import Actor, Policy
from llarp.common.interface import Interface
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.protocol import ONE_SKILL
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


def test_by_default_the_first_deviation_is_one_unit_from_a_third_to_all_of_half_the_range():
    interface = Interface(cameras=0, centre=(0, 0, 0), radius=(0.4, 2, 30))
    actor = Actor(Policy(SMOKE.policy, ONE_SKILL, interface=interface), 1)
    seen = {"image": np.zeros((1, 32, 32, 3), np.uint8), "instruction": ["Go."], "holding": [0]}
    distribution = actor.observe(seen, {0: None}).distribution
    one_deviation_up = distribution.sample(torch.full((1, 3), stats.norm.cdf(1), dtype=torch.float64))
    assert (one_deviation_up - distribution.mode())[0].tolist() == pytest.approx([0.4, 1, 10], rel=1e-4)
