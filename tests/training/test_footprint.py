"""The estimate of a run's memory. Its whole is compared with real runs by benchmarks/memory.py."""

import dataclasses
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from tiny import PLAIN_WORDS, objective_of, rollouts, tiny_env

from llarp import Policy
from llarp.common.interface import Interface
from llarp.config.parsing import train_settings
from llarp.envs.contract import examine
from llarp.models.identity import identify
from llarp.policy.sizes import language_sizes
from llarp.training import footprint

SEVEN_B = "policy.language=random:32x4096x11008x32x32"


def part(settings, name):
    parts = footprint.Estimator(settings, Interface(), identify(settings.policy)).footprint().parts
    (size,) = (size for key, size in parts.items() if key.startswith(name))
    return size


def test_the_layers_of_a_7b_model_are_counted_without_loading_it():
    # Four square projections, three wide ones, and two norms.
    of_a_layer = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    sizes = language_sizes("random:32x4096x11008x32x32", 8, None)
    assert (sizes.layers, sizes.layer_weights) == (8, pytest.approx(of_a_layer, rel=1e-4))


@pytest.mark.parametrize("more", [[], ["policy.lora_rank=2"], ["policy.tokens_per_frame=4"]])
def test_the_estimate_of_a_pass_is_near_what_autograd_keeps(more):
    sizes = ["policy.language=random:3x128x344x4x4", "ppo.num_envs=16", "ppo.minibatches=1"]
    settings = train_settings(["preset=smoke", *PLAIN_WORDS, "policy.adapter=mlp", *sizes, *more])
    env = tiny_env(16, patience=12)
    policy = Policy(settings.policy, env.metadata["skills"])
    collect, objective = rollouts(env, policy), objective_of(policy, **dataclasses.asdict(settings.ppo))
    collect(16)
    objective.add_targets(rollout := collect(16))
    weights = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}
    held = {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            held[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective.set_gradients(rollout, rollout.segments)
    assert part(settings, "one pass") == pytest.approx(sum(held.values()), rel=0.35)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([SEVEN_B], "policy.language"),
        (["policy.image_size=1024", "ppo.num_envs=64", "ppo.rollout_steps=2048"], "ppo.rollout_steps"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_by_its_largest_part_and_leaves_nothing(
    llarp, monkeypatch, words, named
):
    monkeypatch.setenv("LLARP_MEMORY_MB", "8192")
    for command, expected in (("train", 2), ("doctor", 1)):
        code, printed = llarp(command, "preset=smoke", "device=cpu", "run.dir=run", *words)
        printed = " ".join(printed.split())
        assert (code, "this machine has 8.0 GiB" in printed, named in printed) == (expected, True, True)
    assert not list(Path().glob("run/*.yaml"))
    assert "Memory: a rank takes about" in llarp("doctor", "preset=smoke")[1]


class Wordy(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"instruction": "i" * 300, "text": "t" * 200}, {}

    def step(self, action):
        return {"instruction": "i" * 300, "text": "t" * 200}, 0.0, False, False, {}


@pytest.mark.parametrize(("limit", "steps"), [(10, 10), (50, 50), (500, 32)])
def test_another_environments_texts_and_episodes_are_measured(monkeypatch, limit, steps):
    monkeypatch.setitem(gymnasium.registry, "Wordy-v0", EnvSpec("Wordy-v0", Wordy, max_episode_steps=limit))
    assert examine("Wordy-v0").lengths == (300, 200, steps)


def test_the_ranks_of_one_machine_share_its_memory(monkeypatch):
    settings = train_settings(["preset=smoke", "device=cpu"])
    given = settings, Interface(), identify(settings.policy)
    monkeypatch.setenv("LLARP_MEMORY_MB", str(int(2 * footprint.Estimator(*given).footprint().host) >> 20))
    footprint.check_fits(*given)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(footprint.InputError, match="each of its 8 ranks"):
        footprint.check_fits(*given)


def test_a_model_that_is_no_vlm_is_named_as_such(llarp):
    code, printed = llarp("train", "preset=smoke", "policy.vision=own")
    assert (code, "needs a VLM" in printed) == (2, True)
