"""The Python interface, and what is added from outside."""

import copy
import json
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from processes import metrics as logged
from processes import weights
from tiny import FEATURED, as_mapping, tiny_env, tiny_policy

import llarp
from language_rearrangement import SKILLS, SPLITS, evaluation_episodes
from llarp.config.parsing import train_settings

FLAT = {
    "preset": "smoke",
    "policy.head": "flat",
    "precision": "fp32",
    "run.eval_episodes": 0,
    "run.total_steps": 300,
}
BRIEF = {"count": 2, "report_frames": 0, "gif_episodes": 0}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records(folder):
    return [json.loads(line) for line in Path(folder, "episodes.jsonl").read_text().splitlines()]


def test_every_form_of_settings_trains_as_the_command_does_in_any_thread():
    words = [f"{key}={value}" for key, value in FLAT.items()]
    assert llarp.main(["train", *words, "run.dir=command"]) == 0
    nested = FLAT | {"run": {"dir": Path("nested"), "seed": np.int64(0)}}
    thread = threading.Thread(target=llarp.train, args=[train_settings([*words, "run.dir=dataclass"])])
    thread.start()
    thread.join()
    policy, metrics = llarp.train(nested)
    assert weights(Path("command")) == weights(Path("nested")) == weights(Path("dataclass"))
    assert [line["loss"] for line in metrics] == [line["loss"] for line in logged(Path("command"))]
    assert torch.equal(policy.head.actor.weight, llarp.Policy.from_pretrained("command").head.actor.weight)


def test_a_callback_logs_and_stops_and_the_same_call_resumes():
    def halt(policy, metrics):
        metrics["bias"] = policy.head.critic.bias[0]
        return np.int64(metrics["update"]) == 2

    policy, metrics = llarp.train(FLAT, callbacks=[halt])
    assert (len(metrics), metrics[-1]["bias"]) == (2, policy.head.critic.bias.item())
    assert llarp.train(FLAT).metrics[:-1] == metrics


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo.learning_rat": 1}, "Did you mean 'ppo.learning_rate'"),
        ({"algorithm": "dqn"}, "unknown algorithm"),
        ({"policy.extensions": ["nothing"]}, "unknown policy.extensions"),
        ({"task.reward": "nothing"}, "unknown task.reward"),
    ],
)
def test_bad_settings_raise_and_leave_nothing(settings, message):
    with pytest.raises(llarp.InputError, match=message):
        llarp.train(FLAT | settings)
    assert list(Path().iterdir()) == []


class Counting(llarp.Extension):
    """It has every kind of state: per episode, per step, per run, and weights that it trains itself."""

    learning_rate_scale = 10

    def __init__(self, policy):
        super().__init__()
        self.guess = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(0))

    def begin(self, trajectories):
        for trajectory in trajectories:
            trajectory.state["age"] = np.zeros(())

    def observe(self, spans):
        for trajectory in spans.trajectories:
            trajectory.state["age"] += 1
        return {"age": torch.tensor([float(t.state["age"]) for t in spans.trajectories]) + self.guess}

    def losses(self, spans, decision):
        return {"ignored": 0 * decision.values_N + 1e-6 * self.guess}

    def after_update(self, spans, optimise, rng, ranks):
        assert self.guess.grad is None
        self.seen = torch.cat([self.seen, spans.steps["age"]])
        optimise((self.guess - self.seen.mean()).square())
        return {"seen": len(self.seen), "age": self.seen.mean().item()}


class Aged(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.layer = torch.nn.Linear(policy.language.width + 1, len(policy.skills) + 1)

    def forward(self, hidden, tokens, spans):
        outputs = self.layer(torch.cat([hidden, spans.steps["age"][:, None]], dim=1))
        return llarp.Decision(outputs[:, 1:].log_softmax(dim=1), outputs[:, 0], first=outputs[:, 1])


class Shrinking(llarp.Extension):
    def losses(self, spans, decision):
        return {"first": 100 * decision.extras["first"].square()}


llarp.register_extension("counting", Counting)
llarp.register_extension("shrinking", Shrinking)
llarp.register_decoder("aged", Aged)
AGED = FLAT | {"policy.head": "aged", "policy.extensions": ["counting"]}


def test_an_extensions_state_reaches_the_decoder_and_survives_a_resume_exactly():
    policy, metrics = llarp.train(AGED | {"run.dir": "whole"})
    assert metrics[-1]["seen"] == metrics[-1]["steps"]
    # Its first rollout is steps 1 to 16 of each row, but for episodes that end sooner.
    assert 7 < metrics[0]["age"] <= 8.5
    assert policy.counting.guess.item() == pytest.approx(
        sum(10 * m["learning_rate"] for m in metrics), rel=0.05
    )
    llarp.train(AGED | {"run.dir": "parts"}, callbacks=[lambda *_: True])
    llarp.train(AGED | {"run.dir": "parts"})
    assert (weights(Path("parts")), logged(Path("parts"))) == (weights(Path("whole")), logged(Path("whole")))


def test_an_auxiliary_loss_is_added_logged_and_minimised():
    settings = AGED | {"policy.extensions": ["counting", "shrinking"], "ppo.learning_rate": 0.01}
    first, *_, last = llarp.train(settings | {"run.total_steps": 800}).metrics
    bonus = 0.05 * first["entropy"]
    assert first["loss"] == pytest.approx(
        first["policy_loss"] + first["value_loss"] / 2 - bonus + first["first"], rel=1e-4
    )
    assert last["first"] < first["first"] / 2


def test_an_objective_and_a_reward_from_outside_are_the_ones_used():
    class Rewarded(llarp.PPO):
        def losses(self, spans, decision):
            return {"loss": -decision.log_probabilities_NA[:, 5], "reward": spans.steps["reward"]}

    llarp.register_objective("rewarded", Rewarded)
    llarp.register_reward("validity", lambda valid, **_: 7.0 * valid)
    _, metrics = llarp.train(
        FLAT | {"algorithm": "rewarded", "task.reward": "validity", "ppo.learning_rate": 0.03}
    )
    assert [m["reward"] for m in metrics] == pytest.approx([7 * (1 - m["invalid_rate"]) for m in metrics])
    assert metrics[-1]["loss"] < 2 < 3 < metrics[0]["loss"]


def test_anyones_agent_is_scored_as_a_built_in_one_that_plays_alike(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_agents.py").write_text(
        "class Dice:\n    image_size = None\n"
        "    def act(self, t): return [t.rngs[r].integers(len(t.skills)) for r in t.previous_skills]"
    )
    expected = llarp.evaluate("random", BRIEF, out="random")
    assert llarp.main(["eval", "policy=my_agents:Dice", *(f"{k}={v}" for k, v in BRIEF.items())]) == 0
    results = llarp.evaluate(sys.modules["my_agents"].Dice().act, BRIEF, out="function")
    assert records("runs/eval/my_agents.Dice") == records("function") == records("random")
    assert (results["splits"], Path("function/report.html").exists()) == (expected["splits"], True)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda turn: [0], "for each of the 2 rows"),
        (lambda turn: [70, 0], "a number below 70"),
        (lambda turn: None, "returned None"),
        (lambda turn: dict.fromkeys(turn.previous_skills, 5), "must return a list"),
        (lambda turn: {3, 4}, "must return a list"),
        (3, "is no agent"),
        ("no_such_module:Agent", "cannot import the agent"),
        ("json:Agent", "cannot import the agent"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused_by_cause(agent, message):
    with pytest.raises(llarp.InputError, match=message):
        llarp.evaluate(agent, BRIEF, splits=["train"])


class Doubled(gymnasium.RewardWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("LanguageRearrangement-v0", image_size=32))

    def reward(self, reward):
        return 2 * reward


gymnasium.register("Doubled-v0", lambda: Doubled())


def test_a_wrapped_benchmark_plays_the_benchmarks_own_splits_through_the_wrapper():
    llarp.evaluate("planner", BRIEF, out="plain")
    llarp.evaluate("planner", BRIEF, env="Doubled-v0", num_envs=3, out="wrapped")
    assert [record | {"info": None} for record in records("wrapped")] == records("plain")
    for score in json.loads(Path("wrapped/results.json").read_text())["splits"].values():
        assert score["wrapped_return"] == pytest.approx(2 * score["return"])
    assert [r["instruction"] for r in records("wrapped")[-2:]] == [
        e.instruction for e in evaluation_episodes(list(SPLITS)[-1], 2)
    ]


def test_a_policy_of_a_wrapped_benchmark_has_its_skills_and_families():
    policy, metrics = llarp.train(
        FLAT | {"env": "Doubled-v0", "run.eval_episodes": 1, "run.imitation_steps": 1}
    )
    assert policy.skills == [(skill.verb, skill.argument) for skill in SKILLS]
    assert (metrics[0]["expert/success/move"], metrics[0]["expert/invalid_rate"]) == (1, 0)
    assert metrics[-1]["invalid_rate"] > 0.3
    assert {f"eval/{split}" for split in SPLITS} < set(metrics[-1])


def test_a_decoder_may_rule_skills_out():
    class Walking(torch.nn.Linear):
        def __init__(self, policy):
            super().__init__(policy.language.width, len(policy.skills))

        def forward(self, hidden, tokens, spans):
            scores = super().forward(hidden)
            walks = scores.masked_fill(torch.arange(len(SKILLS)) >= 16, -torch.inf)
            return llarp.Decision(walks.log_softmax(dim=1), scores[:, -1])

    llarp.register_decoder("walking", Walking)
    metrics = llarp.train(FLAT | {"policy.head": "walking"}).metrics
    assert all(m["invalid_rate"] == 0 < m["entropy"] < np.log(16) for m in metrics)


def test_policies_are_scored_under_the_names_of_their_runs():
    for name in ("one", "two"):
        policy, _ = llarp.train(FLAT | {"run.dir": name, "run.total_steps": 1})
        llarp.evaluate(policy, splits=["context"], **BRIEF)
    assert {
        f.parent.name: json.loads(f.read_text())["agent"] for f in Path("runs/eval").glob("*/results.json")
    } == {"one": "one", "two": "two"}


def test_an_episode_begun_in_inference_mode_can_be_forked_and_played_on():
    policy, seen = tiny_policy(env := tiny_env(1), head="flat"), env.reset(seed=0)[0]
    with torch.inference_mode():
        llarp.Actor(policy, 1).observe(seen, {0: None})
    actor, expected = llarp.Actor(policy, 1), llarp.Actor(policy, 1)
    actor.observe(seen | {"holding": {0: 0}}, {0: None})
    fork = copy.deepcopy(actor, {id(policy): policy})
    actor.observe(seen, {0: 3})
    fork.observe(seen, {0: 5})
    del actor
    llarp.Actor(policy, 1).observe(env.reset(seed=1)[0], {0: None})
    expected.observe(seen, {0: None})
    torch.testing.assert_close(fork.refresh_cache([0]), expected.observe(seen, {0: 5}))


def test_the_results_of_a_wrapped_benchmark_say_if_it_requires_a_stop():
    gymnasium.register("Stopping-v0", lambda: gymnasium.make("LanguageRearrangement-v0", require_stop=True))
    assert llarp.evaluate("planner", env="Stopping-v0", splits=["context"], **BRIEF)["require_stop"] is True


def test_an_extensions_loss_may_have_the_name_of_a_features():
    class Namesake(llarp.Extension):
        def losses(self, spans, decision):
            return {"validity_loss": 7 + 0 * decision.values_N}

    llarp.register_extension("validity", Namesake)
    own = {"policy.extensions": ["validity"], "run.total_steps": 1, "run.imitation_steps": 1}
    (logged,) = llarp.train(FLAT | as_mapping(FEATURED) | own).metrics
    assert logged["validity_loss"] == pytest.approx(7) != logged["step_features.validity/validity_loss"]
