import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import metrics
from tiny import saved_llama

from language_rearrangement import InputError
from llarp.methods import tables
from llarp.methods.dicl import Forecaster, comparison, sac, second_step
from llarp.methods.dicl.forecaster import hindcast
from llarp.methods.dicl.second_step import SecondStep
from llarp.methods.dicl.settings import SacSettings, parse

FALLS = SacSettings(
    env="Hopper-v5",
    steps=90,
    block=30,
    width=8,
    batch=8,
    alpha=0.25,
    context=12,
    interval=5,
    real_start=30,
    synthetic_start=60,
)
SHIFTED = SecondStep(lambda states, true: true + 100)


def trained(plan, second, seed=0):
    return sac.train_in_two_steps(plan, second, seed, "cpu")[0]


def weights(model):
    return torch.cat(
        [weight.detach().flatten() for weight in (*model.policy.parameters(), model.log_ent_coef)]
    )


def test_an_update_is_that_of_stable_baselines():
    idle = replace(FALLS, real_start=90)
    models = trained(idle, None), sac.train(idle, None, 0, "cpu")[0]
    before = weights(models[0])
    for model in models:
        model.set_random_seed(1)
        model.train(20, 64)
    assert models[0].replay_buffer.dones.any()
    assert (weights(models[0]) - before).abs().max() > 1e-2
    assert weights(models[0]) == pytest.approx(weights(models[1]), abs=1e-5)


def test_the_second_step_is_adams_own_with_a_weighted_loss_and_leaves_the_real_batches_alone(monkeypatch):
    plain, doubled = trained(FALLS, None), trained(FALLS, SHIFTED)
    for model, steps in ((plain, 60), (doubled, 90)):
        optimisers = model._actor_optimiser, model._critic_optimiser
        assert {int(state["step"]) for its in optimisers for state in its.state.values()} == {steps}
    assert len(doubled.windows.starts) == 60 / 5

    steps = []
    monkeypatch.setattr(second_step, "_descend", lambda optimiser, weights, loss: steps.append(loss.item()))
    batch = doubled.windows.sample(2)
    for weight in (1, 0.25):
        doubled._step(batch, weight, torch.Generator().manual_seed(0))
    assert steps[2:] == pytest.approx([loss / 4 for loss in steps[:2]])

    # With no descent, only shared random numbers could tell the conditions apart.
    following = [(trained(FALLS, its), torch.rand(1), np.random.rand())[1:] for its in (None, SHIFTED)]
    assert following[0] == following[1]


@settings(max_examples=3)
@given(seed=st.integers(0, 99), other_actions=st.booleans())
def test_a_window_lies_in_one_episode_is_guessed_once_and_keeps_its_real_rewards(seed, other_actions):
    asked = []
    second = SecondStep(lambda states, true: asked.append((states, true)) or true + 100, other_actions)
    model = trained(FALLS, second, seed)
    real, windows = model.replay_buffer, model.windows
    assert len(asked) == len(set(windows.starts)) < len(windows.starts)
    for states, true in asked:
        assert (len(states), np.array_equal(states[1:], true[:-1])) == (12, True)
    for state, action, following, ended, reward in zip(*windows.sample(60)[:5], strict=True):
        (step,) = np.flatnonzero((real.observations[:, 0] == state.numpy()).all(axis=1))
        assert following.numpy() == pytest.approx(real.next_observations[step, 0] + 100)
        assert (reward.item(), ended.item()) == (real.rewards[step, 0], real.dones[step, 0])
        assert np.array_equal(action, real.actions[step, 0]) == (not other_actions or step < FALLS.real_start)


def test_a_window_that_fits_no_episode_is_refused():
    with pytest.raises(InputError, match="steps was drawn"):
        trained(replace(FALLS, context=100), SHIFTED)


def test_a_hindcast_is_of_the_next_step_and_follows_the_stock_models_likeliest_digit(tmp_path):
    model, tokenizer = saved_llama(tmp_path, ["?", ",", *"0123456789"], r"\d|,")

    def after(text):
        return (
            model(torch.tensor([tokenizer(text)["input_ids"]])).logits[0, -1, 2:].double().softmax(0).numpy()
        )

    def mean(text):
        first = after(text)
        joint = np.outer(first, np.full(10, 0.1))
        joint[first.argmax()] = first.max() * after(f"{text}{first.argmax()}")
        return (joint.flatten() @ np.arange(100) + 0.5) / 10 - 1.5

    window = np.array([[0, 7], [7, 1], [2.349, 0]])
    texts = ("15,", "85,"), ("15,85,", "85,25,"), ("15,85,38,", "85,25,15,")
    expected = np.array([[mean(text) for text in row] for row in texts])
    assert hindcast(Forecaster(str(tmp_path), precision="fp32"), window, "mean") == pytest.approx(
        expected, abs=1e-4
    )


def test_the_command_pairs_each_condition_with_the_real_second_step_and_needs_only_sacs_model(
    llarp, tmp_path
):
    words = (
        "sac.env=Hopper-v5",
        "sac.interval=16",
        "sac.width=8",
        "sac.steps=150",
        "sac.synthetic_start=0",
        "sac.block=30",
    )
    models = "model=./nowhere", "sac.model=random:tiny"
    code, printed = llarp("dicl", "preset=smoke", *words, *models, "run.only=sac", "run.dir=run")
    assert code == 0, printed
    rows = json.loads((tmp_path / "run/tables.json").read_text())["tables"]["SAC"]
    dicl, real = (
        json.loads((tmp_path / f"run/sac/{key}-0.json").read_text())["data"] for key in ("dicl", "real")
    )
    assert (len(rows), dicl != real) == (5, True)
    assert rows["DICL-SAC"]["minus real second step"][0] == pytest.approx(np.mean(dicl) - np.mean(real))


def test_the_papers_preset_has_its_smaller_model_for_sac_and_is_otherwise_pendulums():
    paper, pendulum = parse(["preset=paper"]), parse(["preset=pendulum"])
    assert (paper.model, paper.sac.model) == ("meta-llama/Meta-Llama-3-8B", "meta-llama/Llama-3.2-1B")
    assert replace(paper.sac, model=None, steps=6000) == pendulum.sac


def test_the_page_shows_the_stored_returns():
    docs = Path(__file__).parents[2] / "docs"
    lines = metrics(docs / "results/dicl-pendulum")
    returns = {
        name: np.reshape([line[f"return/{key}"] for line in lines if f"return/{key}" in line], (6, 30))
        for key, name in second_step.conditions(Forecaster(), "mode")
    }
    rows = comparison._sac_rows(returns, parse(["preset=pendulum"]).sac)
    assert tables.markdown({"SAC": rows}) in (docs / "methods.md").read_text("utf-8")
