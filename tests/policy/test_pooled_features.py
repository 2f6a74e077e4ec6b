"""The MLP adapter's patches are pooled once, as a step is observed."""

import pytest
import torch
from tiny import collector_of, tiny_env, tiny_policy

from llarp.policy.actor import Actor
from llarp.policy.spans import Spans


@pytest.mark.parametrize("was_saved_with_them", [True, False])
def test_an_episode_that_is_taken_up_gets_the_tokens_of_its_whole_patches(was_saved_with_them):
    env = tiny_env(1)
    policy, other = (tiny_policy(env, grid=2) for _ in range(2))
    record, tensors = collector_of(env, policy).actor.save_row(0)
    assert tensors["steps/pooled features"].shape[1] == 4
    if not was_saved_with_them:
        del tensors["steps/pooled features"]
        record["unsaved"] = ["step_features.pooling"]
    (actor := Actor(other, 1)).load_row(0, record, tensors)
    steps = Spans.latest([actor.trajectories[0]]).steps

    quarters = tensors["steps/features"].view(1, 2, 2, 2, 2, -1).mean(dim=(2, 4)).flatten(1, 2)
    expected = policy.adapter(quarters) + policy.step_embeddings.own_state.embed(steps)[:, None]
    torch.testing.assert_close(other.embed(steps), expected)
