"""What the second release wrote still opens, and means what it did. `stored_v2.py` wrote these files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import assert_follows
from released import stored_v1, stored_v2

from llarp import InputError, register_extension, train
from llarp.config.words import read_yaml
from llarp.evaluation import results
from llarp.storage import saved_policy

V2 = Path(__file__).parent / "v2"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_follows_the_loss_curve(run):
    curve = lines_of(V2 / "loss_curve.jsonl")
    assert len(curve) > stored_v2.STOPPED_AFTER_UPDATES + 2
    assert_follows(run, V2 / "loss_curve.jsonl")


@pytest.mark.parametrize("name", stored_v2.POLICIES)
def test_a_policy_gives_the_same_probabilities(name):
    register_extension("validity", stored_v2.NamedLikeOurs)
    then = np.load(V2 / f"policies/{name}.npy")
    assert np.ptp(then, axis=(0, 1)).max() > 2e-4, "its inputs must matter"
    assert stored_v1.probabilities(V2 / "policies" / name) == pytest.approx(then, rel=1e-3, abs=1e-6)


@pytest.mark.usefixtures("as_released")
def test_a_new_run_under_its_settings_follows_the_loss_curve(llarp, tmp_path):
    assert llarp("train", f"config={V2 / 'run/config.yaml'}", "run.dir=new")[0] == 0
    assert_follows_the_loss_curve(tmp_path / "new")


@pytest.mark.usefixtures("as_released")
def test_a_stopped_run_resumes_from_its_own_settings_as_if_unbroken(llarp, tmp_path):
    shutil.copytree(V2 / "run", tmp_path / "run")
    code, printed = llarp("train", "config=run/config.yaml")
    assert (code, "Resuming" in printed, " was " in printed) == (0, True, False)
    assert_follows_the_loss_curve(tmp_path / "run")


@pytest.mark.usefixtures("as_released")
def test_a_stopped_run_resumes_by_a_command_that_names_no_later_setting_but_its_adapter(llarp, tmp_path):
    shutil.copytree(V2 / "run", tmp_path / "run")
    shutil.rmtree(tmp_path / "run/policy")
    stored = read_yaml(V2 / "run/config.yaml")
    # As if they had all been typed, with today's defaults for the rest.
    typed = {**stored, "preset": None, "run.dir": "run"}
    with pytest.raises(InputError, match=r"policy\.adapter was none and is now mlp"):
        train(typed)
    train(typed | {"policy.adapter": "none"})
    assert_follows_the_loss_curve(tmp_path / "run")


@pytest.mark.parametrize("policy", ["run", "run/checkpoints/update-00000004.safetensors"])
def test_an_evaluation_comes_out_the_same_and_can_be_compared(llarp, tmp_path, policy):
    words = [f"{key}={value}" for key, value in stored_v2.EVALUATION.items()]
    assert llarp("eval", f"policy={V2 / policy}", *words, "out=out")[0] == 0
    now, then = (lines_of(folder / "episodes.jsonl") for folder in (tmp_path / "out", V2 / "evaluation"))
    for key in ("id", "skills", "valid", "rewards", "success"):
        assert [record[key] for record in now] == [record[key] for record in then]
    assert llarp("report", V2 / "evaluation", "out", "out=both.html")[0] == 0
    assert "context" in (tmp_path / "both.html").read_text()


def test_an_evaluation_is_explained(llarp):
    record = lines_of(V2 / "evaluation/episodes.jsonl")[0]
    code, printed = llarp("explain", V2 / "evaluation", record["id"], f"policy={V2 / 'run'}", "steps=2")
    assert (code, f"2. {record['skills'][1]}. " in printed) == (0, True), printed


def test_a_runs_best_is_known_by_its_folder(tmp_path):
    best = shutil.copytree(V2 / "run/policy", tmp_path / "best")
    marks = [saved_policy.read(it).history[-1].get("chosen_by_validation") for it in (best, V2 / "run")]
    assert marks == [True, None]
    stored = json.loads((V2 / "evaluation/results.json").read_text())
    for agent in ("run/best", "run"):
        (tmp_path / "results.json").write_text(json.dumps(stored | {"agent": agent}))
        assert results.is_best(results.read_summary(tmp_path)) == (agent == "run/best")
