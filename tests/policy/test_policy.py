import json

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import assert_equals_plain_forward
from tiny import VARIANTS, rollouts, spans_of, tiny_env, tiny_policy, whole
from torch.testing import assert_close

from language_rearrangement import InputError
from language_rearrangement.envs import RearrangementVectorEnv
from llarp import Actor, Policy
from llarp.config.installed import PolicySettings
from llarp.models.encoders import load_timm_model
from llarp.models.lru import LRUCache
from llarp.models.vision import Vision
from llarp.policy.spans import Spans


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cached_path_equals_a_plain_forward_pass_in_outputs_and_gradients(variant):
    env = tiny_env(patience=7)
    assert_equals_plain_forward(tiny_policy(env, **VARIANTS[variant]), env)


@pytest.fixture(scope="module")
def pretrained():
    env = RearrangementVectorEnv(4, image_size=PolicySettings().image_size, patience=7)
    torch.manual_seed(0)
    return Policy(PolicySettings(), env.metadata["skills"]), env


@pytest.mark.slow
def test_the_default_backbones_also_equal_a_plain_forward_pass(pretrained):
    assert_equals_plain_forward(*pretrained)


def test_no_padding_and_no_repeated_work_reaches_the_backbones():
    env = tiny_env(3)
    policy = tiny_policy(env)
    tokens, frames = [], []
    policy.language.model.layers[0].mlp.down_proj.register_forward_hook(
        lambda _, x, __: tokens.append(x[0].shape[:-1])
    )
    policy.vision.encoder.register_forward_hook(lambda _, x, __: frames.append(len(x[0])))
    observation = env.reset(seed=0)[0] | {"instruction": ("go", "go to the sofa", "go")}
    actor = Actor(policy, 3)
    actor.observe(observation, dict.fromkeys(range(3)))
    actor.observe(observation, {0: 5, 2: None}, frame_since=np.zeros(3, int))
    policy(spans_of((actor.trajectories[0], 0, 2), (actor.trajectories[1], 0, 1)))
    assert tokens == [(2 + 5,), (3,), (2,), (3,)]
    assert frames == [3, 1]


@pytest.mark.parametrize("own_state", [True, False])
def test_what_the_policy_sees_changes_its_decision(own_state):
    env = tiny_env(2)
    policy, seen = tiny_policy(env, own_state=own_state), env.reset(seed=0)[0]

    def decide(skill=3, **changes):
        actor = Actor(policy, 2)
        actor.observe(seen | changes, {0: None})
        return actor.observe(seen | changes, {0: skill}).log_probabilities_NA

    assert_close(decide().exp().sum(), torch.tensor(1.0))
    assert not torch.allclose(decide(), decide(image=seen["image"][::-1]))
    assert not torch.allclose(decide(), decide(instruction=seen["instruction"][::-1]))
    assert torch.allclose(decide(), decide(holding=[1, 1])) != own_state
    assert torch.allclose(decide(), decide(skill=4)) != own_state


@given(st.lists(st.lists(st.integers(0, 9), max_size=8), max_size=12), st.integers(0, 8000))
def test_a_cache_is_exact_and_bounded(batches, bound):
    cache = LRUCache(bound)
    for keys in batches:
        found = cache.fetch(keys, lambda positions, keys=keys: [np.full(100, keys[p]) for p in positions])
        assert [value[0] for value in found] == keys
        assert cache.nbytes <= bound


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_policy_decides_alike_and_holds_no_frozen_weight(tmp_path, variant):
    env = tiny_env()
    policy, observation = tiny_policy(env, layers=1, **VARIANTS[variant]), env.reset(seed=0)[0]
    policy.save_pretrained(tmp_path / "p")
    torch.manual_seed(99)
    loaded = Policy.from_pretrained(tmp_path / "p")
    decisions = [Actor(p, 4).observe(observation, dict.fromkeys(range(4))) for p in (policy, loaded)]
    assert_close(*decisions, atol=0, rtol=0)
    saved = safetensors.torch.load_file(tmp_path / "p/model.safetensors")
    assert {name.partition(".")[0] for name in saved if ".lora_" not in name} == {
        "adapter",
        "step_embeddings",
        "head",
    }


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, format_version=99), "Upgrade llarp"),
        (lambda folder: edit_config(folder, skills=[["nav", "sofa"]]), "do not fit"),
        (lambda folder: (folder / "config.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "config.json").write_text("{}"), "not written by llarp"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"12"), "is damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
    ],
)
def test_a_damaged_policy_is_refused_by_cause(tmp_path, damage, message):
    tiny_policy(tiny_env()).save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        Policy.from_pretrained(tmp_path)


def test_a_vision_transformer_is_resized_to_the_camera():
    env = tiny_env()
    policy = tiny_policy(env, vision="random:test_vit")
    assert Actor(policy, 4).observe(env.reset(seed=0)[0], {1: None}).log_probabilities_NA.shape == (1, 70)


@pytest.mark.parametrize("name", ["random:resnet18", "random:test_efficientnet", "random:test_vit"])
def test_features_equal_plain_timm_on_normalised_pixels(name):
    frames = tiny_env(3).reset(seed=0)[0]["image"]
    plain = load_timm_model(name, 32).eval()
    mean, deviation = (torch.tensor(plain.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = plain(((torch.from_numpy(frames) / 255 - mean) / deviation).permute(0, 3, 1, 2))
    features = Vision(PolicySettings(vision=name, image_size=32), torch.float32).encode(
        frames, range(len(frames))
    )
    assert_close(features, expected, atol=1e-4, rtol=1e-4)


def test_a_resampler_takes_a_convolutional_networks_feature_map():
    env = tiny_env()
    actor = Actor(tiny_policy(env, tokens_per_frame=2, vision="random:resnet10t"), 4)
    actor.observe(env.reset(seed=0)[0], {0: None})
    steps = Spans.latest([actor.trajectories[0]]).steps
    assert steps["features"].shape == (1, 1, 512)
    assert actor.policy.embed(steps).shape == (1, 2, 32)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_backbones_decide_nearly_alike_and_keep_the_trained_parts_in_fp32(tmp_path, variant):
    env = tiny_env()
    exact = tiny_policy(env, **VARIANTS[variant])
    exact.save_pretrained(tmp_path)
    halved = Policy.from_pretrained(tmp_path, precision="bf16")
    assert {(w.requires_grad, w.dtype) for w in halved.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    observation = env.reset(seed=0)[0]
    one, other = (Actor(p, 4).observe(observation, dict.fromkeys(range(4))) for p in (exact, halved))
    assert (one.log_probabilities_NA.exp() - other.log_probabilities_NA.exp()).abs().sum(dim=1).max() < 0.2
    halved(whole(rollouts(env, halved)(3))).values_N.sum().backward()
    assert halved.adapter.mlp[0].weight.grad.norm() > 0
