"""The running moments of an observation's numbers."""

import gymnasium
import numpy as np
import pytest
import tasks
from gymnasium.envs.registration import EnvSpec

import llarp
from llarp.envs.gymnasium_batch import GymnasiumBatch

RUN = {"preset": "smoke", "env": "Scales-v0", "run.dir": "run", "run.eval_episodes": 0}
RUN |= {"ppo.num_envs": 3, "ppo.rollout_steps": 4, "run.total_steps": 40, "policy.own_state": False}


class Scales(tasks.Short):
    """Its numbers are small, huge, nearly constant, and constant."""

    action_space = gymnasium.spaces.Discrete(2)

    def observe(self):
        return self.np_random.normal([0, 5e4, 1000, 7], [0.01, 1e4, 0.01, 0]).astype(np.float32)


class Noting(llarp.Extension):
    def __init__(self, policy):
        super().__init__()
        self.vectors = []

    def after_update(self, spans, optimise, rng, ranks):
        self.vectors += spans.steps["vector"].tolist()
        return {}


@pytest.fixture(autouse=True)
def scales(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "Scales-v0", EnvSpec("Scales-v0", Scales))
    llarp.register_extension("noting", Noting)


def given_to_the_mlp(policy):
    """For two new observations, and those."""
    seen, given = GymnasiumBatch("Scales-v0", 2, image_size=32).reset(seed=0)[0], []
    with policy.step_embeddings.vector.mlp.register_forward_pre_hook(lambda _, inputs: given.extend(inputs)):
        llarp.Actor(policy, 2).observe(seen, {0: None, 1: None})
    return given[0].numpy(), seen["vector"].astype(np.float64)


def test_the_moments_are_numpys_over_all_of_training_and_come_back_with_the_policy_and_the_run():
    settings = RUN | {"policy.extensions": ["noting"]}
    first = llarp.train(settings, [lambda _, metrics: metrics["update"] == 2]).policy
    second, metrics = llarp.train(settings)
    known = np.array(first.noting.vectors + second.noting.vectors)
    assert (len(known), len(metrics) > 3) == (metrics[-1]["steps"], True)

    loaded = llarp.Policy.from_pretrained("run")
    moments = loaded.step_embeddings.vector
    np.testing.assert_allclose(moments.mean_K, known.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(moments.variance_K, known.var(axis=0), rtol=1e-5, atol=1e-12)
    given, raw = given_to_the_mlp(loaded)
    standard = (raw - known.mean(axis=0)) / np.sqrt(known.var(axis=0) + 1e-8)
    np.testing.assert_allclose(given, np.arcsinh(standard), atol=1e-4)


def test_without_the_setting_the_numbers_stay_as_they_are():
    given, raw = given_to_the_mlp(llarp.train(RUN | {"policy.normalise_vector": False}).policy)
    np.testing.assert_allclose(given, np.arcsinh(raw), rtol=1e-6)
