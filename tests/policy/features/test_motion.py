"""What has changed since the last frame."""

import numpy as np
import pytest
from tiny import tiny_env, tiny_policy

from llarp import Actor
from llarp.policy.spans import Spans


def test_it_is_the_scaled_change_since_the_last_frame_even_past_the_memory_and_none_at_a_start():
    env = tiny_env(1)
    policy = tiny_policy(env, motion=True, memory_steps=4)
    actor, seen = Actor(policy, 1), env.reset(seed=0)[0]
    frames = np.random.default_rng(0).integers(256, size=(9, *seen["image"].shape), dtype=np.uint8)
    features = [policy.vision.encode(frame, [0]).double().numpy() for frame in frames]
    for step, frame in enumerate(frames):
        starts = step in (0, 7)
        actor.observe(seen | {"image": frame}, {0: None if starts else 0})
        change = 0 * features[0] if starts else features[step] - features[step - 1]
        motion = Spans.latest([actor.trajectories[0]]).steps["motion"].numpy()
        assert motion == pytest.approx(change / np.sqrt((change**2).mean() + 1e-4), abs=1e-3)
