"""A run's records say what happened, and nothing that it has made is lost."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import SMOKE, metrics, weights
from tiny import FEATURED

from llarp import Extension, InputError, register_extension, train
from llarp.training import checkpoints

SHORT = *SMOKE, *FEATURED, "ppo.num_envs=2", "ppo.rollout_steps=4", "ppo.anneal=false", "run.total_steps=16"


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def history(policy):
    return json.loads(Path(policy, "config.json").read_text())["history"]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_an_interrupted_call_raises_after_its_checkpoint_and_the_same_call_resumes(number, raised):
    with pytest.raises(raised):
        train(SHORT, [lambda *_: signal.raise_signal(number)])
    assert history("run/policy")[0]["steps"] == 8
    assert [line["steps"] for line in train(SHORT).metrics] == [8, 16]


@pytest.mark.parametrize(("every", "steps"), [(1, 8), (99, 16)], ids=["midway", "last"])
def test_a_signal_that_comes_during_a_checkpoint_stops_the_run_there(monkeypatch, every, steps):
    save = checkpoints.save
    monkeypatch.setattr(
        checkpoints, "save", lambda *given: signal.raise_signal(signal.SIGTERM) or save(*given)
    )
    with pytest.raises(SystemExit, match="143"):
        train([*SHORT, f"run.checkpoint_every={every}"])
    assert history("run/policy")[0]["steps"] == steps


def test_more_steps_keep_the_finished_policy_and_each_policy_records_its_own_settings():
    train([*SHORT, "ppo.learning_rate=0.01"])
    finished = weights(Path("run"))
    train([*SHORT, "ppo.learning_rate=0.02", "ppo.micro_batch_tokens=999", "run.total_steps=24"])
    assert Path("run/policies/step-16/model.safetensors").read_bytes() == finished != weights(Path("run"))
    (first,) = history("run/policies/step-16")[0]["settings"]
    assert (first["step"], first["ppo.learning_rate"], first["ranks"]) == (0, 0.01, 1)
    assert history("run/policy")[0]["settings"] == [first, {"step": 16, "ppo.learning_rate": 0.02}]

    latest = weights(Path("run"))
    max(Path("run/checkpoints").iterdir()).write_bytes(b"damaged")
    train([*SHORT, "ppo.learning_rate=0.03", "run.total_steps=24"])
    assert Path("run/policy-earlier/model.safetensors").read_bytes() == latest
    assert history("run/policy")[0]["settings"] == [first, {"step": 16, "ppo.learning_rate": 0.03}]


def test_the_history_has_each_algorithms_steps_and_the_pool():
    words = *SHORT, "run.imitation_steps=1", "task.pool=7"
    imitated, *_, by_ppo = (line["steps"] for line in train(words).metrics)
    more = f"run.total_steps={by_ppo + 1}", "algorithm=grpo", "ppo.group_size=2"
    by_grpo = train([*words, *more]).metrics[-1]["steps"]
    (run,) = history("run/policy")
    assert (run["algorithm"], run["algorithms"]) == (
        "ppo then grpo",
        {"ppo": by_ppo - imitated, "grpo": by_grpo - by_ppo},
    )
    assert (run["imitation_steps"], run["pool"]) == (imitated, 7)


def test_no_episode_that_the_planner_had_a_hand_in_counts_as_the_policys(capsys):
    # The planner goes to each object and picks it up, and leaves the rest of both episodes to the policy.
    words = *SHORT, "task.families=[swap]", "ppo.rollout_steps=2", "run.imitation_steps=1", "task.patience=3"
    train([*words, "run.total_steps=1"])
    first, *later = train([*words, "run.total_steps=40"]).metrics
    assert (first["expert/invalid_rate"], "invalid_rate" in first) == (0, False)
    assert sum(line.get("expert/episodes", 0) for line in later) == 2
    assert sum(line["episodes"] for line in later) > 2

    train([*SHORT, "run.dir=other", "run.imitation_steps=60", "run.total_steps=60"])
    assert {line.get("expert/success", 1) for line in metrics(Path("other"))} == {1}
    assert "success 100%" not in capsys.readouterr().out


def test_a_run_resumes_when_what_it_started_from_is_gone():
    train([*SHORT, "run.dir=first", "policy.head_width=8"])
    train([*SHORT, "run.start_from=first"])
    shutil.rmtree("first")
    policy, _ = train([*SHORT, "run.start_from=first", "run.total_steps=24"])
    assert (policy.settings.head_width, [run["steps"] for run in policy.history]) == (8, [16, 24])


def test_a_sweeps_trial_leaves_the_run_that_it_takes_its_settings_from(monkeypatch):
    train(SHORT)
    before = weights(Path("run"))
    monkeypatch.setenv("WANDB_SWEEP_ID", "s")
    monkeypatch.setenv("WANDB_RUN_ID", "t")
    train(["--config=run/config.yaml", "--ppo.learning_rate=0.01", "--run.total_steps=24"])
    assert weights(Path("run")) == before
    assert [line["learning_rate"] for line in metrics(Path("runs/sweep-s/t"))] == [0.01] * 3


def test_a_kept_policy_is_never_written_over():
    words = *SHORT, "run.keep_every=8", "run.checkpoint_every=99"
    crash = [lambda _, metrics: 1 / (2 - metrics["update"])]
    with pytest.raises(ZeroDivisionError):
        train(words, crash)
    with pytest.raises(ZeroDivisionError):
        train([*words, "run.seed=1", "run.checkpoint_every=1"], crash)
    assert [history(f"run/{name}/step-8")[0]["seed"] for name in ("policies-earlier", "policies")] == [0, 1]

    kept = Path("run/policies/step-16/model.safetensors").read_bytes()
    train([*words, "run.seed=1", "ppo.learning_rate=0.1"])
    assert Path("run/policies/step-16-earlier/model.safetensors").read_bytes() == kept != weights(Path("run"))


STATES = {
    "empty": np.zeros((0, 3)),
    "reversed": np.arange(4, dtype=np.uint16)[::-1],
    "words": np.array(["sofa", "sink"]),
    "big-endian": np.array(1.5, ">f8"),
}


class Hoarding(Extension):
    def __init__(self, policy):
        super().__init__()
        self.register_buffer("whole", torch.arange(4.0))
        self.register_buffer("part", self.whole[:2])
        self.register_buffer("none", torch.zeros(3, 0))
        self.found = []

    def begin(self, trajectories):
        for trajectory in trajectories:
            trajectory.state |= STATES

    def observe(self, spans):
        self.found.append(spans.trajectories[0].state)
        return {"nothing": torch.zeros(len(spans), 0)}


def test_any_array_that_an_extension_keeps_survives_a_checkpoint():
    register_extension("hoarding", Hoarding)
    train([*SHORT, "policy.extensions=hoarding", "run.total_steps=8"])
    policy, _ = train([*SHORT, "policy.extensions=hoarding"])
    restored = policy.hoarding.found[0]
    for name, array in STATES.items():
        assert restored[name] is not array
        np.testing.assert_array_equal(restored[name], array, strict=True)


def test_a_state_that_no_checkpoint_could_hold_is_refused_before_any_training():
    class Listing(Extension):
        def begin(self, trajectories):
            for trajectory in trajectories:
                trajectory.state["seen"] = {"sofa"}

    register_extension("listing", Listing)
    with pytest.raises(InputError, match=r"state\['seen'\] must be a NumPy array"):
        train([*SHORT, "policy.extensions=listing"])
    assert not Path("run").exists()


def test_results_say_that_training_named_the_novel_objects_only_where_it_did(llarp):
    assert llarp("episodes", "splits=[training]", "count=4", "format=jsonl", "out=own.jsonl")[0] == 0
    for folder, words in (("generated", ()), ("stored", ("episodes=own.jsonl",))):
        train([*SHORT[:1], *SHORT[2:], f"run.dir={folder}", "task.name_held_out=true", *words])
        printed = llarp("eval", f"policy={folder}", "count=1", "splits=[novel_objects]", "gif_episodes=0")[1]
        assert ("named the novel objects" in " ".join(printed.split())) == (folder == "generated")


def test_a_finished_run_refuses_exactly_the_changes_that_its_history_would_record():
    (stage,) = train(SHORT).policy.history[0]["settings"]
    of_learning = {"ppo.clip": 0.1, "ppo.optimiser": "muon", "habitat.recorded_reach": False, "task.pool": 7}
    of_speed = {"ppo.env_groups": 2, "ppo.micro_batch_tokens": 99, "policy.frame_cache_mb": 1}
    for key, value in of_learning.items():
        assert key in stage
        with pytest.raises(InputError, match=key):
            train([*SHORT, f"{key}={value}"])
    assert not of_speed.keys() & stage.keys()
    assert train([*SHORT, *(f"{key}={x}" for key, x in of_speed.items())]).policy.history[0]["settings"] == [
        stage
    ]
