"""LoRA's settings, its penalty, and the folder that peft loads."""

import os
from pathlib import Path

import peft
import pytest
import torch
from families import saved, tiny_model
from processes import weights
from tiny import objective_of, rollouts, tiny_env, tiny_policy, whole
from torch.testing import assert_close
from vlms import saved_vlm

from llarp import InputError, train

RUN = {"preset": "smoke", "run.eval_episodes": 0, "policy": {"lora_rank": 2}, "run.total_steps": 200}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "more", "layers"),
    [
        ("llama", {"lora_targets": ["all-linear"], "lora_alpha": 3}, 14),
        ("llama", {"lora_targets": ["up_proj"], "layers": 1}, 1),
        ("gpt2", {}, 2),
    ],
)
def test_peft_loads_the_saved_lora_and_computes_what_the_policy_does(family, more, layers):
    model = tiny_model(family, num_hidden_layers=2)
    policy = tiny_policy(tiny_env(1), language=saved(model, Path("model")), lora_rank=2, **more)
    policy.save_lora("lora")
    # peft would look for a relative path on the Hub.
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(os.path.abspath("lora")).eval()
    assert sum(name.endswith("lora_A") for name, _ in adapted.named_modules()) == layers

    backbone, tokens = policy.language.backbone, [1, 4, 2, 3]
    got = backbone.forward(backbone.embed(tokens), [4])
    expected = []
    for stock in (adapted.get_base_model(), model):
        if "layers" in more:
            stock.model.layers = stock.model.layers[:1]
        expected.append(stock.get_decoder()(input_ids=torch.tensor([tokens])).last_hidden_state[0])
    assert_close(got, expected[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(got, expected[1], atol=1e-2)
    with policy.language.lora.switched_off():
        assert_close(backbone.forward(backbone.embed(tokens), [4]), expected[1], atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="not empty"):
        policy.save_lora("model")


def test_peft_finds_the_class_of_a_vlm_by_itself():
    tiny_policy(tiny_env(1), language=saved_vlm("llava", Path("vlm")), lora_rank=2).save_lora("lora")
    adapted = peft.AutoPeftModel.from_pretrained(os.path.abspath("lora"))
    assert type(adapted.get_base_model()).__name__ == "LlavaForConditionalGeneration"
    assert sum(bool(w.any()) for name, w in adapted.named_parameters() if "lora_B" in name) == 4


def test_the_penalty_is_the_divergence_from_a_copy_whose_lora_is_zero():
    policy = tiny_policy(env := tiny_env(), lora_rank=2)
    plain = tiny_policy(env, lora_rank=2)
    for weight in plain.language.lora.weights:
        weight.data.zero_()
    rollout = rollouts(env, policy)(5)
    free, held = objective_of(policy), objective_of(policy, reference_weight=0.5)
    free.add_targets(rollout)
    spans = whole(rollout)
    ours, theirs = (torch.distributions.Categorical(logits=one(spans)[0]) for one in (policy, plain))
    expected = torch.distributions.kl_divergence(ours, theirs).sum().item()

    without, _ = free.set_gradients(rollout, rollout.segments)
    sums, _ = held.set_gradients(rollout, rollout.segments)
    assert expected > 0.01
    assert sums["reference_kl"] == pytest.approx(expected, rel=1e-3)
    assert sums["loss"] - without["loss"] == pytest.approx(0.5 * expected, rel=1e-2)


def test_lora_has_its_own_rate():
    still = train(RUN | {"ppo.lora_learning_rate": 0, "run.dir": "still"}).policy.trained_parameters()
    alone = train(RUN | {"ppo.lora_learning_rate": 0.01, "ppo.learning_rate": 0}).policy.trained_parameters()
    for name in still:
        if "lora_B" in name:
            assert (bool(still[name].any()), bool(alone[name].any())) == (False, True)
    assert (bool(still["head.actor.bias"].any()), bool(alone["head.actor.bias"].any())) == (True, False)


def test_dropout_acts_only_while_learning_and_a_run_with_it_resumes_exactly():
    policy = tiny_policy(env := tiny_env(), lora_rank=2, lora_dropout=0.5)
    spans = whole(rollouts(env, policy)(3))
    with torch.no_grad():
        assert_close(policy(spans).values_N, spans.steps["value"], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(policy(spans).values_N, spans.steps["value"], atol=1e-3)

    settings = RUN | {"policy.lora_dropout": 0.5, "ppo.checkpoint_activations": True}
    train(settings | {"run.dir": "whole"})
    train(settings | {"run.dir": "parts"}, [lambda *_: True])
    train(settings | {"run.dir": "parts"})
    assert weights(Path("parts")) == weights(Path("whole"))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tiny_policy(tiny_env(1), lora_rank=2, lora_targets=["q_prj"]), "Did you mean 'q_proj'"),
        (lambda: objective_of(tiny_policy(tiny_env(1)), reference_weight=1), "for a policy with LoRA"),
        (lambda: tiny_policy(tiny_env(1)).save_lora("lora"), "has no LoRA"),
        (lambda: tiny_policy(tiny_env(1), lora_rank=2).save_lora("lora"), "needs a stored base model"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
