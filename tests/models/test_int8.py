"""Layers that multiply in 8 bits."""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SMOKE, collector_of, objective_of, tiny_env, tiny_policy, whole
from torch import nn

from llarp import Policy
from llarp.bench.plain import PlainPolicy
from llarp.common.devices import cpu_has_bf16, cpu_has_int8
from llarp.models.kernels.int8 import quantise
from llarp.rl.collection import collect

pytestmark = pytest.mark.skipif(not cpu_has_int8(), reason="needs AVX-512 VNNI")
TEXTS = ["Bring the apple to the sofa.", "Open the fridge."]


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("inputs", [192, 96])
def test_small_coordinates_survive_beside_a_huge_one_and_a_row_of_zeros_gives_the_bias(inputs):
    torch.manual_seed(0)
    exact = nn.Linear(inputs, 40).requires_grad_(False)
    # The output does not depend on the huge coordinate, so it shows what is left of the others.
    exact.weight[:, 5] = 0
    x = torch.randn(2, 9, inputs)
    x[..., 5] = 100
    x[0, 0] = 0
    quantise(rounded := copy.deepcopy(exact))
    unrotated = exact((x * 1.27).round() / 1.27)
    assert error(rounded(x), exact(x)) < 0.1 < 0.2 < error(unrotated, exact(x))
    x[..., 5] = 0
    assert error(rounded(x), exact(x)) < 0.015
    assert torch.equal(rounded(x)[0, 0], exact.bias)


@pytest.mark.parametrize("seed", range(4))
def test_the_gradient_is_near_the_exact_layers_however_small_it_is(seed):
    torch.manual_seed(seed)
    inputs, outputs = torch.randint(20, 200, (2,)).tolist()
    exact = nn.Linear(inputs, outputs).requires_grad_(False)
    quantise(rounded := copy.deepcopy(exact))
    x = torch.randn(7, inputs, requires_grad=True)
    gradient = torch.randn(7, outputs) * 1e-4**seed
    (got,) = torch.autograd.grad(rounded(x), x, gradient)
    assert error(got / 1e-4**seed, gradient @ exact.weight / 1e-4**seed) < 0.02


@pytest.mark.skipif(not cpu_has_bf16(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("rows", [1, 9, 70])
def test_in_bf16_a_row_comes_out_near_the_exact_one_and_the_same_in_any_batch(rows):
    torch.manual_seed(rows)
    exact = nn.Linear(128, 40, bias=False).requires_grad_(False).bfloat16()
    quantise(rounded := copy.deepcopy(exact))
    x = (torch.randn(rows, 128) * torch.logspace(-3, 3, rows)[:, None]).bfloat16()
    assert max(map(error, rounded(x).float(), x.float() @ exact.weight.float().T)) < 0.03
    assert torch.equal(rounded(x)[-1:], rounded(x[-1:]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_rounding_hides_no_number_that_is_not_finite(value):
    quantise(layer := nn.Linear(64, 8).requires_grad_(False))
    x = torch.ones(2, 64)
    x[1, 3] = value
    assert layer(x).isfinite().all(dim=1).tolist() == [True, False]


def collected(env, policy):
    """Asking to compile changes nothing in 8 bits."""
    collector = collector_of(env, policy, compile=policy.language.precision == "int8")
    return collect([collector], 3, np.random.default_rng(0))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_with_steps_in_8_bits_acting_and_learning_agree_and_gradients_are_near_the_exact_ones(
    has_int8, lora_rank
):
    gradients = []
    for int8 in (False, True):
        env = tiny_env()
        policy = tiny_policy(env, step_layers=None, head="flat", lora_rank=lora_rank, int8_steps=int8)
        assert policy.language.precision == ("int8" if int8 else "fp32")
        rollout, objective = collected(env, policy), objective_of(policy)
        objective.add_targets(rollout)
        decision = policy(spans := whole(rollout))
        assert objective.losses(spans, decision)["kl"].mean() < 1e-4
        # The decoder's ReLUs would switch on and off with any small change.
        decision.extras["hidden"][:, ::2].sum().backward()
        gradients.append(torch.cat([w.grad.flatten() for w in policy.parameters() if w.grad is not None]))
    assert 1e-5 < error(*gradients) < 0.1


@pytest.fixture
def has_int8(monkeypatch):
    capabilities = dict(torch.cpu.get_capabilities(), avx512_vnni=True, avx512_bf16=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


def test_only_frozen_layers_before_the_entry_are_rounded_and_only_where_precision_is_left_open(has_int8):
    skills = tiny_env().metadata["skills"]

    def language(precision="auto", **changes):
        settings = {"step_layers": 1, "int8_prefill": True, "preamble": "Do:"} | changes
        return Policy(dataclasses.replace(SMOKE.policy, **settings), skills, precision=precision).language

    rounded, exact = language(), language("fp32")
    assert [layer.mlp.down_proj.weight.dtype == torch.int8 for layer in rounded.model.layers] == [True, False]
    for got, expected in zip(rounded.instructions(TEXTS), exact.instructions(TEXTS), strict=True):
        assert 1e-5 < error(got.hidden_TD, expected.hidden_TD) < 0.1
    others = [exact, language(int8_prefill=False), language(lora_rank=2), language(step_layers=None)]
    assert [one.precision for one in (rounded, *others)] == ["int8", *["fp32"] * 4]


def test_the_benchmarks_baseline_keeps_its_stock_weights(has_int8):
    settings = dataclasses.replace(SMOKE.policy, step_layers=1, int8_prefill=True)
    plain = PlainPolicy(settings, tiny_env().metadata["skills"])
    assert plain.before_entry(*plain.padded_instructions(TEXTS)).isfinite().all()


def test_a_run_goes_on_as_it_began_whatever_its_preset_says_now(llarp, has_int8):
    words = "train", "preset=smoke", "policy.step_layers=1", "run.dir=run", "run.eval_episodes=1"
    assert llarp(*words, "run.total_steps=100", "policy.int8_prefill=true")[0] == 0
    assert llarp(*words, "run.total_steps=256")[0] == 0
    assert json.loads(Path("run/eval/results.json").read_text())["precision"] == "int8"
