"""Taking the mean frame off the adapter's input."""

import numpy as np
import pytest
import torch
from tiny import rollouts, tiny_env, tiny_policy, whole

from llarp.common.ranks import Ranks
from llarp.policy.features.settings import BackgroundSettings


@pytest.mark.parametrize("vision", ["random:test_resnet:stage0", "random:test_resnet"])
def test_the_adapter_gets_standardised_features_and_later_rollouts_move_the_mean_by_the_rate(vision):
    env = tiny_env(8)
    own = BackgroundSettings(rate=0.25, variance_floor=1e-9)
    policy = tiny_policy(env, shaken=False, vision=vision, background=True, learned_background=own)
    feature, collect, given = policy.step_features.background, rollouts(env, policy), []
    first = whole(collect(6))
    feature.after_update(first, None, None, Ranks())
    with policy.adapter.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        policy.embed(first.steps)
    x = first.steps["features"].double().numpy()
    variance = x.var(axis=0).reshape(-1, x.shape[-1]).mean(axis=0)
    assert given[0].numpy() == pytest.approx((x - x.mean(axis=0)) / np.sqrt(variance + 1e-9), abs=0.01)

    second = whole(collect(6))
    feature.after_update(second, None, None, Ranks())
    expected = 0.75 * first.steps["features"].mean(dim=0) + 0.25 * second.steps["features"].mean(dim=0)
    torch.testing.assert_close(feature.mean_PC.data, expected)
