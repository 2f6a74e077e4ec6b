"""Every kind of observation and action reaches the policy, is learned, and is scored by what the task has."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import tasks
import torch
from scipy import stats
from tiny import FEATURED, objective_of, rollouts, tiny_env, tiny_policy, whole

from llarp import Actor, Decision, InputError, Policy
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.observations import Sorter
from llarp.envs.workers import Workers

SMALL = "preset=smoke", "ppo.rollout_steps=8", "run.eval_episodes=0", "run.checkpoint_every=100"
QUIET = "gif_episodes=0", "report_frames=0"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("core", [{}, {"step_layers": 1}, {"core": "lstm"}], ids=["whole", "late", "lstm"])
def test_each_part_of_an_observation_changes_the_decision(core):
    policy = tiny_policy(GymnasiumBatch("Robot-v0", 1, image_size=32), **core)
    for part in ("head", "wrist", "feedback", "arm", "nothing"):
        seen = GymnasiumBatch("Robot-v0", 8, image_size=32, kwargs={"shown": part}).reset(seed=0)[0]
        values = Actor(policy, 8).observe(seen, dict.fromkeys(range(8))).values_N
        assert (values.max() - values.min() > 1e-5) == (part != "nothing"), part


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Robot-v0", {"tune_vision": "trained", "memory_steps": 4}),
        ("Robot-v0", {"step_layers": 1, "tune_vision": "lora"}),
        ("Dial-v0", {"head": "gaussian"}),
        ("Switches-v0", {"head": "factored"}),
    ],
)
def test_learning_repeats_what_acting_computed_also_through_workers(name, settings):
    env = Workers(lambda rows: GymnasiumBatch(name, rows, image_size=32), 4, 32, 2, 60)
    policy = tiny_policy(env, **settings)
    next_rollout = rollouts(env, policy)
    for _ in range(2):
        spans = whole(next_rollout(5))
        again = policy(spans).log_probability(spans.steps["skill"])
        torch.testing.assert_close(again, spans.steps["log_probability"], atol=1e-4, rtol=1e-4)
        for weight in policy.trained_parameters().values():
            weight.data += 0.01 * torch.randn_like(weight)
    env.close()


@pytest.mark.parametrize(("name", "steps"), [("Doors-v0", 1500), ("Dial-v0", 2500), ("Switches-v0", 2000)])
def test_it_is_learned_scored_by_its_return_and_replayed(llarp, name, steps):
    rates = (
        "ppo.learning_rate=3e-3",
        "ppo.epochs=2",
        "ppo.anneal=false",
        "ppo.gamma=0",
        "ppo.entropy_weight=0",
        "ppo.num_envs=32",
    )
    words = f"env={name}", f"run.total_steps={steps}", "policy.train_language=true"
    assert llarp("train", *SMALL, *rates, *words)[0] == 0
    assert not {"success", "efficiency"} & metrics("runs/smoke")[-1].keys()

    code, printed = llarp("eval", "policy=runs/smoke", "out=ours", "count=40")
    assert (code, "return" in printed, "success" in printed, "efficiency" in printed) == (
        0,
        True,
        False,
        False,
    )
    assert llarp("eval", "policy=random", f"env={name}", "out=random", "count=40")[0] == 0
    ours, random = (results(folder)["splits"][name] for folder in ("ours", "random"))
    assert ours["return_ci95"][0] > random["return_ci95"][1]

    records = [json.loads(line) for line in Path("ours/episodes.jsonl").read_text().splitlines()]
    returns = [sum(record["rewards"]) for record in records]
    np.testing.assert_allclose(ours["return_ci95"], stats.ttest_1samp(returns, 0).confidence_interval())
    assert llarp("replay", "ours", records[0]["id"])[0] == 0


def test_exports_best_and_metrics_go_by_the_return_and_say_nothing_of_the_paper(llarp):
    checks = "run.validate_every=40", "run.validation_episodes=3", "run.eval_episodes=3"
    assert llarp("train", *SMALL, "env=Switches-v0", "run.total_steps=150", *checks)[0] == 0
    log = metrics("runs/smoke")
    assert 0 < log[0]["info/steps_left"] < 3
    best = json.loads(Path("runs/smoke/best/config.json").read_text())["scores"]["splits"]["Switches-v0"]
    assert best["return"] == max(line.get("validation_return/Switches-v0", 0) for line in log)

    assert llarp("eval", "policy=random", "env=Switches-v0", "count=3", "out=random")[0] == 0
    mean = results("random")["splits"]["Switches-v0"]["return"]
    for name in ("t.csv", "t.md", "t.tex", "t.png"):
        assert llarp("report", "runs/smoke", "random", f"out={name}")[0] == 0
    for name in ("t.csv", "t.md", "t.tex", "runs/smoke/policy/README.md"):
        text = Path(name).read_text().lower()
        assert "return" in text
        assert not any(word in text for word in ("success", "efficiency", "paper", "habitat"))
    assert f"{mean:.4g}" in Path("t.md").read_text()


def test_several_tasks_share_skills_by_name_come_by_their_weights_and_are_scored_apart(llarp):
    env = GymnasiumBatch("Bell-v0,Lift-v0", 400, image_size=16, weights=[3, 1])
    seen, info = env.reset(seed=0)
    assert env.metadata["skills"] == [("wait", ""), ("press", ""), ("leave", "")]
    assert (info["family"] == "Bell-v0").mean() == pytest.approx(0.75, abs=0.06)
    assert (seen["action_mask"][:, 2] == (info["family"] == "Lift-v0")).all()
    assert env.step(np.ones(400, int))[1].tolist() == [1] * 400

    assert llarp("train", *SMALL, "env=[Bell-v0,Lift-v0]", "run.total_steps=1", "run.eval_episodes=2")[0] == 0
    together = results("runs/smoke/eval")["splits"]
    assert {name: split["episodes"] for name, split in together.items()} == {"Bell-v0": 2, "Lift-v0": 2}
    for name in together:
        assert llarp("eval", "policy=runs/smoke", f"env={name}", "count=2", f"out={name}")[0] == 0
        assert results(name)["splits"][name]["return"] == together[name]["return"]
    code, printed = llarp("train", *SMALL, "env=[Bell-v0,Dial-v0]", "run.dir=unlike")
    assert (code, "cannot play both" in printed) == (2, True)


def test_start_from_keeps_what_does_not_depend_on_the_actions_and_names_the_rest(llarp):
    common = *SMALL, "run.total_steps=1"
    assert llarp("train", *common, "policy.lora_rank=2", "env=Switches-v0")[0] == 0
    further = "train", *common, "run.start_from=runs/smoke", "env=Bell-v0", "run.dir=bell"
    assert "Set policy.head=flat" in llarp(*further)[1]
    code, printed = llarp(*further, "policy.head=flat", "ppo.learning_rate=0")
    assert code == 0
    assert "start anew: head, step_embeddings.own_state." in " ".join(printed.split())
    old, new = (
        safetensors.torch.load_file(f"{run}/policy/model.safetensors") for run in ("runs/smoke", "bell")
    )
    kept = {name.split(".")[0] for name in new if name in old and new[name].equal(old[name])}
    assert {"language", "step_embeddings"} <= kept
    assert not new["head.trunk.0.weight"].equal(old["head.trunk.0.weight"])
    assert len(Policy.from_pretrained("bell").history) == 2


def test_a_run_that_starts_from_the_benchmarks_policy_leaves_the_house_resumes_and_keeps_its_measure(llarp):
    house = "policy.preamble=Objects: {arguments of pick}.", "run.total_steps=1"
    assert llarp("train", *SMALL, *FEATURED, *house)[0] == 0
    further = *SMALL, "run.start_from=runs/smoke", "run.dir=on", "measure=success", "env=Robot-v0"
    assert "Set policy.preamble=null" in llarp("train", *further)[1]
    for steps in (1, 100):
        assert llarp("train", *further, "policy.preamble=null", f"run.total_steps={steps}")[0] == 0
    assert llarp("eval", "policy=on", "count=1", "out=out", *QUIET)[0] == 0
    assert results("out")["measure"] == "success"


def test_parts_have_their_places_by_name_and_may_not_come_and_go():
    sorter = Sorter.of("mine", {"z": 1.0, "a": 7.0}, None)
    assert (
        sorter.seen({"a": 7.0, "z": 1.0}).vector.tolist()
        == sorter.seen({"z": 1.0, "a": 7.0}).vector.tolist()
        == [7, 1]
    )
    with pytest.raises(InputError, match="changed its form"):
        sorter.seen({"a": 7.0, "z": 1.0, "feedback": "late"})


def test_huber_by_hand():
    env = tiny_env(1)
    policy = tiny_policy(env)
    objective = objective_of(policy, value_loss="huber", gamma=0, reward_scale=2)
    rollout = rollouts(env, policy)(2)
    rollout["reward"][:2, 0] = torch.tensor([1, -0.25])
    objective.add_targets(rollout)
    spans = whole(rollout)
    assert spans.steps["return"].tolist() == pytest.approx([2, -0.5])
    losses = objective.losses(spans, Decision(policy(spans)[0], torch.tensor([-1.0, 0.0])))
    assert losses["value_loss"].tolist() == pytest.approx([2.5, 0.125])


def test_atari_has_ales_names_and_its_preset_trains_the_encoder(llarp):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    tiny = "policy.language=random:tiny", "policy.vision=random:test_resnet", "policy.image_size=32"
    short = "ppo.num_envs=2", "ppo.rollout_steps=4", "run.total_steps=1", "run.eval_episodes=0"
    assert (
        llarp(
            "train", "preset=atari", *tiny, *short, "env_kwargs.max_episode_steps=8", "wandb.mode=disabled"
        )[0]
        == 0
    )
    policy = Policy.from_pretrained("runs/atari")
    assert [verb for verb, _ in policy.skills] == ["NOOP", "FIRE", "RIGHT", "LEFT"]
    assert "vision.encoder.conv1.0.weight" in policy.trained_parameters()
    assert metrics("runs/atari")[0]["info/lives"] == 5
    assert policy.history[0]["env_kwargs"] == {"atari_preprocessing": True, "max_episode_steps": 8}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"info": lambda self: {}}, "must offer"),
        ({"observe": lambda self: np.full(2, np.nan)}, "not finite"),
        ({"observe": lambda self: np.zeros((3, 64, 64), np.float32)}, "float32 (3, 64, 64)"),
        ({"action_masks": lambda self: [1, 0]}, "only Discrete"),
        ({"action_space": gymnasium.spaces.MultiBinary(3)}, "MultiBinary"),
    ],
)
def test_what_cannot_be_shown_or_done_is_refused_by_cause(llarp, change, cause, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Odd-v0", type("Odd", (tasks.Doors,), change))
    monkeypatch.setitem(gymnasium.registry, "Odd-v0", spec)
    code, printed = llarp("eval", "policy=random", "env=Odd-v0", *QUIET)
    assert (code, cause in " ".join(printed.split())) == (2, True)
