"""What the third release wrote still opens, and means what it did. `stored_v3.py` wrote these files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import assert_follows
from released import stored_v3

from language_rearrangement.envs import RearrangementEnv
from llarp import InputError, Policy
from llarp.config.parsing import train_settings
from llarp.storage import saved_policy
from llarp.storage.checkpoint_format import decode
from llarp.training import learner

V3 = Path(__file__).parent / "v3"
MANUAL = json.loads((V3 / "manual.json").read_text())


@pytest.mark.parametrize("name", stored_v3.POLICIES)
def test_a_policy_gives_the_same_probabilities(name):
    then = np.load(V3 / f"policies/{name}.npy")
    assert np.ptp(then, axis=(0, 1)).max() > 2e-4, "its inputs must matter"
    assert stored_v3.outputs(V3 / "policies" / name) == pytest.approx(then, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", stored_v3.RUNS)
@pytest.mark.usefixtures("as_released")
def test_a_new_run_under_its_settings_follows_the_loss_curve(llarp, tmp_path, name):
    shutil.copytree(V3 / "dataset-v0", tmp_path / "dataset-v0")
    assert llarp("train", f"config={V3 / f'loss_curves/{name}.yaml'}", "run.dir=new")[0] == 0
    assert_follows(tmp_path / "new", V3 / f"loss_curves/{name}.jsonl")


@pytest.mark.usefixtures("as_released")
def test_a_stopped_run_resumes_as_if_unbroken(llarp, tmp_path):
    shutil.copytree(V3 / "run", tmp_path / "run")
    code, printed = llarp("train", "config=run/config.yaml")
    assert (code, "Resuming" in printed, " was " in printed) == (0, True, False)
    assert_follows(tmp_path / "run", V3 / "loss_curves/llarp.jsonl")
    (stage,) = saved_policy.read(tmp_path / "run").history[0]["settings"]
    assert (stage["step"], stage["ppo.optimiser"]) == (0, "adamw")


def test_under_todays_collection_its_episodes_go_on_where_they_were(llarp, tmp_path, monkeypatch):
    shutil.copytree(V3 / "run", tmp_path / "run")
    (group,) = decode(max((V3 / "run/checkpoints").iterdir()).read_bytes()).state["ranks"][0]["groups"]
    collected, collect = [], learner.collect
    monkeypatch.setattr(learner, "collect", lambda *given: collected.append(collect(*given)) or collected[-1])
    assert llarp("train", "config=run/config.yaml", "run.eval_episodes=0")[0] == 0
    found = [(one.trajectory.text, one.start) for one in collected[0].segments if one.time == 0]
    pairs = zip(group["trajectories"], group["env"]["rows"], strict=True)
    assert found == [(record["text"], len(skills)) for (_, record), (*_, skills) in pairs]


@pytest.mark.parametrize("name", stored_v3.STOPPED)
@pytest.mark.usefixtures("as_released")
def test_a_run_whose_saved_settings_were_not_what_ran_resumes_as_if_unbroken(llarp, tmp_path, name):
    shutil.copytree(V3 / name, tmp_path / name)
    code, printed = llarp("train", f"config={name}/config.yaml")
    assert (code, "Resuming" in printed, " was " in printed) == (0, True, False), printed
    assert_follows(tmp_path / name, V3 / f"loss_curves/{name}.jsonl")
    assert llarp("train", f"config={name}/config.yaml", "run.total_steps=40")[0] == 0


@pytest.mark.parametrize("source", ["policy", "checkpoints/update-00000001.safetensors"])
def test_features_that_were_idle_open_as_off_and_auto_beside_validity_as_no_adapter(source):
    for name in stored_v3.STOPPED:
        saved = json.loads((V3 / name / "policy/config.json").read_text())["settings"]
        assert [saved[key] for key in ("adapter", "validity", "history")] == ["auto", True, True]
    idle, no_adapter = (Policy.from_pretrained(V3 / name / source) for name in ("idle", "no_adapter"))
    assert (idle.settings.validity, idle.settings.history, idle.settings.whereabouts) == (False,) * 3
    assert (no_adapter.settings.adapter, no_adapter.adapter, no_adapter.settings.validity) == (
        "none",
        None,
        True,
    )


@pytest.mark.parametrize("number", range(len(MANUAL)), ids=[example["page"] for example in MANUAL])
def test_an_example_of_its_manual_still_runs(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(V3 / "run", "runs/llarp")
    code = MANUAL[number]["code"].replace('"HuggingFaceTB/SmolLM2-135M"', '"random:tiny"')
    short = {"run.total_steps": 1, "run.eval_episodes": 0}
    exec(code.replace('"preset": "smoke"', '"preset": "smoke", **short'), {"short": short})


def test_its_runs_are_not_seeds_of_one_with_a_setting_that_came_later(llarp, tmp_path):
    assert (
        llarp("eval", f"policy={V3 / 'run'}", "count=1", "splits=[train]", "gif_episodes=0", "out=old")[0]
        == 0
    )
    for optimiser, code in (("adamw", 0), ("muon", 2)):
        summary = json.loads((shutil.copytree("old", tmp_path / optimiser) / "results.json").read_text())
        summary["training"][0]["seed"] = 1
        summary["training"][0]["settings"][0]["ppo.optimiser"] = optimiser
        (tmp_path / optimiser / "results.json").write_text(json.dumps(summary))
        assert llarp("report", f"old,{optimiser}", f"out={optimiser}.md")[0] == code


def test_a_run_that_did_not_normalise_its_returns_goes_on_so_with_several_tasks(tmp_path):
    words = ["preset=smoke", "env=[CartPole-v1,CartPole-v0]"]
    assert train_settings([*words, f"run.dir={tmp_path}"]).ppo.normalise_returns
    assert not train_settings([*words, f"run.dir={V3 / 'run'}"]).ppo.normalise_returns


def test_its_policy_acts_in_the_benchmark_and_is_refused_elsewhere():
    policy = Policy.from_pretrained(V3 / "policies/llarp")
    assert policy.act(RearrangementEnv(image_size=32).reset(seed=0)[0]) in range(70)
    with pytest.raises(InputError, match=r"without its environment's spaces.*config=RUN/config\.yaml"):
        Policy.from_pretrained(V3 / "policies/gaussian").act(np.zeros(3, np.float32))
