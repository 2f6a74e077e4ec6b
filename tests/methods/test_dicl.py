import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from tiny import saved_llama

from language_rearrangement import InputError
from llarp.methods.dicl import Forecast, Forecaster, accuracy, sac
from llarp.methods.dicl.replay import Rewinding
from llarp.methods.dicl.settings import SacSettings, parse
from llarp.methods.dicl.trajectories import trajectories

TOKENISERS = {
    "single digits": (["?", ",", *"0123456789"], r"\d|,"),
    "three digits": (["?", ",", *map(str, range(1000))], r"\d{1,3}|,"),
}
WALK = np.random.default_rng(0).normal(size=(18, 3)).cumsum(axis=0)


@pytest.fixture(scope="module", params=TOKENISERS)
def local(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(folder), *saved_llama(folder, *TOKENISERS[request.param])


def test_the_distribution_is_the_stock_models_for_the_text_that_the_paper_prescribes(local):
    folder, model, tokenizer = local

    def after(text):
        return (
            model(torch.tensor([tokenizer(text)["input_ids"]])).logits[0, -1, 2:].double().softmax(0).numpy()
        )

    def expected(two, three):
        if len(tokenizer) > 100:
            return after(three)
        return np.concatenate([share * after(f"{two}{digit}") for digit, share in enumerate(after(two))])

    # The range 0 to 7 becomes 1.5 to 8.5, so 2.349 is written as 3.849, truncated. 100 leaves the scale.
    forecaster = Forecaster(folder, precision="fp32").fit([[0], [7], [2.349]])
    found = forecaster.one_step_ahead([[5], [100], [3]]).probabilities[:, 0]
    texts = (
        ("15,85,38,", "150,850,384,"),
        ("15,85,38,65,", "150,850,384,650,"),
        ("15,85,38,65,99,", "150,850,384,650,999,"),
    )
    assert found == pytest.approx(np.array([expected(*text) for text in texts]), abs=1e-5)

    first, second = forecaster.forecast(2, feed="mode").probabilities[:, 0]
    assert second == pytest.approx(
        expected(f"15,85,38,{first.argmax():02},", f"150,850,384,{first.argmax()},"), abs=1e-5
    )


@settings(max_examples=10)
@given(
    step=st.integers(0, 5), change=st.sampled_from([-1e6, -2, 2, 1e6]), components=st.sampled_from([None, 2])
)
def test_no_future_value_leaks_into_a_forecast(local, step, change, components):
    forecaster, changed = Forecaster(local[0], components, precision="fp32").fit(WALK[:12]), WALK[12:].copy()
    changed[step:] += change * np.array([1, -2, 3])
    one, other = forecaster.one_step_ahead(WALK[12:]), forecaster.one_step_ahead(changed)
    assert np.array_equal(one.probabilities[: step + 1], other.probabilities[: step + 1])
    assert np.array_equal(one.mean[: step + 1], other.mean[: step + 1])
    assert step == 5 or not np.allclose(one.probabilities[step + 1], other.probabilities[step + 1])


def test_the_comparison_shows_no_forecaster_the_future():
    (trajectory,) = trajectories(parse(["preset=smoke", "data.trajectories=1"]).data, 23, seed=0)
    shifted = []
    for shift in (0, 50, -50):
        later = (np.arange(23) >= 20)[:, None] * shift
        changed = trajectory._replace(
            states_TF=trajectory.states_TF + later, actions_TU=trajectory.actions_TU + later
        )
        shifted.append(accuracy.state_scores(changed, 20, 3, lambda count: Forecaster("random:tiny", count)))
    # Only if a forecast f stays put is (f - y - d)^2 + (f - y + d)^2 - 2 (f - y)^2 equal to 2 d^2.
    expected = 2 * np.mean((50 / trajectory.states_TF[:20].std(axis=0)) ** 2)
    for name in shifted[0]:
        same, up, down = (np.array(scores[name]["error"]) for scores in shifted)
        assert up + down - 2 * same == pytest.approx([expected] * 3, rel=1e-9), name


def test_a_forecasts_mean_mode_and_samples():
    probabilities = np.zeros((1, 1, 100))
    probabilities[0, 0, [20, 60]] = 0.75, 0.25
    forecast = Forecast(probabilities, lambda written: 10 * written)
    assert (forecast.mean.item(), forecast.mode.item()) == pytest.approx((30.5, 20.5))
    values, counts = np.unique(np.floor(forecast.sample(4000, seed=0)), return_counts=True)
    assert (values.tolist(), counts[0] / 4000) == ([20, 60], pytest.approx(0.75, abs=0.03))


def test_forecasts_return_to_the_features_units_and_keep_to_the_principal_line():
    line = np.linspace(-1, 1, 9)[:, None] * [1, -300, 0] + [5, 0, 7]
    alone = Forecaster("random:tiny").fit(line)
    assert clone(alone).set_params(components=1).get_params()["model"] == "random:tiny"
    bins = alone.forecast(2).probabilities.argmax(axis=-1)[:, 1]
    assert alone.forecast(2).mode[:, 1] == pytest.approx(-300 + 600 * ((bins + 0.5) / 100 - 1.5) / 7)
    assert alone.predict(2)[:, 2] == pytest.approx([7, 7])
    x, y, z = Forecaster("random:tiny", 1).fit(line).forecast(3).sample(5).T
    assert (y, z) == (pytest.approx(-300 * (x - 5)), pytest.approx(np.full_like(z, 7)))


def test_the_baselines_and_measures_by_hand():
    persistence = DummyRegressor(strategy="constant", constant=[0, 0])
    shown, later = np.arange(6.0)[:, None] * [2, 1], np.array([[12.0, 5], [10, 5]])
    mean, quantiles = accuracy.regression_forecast(persistence, shown, later)
    assert mean.tolist() == [[10, 5], [10, 5]]
    assert quantiles == pytest.approx(np.array([[0.8413, 0.5], [0.1587, 0.5]]), abs=1e-4)
    halving = 0.5 ** np.arange(8.0)[:, None]
    assert accuracy.regression_forecast(LinearRegression(), halving[:6], halving[6:])[0] == pytest.approx(
        halving[6:]
    )
    assert accuracy.distance_from_uniform([0.1, 0.2, 0.3, 0.9]) == pytest.approx(0.45)
    errors = accuracy.return_errors(np.array([[1.0], [3], [2], [4]]), 2, lambda _: Forecaster("random:tiny"))
    assert (errors["last reward"], errors["mean reward so far"]) == ([0], [20])


def test_a_joined_batch_has_the_papers_loss_up_to_a_constant():
    buffer, zero = sac.JoinedBuffer(9, Box(0, 1, (1,)), Box(0, 1, (1,)), "cpu", alpha=0.25), np.zeros((1, 1))
    buffer.add(zero, zero, zero, np.array([2.0]), np.zeros(1), [{}])
    assert buffer.sample(8).rewards.flatten().tolist() == [2] * 8
    buffer.synthetic.add(zero, zero, zero, np.array([10.0]), np.zeros(1), [{}])
    assert 1.25 * buffer.sample(8).rewards.mean() == pytest.approx(2 + 0.25 * 10)


def test_synthetic_transitions_are_real_steps_with_another_action_and_sac_updates_as_often():
    plan = SacSettings(
        steps=60, block=20, batch=20, real_start=20, synthetic_start=40, forecasts=3, context=5
    )
    asked = []
    model, _ = sac.train(plan, lambda shown, true: asked.append((shown, true)) or true + 100, 0, "cpu")
    real, made = model.replay_buffer, model.replay_buffer.synthetic
    assert made.size() == 6
    for n in range(6):
        (step,) = np.flatnonzero((real.observations == made.observations[n]).all(axis=2))
        assert made.rewards[n] == real.rewards[step]
        assert made.next_observations[n] == pytest.approx(real.next_observations[step] + 100)
        assert made.actions[n] != real.actions[step]
        assert abs(made.actions[n]) <= 1
    assert np.array_equal(asked[0][0][-1], made.observations[0, 0])
    assert model._n_updates == sac.train(plan, None, 0, "cpu")[0]._n_updates == 40
    assert [net.optimizer.param_groups[0]["lr"] for net in (model.actor, model.critic)] == [3e-4, 1e-3]


def test_forecasts_across_episodes_are_of_the_latest_steps_and_keep_each_fall():
    plan = SacSettings(
        env="Hopper-v5", steps=100, block=100, synthetic_start=0, forecasts=80, context=5, across=True
    )
    real = sac.train(plan, lambda shown, true: true, 0, "cpu")[0].replay_buffer
    made, fell = real.synthetic, real.dones[19:99, 0] == 1
    assert (made.size(), fell.any()) == (80, True)
    assert np.array_equal(made.observations[:80], real.observations[19:99])
    assert np.array_equal(made.dones[:80, 0], fell)
    assert np.array_equal(made.next_observations[:80][~fell], real.next_observations[19:99][~fell])


def test_a_step_that_the_time_limit_ended_gets_no_synthetic_transition():
    plan = SacSettings(steps=210, block=210, synthetic_start=0, forecasts=20, context=5, across=True)
    real = sac.train(plan, lambda shown, true: true, 0, "cpu")[0].replay_buffer
    kept = [step for step in range(189, 209) if step != 199]
    assert real.synthetic.size() == len(kept)
    assert np.array_equal(real.synthetic.next_observations[:19], real.next_observations[kept])


def test_the_simulated_control_has_the_pendulums_own_answer_to_each_other_action():
    plan = SacSettings(
        steps=60, block=20, real_start=20, synthetic_start=40, forecasts=3, context=5, draws=2, tests=1
    )
    model, returns = sac.train(plan, sac.simulated, 0, "cpu")
    made = model.replay_buffer.synthetic
    assert (made.size(), len(returns)) == (12, 2)
    (cos, sin, speed), torque = made.observations[:12, 0].T, 2 * made.actions[:12, 0, 0]
    next_speed = np.clip(speed + (15 * sin + 3 * torque) * 0.05, -8, 8)
    assert made.next_observations[:12, 0, 2] == pytest.approx(next_speed, abs=1e-4)
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    assert made.rewards[:12, 0] == pytest.approx(-cost, abs=1e-4)


def test_going_back_in_mujoco_repeats_a_step_and_leaves_the_episode_alone():
    env, plain = (
        Rewinding(*(gymnasium.make("HalfCheetah-v5") for _ in "ab")),
        gymnasium.make("HalfCheetah-v5"),
    )
    actions = np.random.default_rng(0).uniform(-1, 1, (4, 6))
    for one in (env, plain):
        one.reset(seed=1)
    truth = [plain.step(action)[0] for action in actions]
    for action in actions[:3]:
        env.step(action)
    assert env.instead(1, actions[1])[0] == pytest.approx(truth[1], abs=1e-6)
    assert np.array_equal(env.step(actions[3])[0], truth[3])


def test_a_sampled_path_goes_on_from_a_draw_of_the_first_step():
    forecaster = Forecaster("random:tiny", precision="fp32").fit(WALK[:, :1])
    paths = [forecaster.forecast(2, "sample", seed).probabilities for seed in (0, 0, 1)]
    assert (np.array_equal(*paths[:2]), np.array_equal(paths[0][1], paths[2][1])) == (True, False)
    bins = paths[0].shape[-1]
    drawn = np.random.default_rng(0).choice(bins, 1, p=paths[0][0, 0]).item()
    low, high = WALK[:, 0].min(), WALK[:, 0].max()
    value = low + (high - low) * ((drawn + 0.5) * 10 / bins - 1.5) / 7
    assert paths[0][1] == pytest.approx(forecaster.one_step_ahead([[value], [0]]).probabilities[1], abs=1e-5)


def test_a_trained_policys_trajectories_are_kept_and_are_what_is_forecast(llarp, tmp_path):
    words = "data.policy_steps=50", "data.paths=2", "run.only=value", "run.dir=run"
    assert llarp("dicl", "preset=smoke", *words)[0] == 0
    played = json.loads((tmp_path / "run/trajectories.json").read_text())["data"]
    rewards = np.array([its[2] for its in played])
    missed = np.abs(5 * rewards[:, 19] - rewards[:, 20:].sum(axis=1)) / np.abs(rewards.sum(axis=1))
    rows = json.loads((tmp_path / "run/tables.json").read_text())["tables"]["Forecasts of returns"]
    assert rows["last reward"]["relative error, %"][0] == pytest.approx(100 * missed.mean())
    assert "vICL, sampled" in rows


def test_each_condition_guesses_its_own_next_states_and_one_that_never_guesses_is_refused():
    shown, true = np.arange(4.0)[:, None], np.array([[4.0], [9.0]])
    plain, dicl, same, oracle = sac.conditions(Forecaster("random:tiny"), "mean").values()
    assert (plain, same(shown, true).tolist(), oracle(shown, true).tolist()) == (None, [[3], [4]], [[4], [9]])
    assert dicl(shown, true)[0] == pytest.approx(Forecaster("random:tiny").fit(shown).predict(1)[0])
    with pytest.raises(InputError, match="no episode was as long"):
        sac.train(SacSettings(steps=400, block=400, synthetic_start=0, context=198), same, 0, "cpu")


def test_the_command_runs_every_part_and_keeps_what_is_done(llarp, tmp_path):
    assert llarp("dicl", "preset=smoke", "run.dir=run", "run.only=forecast")[0] == 0
    code, printed = llarp("dicl", "preset=smoke", "run.dir=run", "sac.block=100", "run.only=sac")
    assert (code, "sac.block was 50 and is now 100" in printed) == (2, True)
    code, printed = llarp("dicl", "preset=smoke", "run.dir=run")
    assert (code, "Working on forecast" in printed, "Working on value" in printed) == (0, False, True)
    tables = json.loads((tmp_path / "run/tables.json").read_text())["tables"]
    assert [len(rows) for rows in tables.values()] == [6, 3, 4]
    assert (tmp_path / "run/plots.png").read_bytes().startswith(b"\x89PNG")


def test_your_own_trajectory_is_scored_in_its_contexts_units(llarp, tmp_path):
    ramp = np.arange(30)
    np.savez_compressed(tmp_path / "my data.npz", states=ramp[:, None], actions=ramp % 2, rewards=ramp)
    words = "data.file=my data.npz", "data.trajectories=1", "run.only=forecast", "run.dir=run"
    assert llarp("dicl", "preset=smoke", *words)[0] == 0
    rows = json.loads((tmp_path / "run/tables.json").read_text())["tables"]["Forecasts of states"]
    assert rows["persistence"]["MSE"][0] == pytest.approx((1 + 4 + 9) / 3 / np.var(range(20)))
    assert rows["linear"]["MSE"][0] < 1e-9
    np.savez(tmp_path / "my data.npz", states=-ramp[:, None], actions=ramp % 2, rewards=ramp)
    code, printed = llarp("dicl", "preset=smoke", *words)
    assert (code, "data.file is not as it was" in printed) == (2, True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"rewards": None}, "rewards is not a file"),
        ({"states": np.full((2, 30, 1), None)}, "must be from numpy.savez"),
        ({"actions": np.zeros((2, 29, 1))}, "(2, 29, 1)"),
        ({"rewards": np.full((2, 30), math.nan)}, "not finite"),
    ],
)
def test_a_bad_file_of_trajectories_is_refused(llarp, tmp_path, arrays, message):
    whole = {"states": np.zeros((2, 30, 1)), "actions": np.zeros((2, 30, 1)), "rewards": np.zeros((2, 30))}
    np.savez(
        tmp_path / "a.npz", **{key: array for key, array in (whole | arrays).items() if array is not None}
    )
    code, printed = llarp("dicl", "preset=smoke", "data.file=a.npz")
    assert (code, message in printed) == (2, True), printed


def test_bad_use_of_the_forecaster_is_refused(tmp_path):
    fitted = Forecaster("random:tiny").fit(WALK)
    saved_llama(tmp_path, ["?", ",", *map(str, range(100))], r"\d{1,2}|,")
    for message, call in {
        "call fit": lambda: Forecaster("random:tiny").predict(1),
        "steps by features": lambda: Forecaster("random:tiny").fit([1, 2, 3]),
        "at step 1": lambda: Forecaster("random:tiny").fit([[1], [math.inf]]),
        "from 1 to 3": lambda: Forecaster("random:tiny", 4).fit(WALK),
        "2 features": lambda: fitted.one_step_ahead(WALK[:, :2]),
        "horizon": lambda: fitted.predict(0),
        "at most 2,048 tokens": lambda: Forecaster("random:tiny").fit(np.arange(1100)[:, None]),
        "needs a tokeniser": lambda: Forecaster(str(tmp_path)).fit(WALK),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.slow
def test_the_pretrained_model_continues_a_pattern():
    sawtooth = np.tile([0.0, 2, 7, 3], 8)[:, None]
    assert Forecaster().fit(sawtooth).forecast(4, feed="mode").mode == pytest.approx(sawtooth[:4], abs=0.1)
