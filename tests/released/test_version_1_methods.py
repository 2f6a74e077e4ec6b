"""What the first release wrote for the guided agent and the other methods still means what it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import metrics
from released import stored_v1

V1 = Path(__file__).parent / "v1"


def stored_json(name):
    return json.loads((V1 / name).read_text())


def assert_follows_the_loss_curve(run):
    curve = [json.loads(line) for line in (V1 / "loss_curve.jsonl").read_text().splitlines()]
    assert len(curve) > stored_v1.STOPPED_AFTER_UPDATES + 2
    for now, then in zip(metrics(run), curve, strict=True):
        kept = {key: value for key, value in then.items() if "second" not in key and key != "memory_mb"}
        assert {key: now[key] for key in kept} == pytest.approx(kept, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["grounded", "lstm", "lora"])
def test_a_policy_gives_the_same_probabilities(name):
    then = np.load(V1 / f"policies/{name}.npy")
    assert np.ptp(then, axis=(0, 1)).max() > 2e-4, "its inputs must matter"
    assert stored_v1.probabilities(V1 / "policies" / name) == pytest.approx(then, rel=1e-3, abs=1e-6)


@pytest.mark.usefixtures("as_released")
def test_a_new_run_follows_the_loss_curve(llarp, tmp_path):
    assert llarp("train", *stored_v1.RUN, "preset=guided_smoke", "run.dir=run")[0] == 0
    assert_follows_the_loss_curve(tmp_path / "run")


@pytest.mark.usefixtures("as_released")
def test_a_stopped_run_resumes_from_its_own_settings_as_if_unbroken(llarp, tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    code, printed = llarp("train", "config=run/config.yaml")
    assert (code, "Resuming" in printed, " was " in printed) == (0, True, False)
    assert_follows_the_loss_curve(tmp_path / "run")


def test_an_evaluation_comes_out_the_same_and_can_be_compared_and_replaced(llarp, tmp_path):
    shutil.copytree(V1 / "evaluation", tmp_path / "out")
    words = f"policy={V1 / 'run'}", f"episodes={V1 / 'episodes.jsonl'}", "precision=fp32", "gif_episodes=0"
    assert llarp("eval", *words, "report_frames=0", "out=out")[0] == 0
    now, then = (
        [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]
        for folder in (tmp_path / "out", V1 / "evaluation")
    )
    for key in ("id", "skills", "valid", "rewards", "success"):
        assert [record[key] for record in now] == [record[key] for record in then]
    assert llarp("report", V1 / "evaluation", "out", "out=both.html")[0] == 0
    assert "conditional_instructions" in (tmp_path / "both.html").read_text()


def test_an_evaluation_with_one_episode_in_each_split_is_explained(llarp, tmp_path):
    shutil.copy(V1 / "episodes.jsonl", tmp_path)
    code, printed = llarp("explain", V1 / "evaluation", f"policy={V1 / 'run'}", "steps=2")
    assert (code, printed.count("0% to 100%")) == (0, 2)


def cells(title, rows, columns, ends):
    return [(title, row, column, ends) for row in rows for column in columns]


FORECASTERS = "vICL", "DICL-(s)", "DICL-(s,a)", "persistence", "linear", "MLP"
CONTROLS = "fixed", "initial", "no_discouraged", "shuffled", "nearest"
IMAGINED = "Imagined rollouts, %"
CORRECTED = {
    "dicl": [
        *cells("Forecasts of states", FORECASTERS, ["MSE, one step", "MSE"], (0, ...)),
        *cells("Forecasts of states", FORECASTERS[:3], ["KS"], (0, 1)),
        *cells("Forecasts of states", FORECASTERS[3:], ["KS"], (0, ...)),
        *cells(
            "Forecasts of returns",
            ["vICL", "last reward", "mean reward so far"],
            ["relative error, %"],
            (0, ...),
        ),
    ],
    "kalm": [
        *cells(IMAGINED, ["multiple_rearrangements"], ["legal steps", "states foreseen"], (0, 100)),
        *cells(IMAGINED, ["rephrasing", "novel_objects"], ["legal steps"], (0, 65.762)),
        *cells(IMAGINED, ["rephrasing", "novel_objects"], ["states foreseen"], (34.238, 100)),
    ],
    "rememberer": [
        *cells("Condition", CONTROLS, ["success minus trained"], (-69.295, 69.295)),
        *cells("Condition", [*CONTROLS, "trained"], ["reward"], (None, None)),
        *cells("Condition", CONTROLS, ["reward minus trained"], (None, None)),
    ],
}
"""Version 1 let these intervals leave their range, or gave them no width. `...` is an end that stays."""


@pytest.mark.parametrize("method", stored_v1.METHODS)
def test_a_methods_finished_folder_gives_its_tables_again(llarp, tmp_path, method):
    shutil.copytree(V1 / method, tmp_path / method)
    (tables := tmp_path / method / "tables.json").unlink()
    assert llarp(method, f"config={method}/config.yaml")[0] == 0
    expected = stored_json(f"{method}/tables.json")["tables"]
    for title, row, column, ends in CORRECTED[method]:
        cell = expected[title][row][column]
        corrected = [then if end is ... else end for then, end in zip(cell[1:], ends, strict=True)]
        assert corrected != cell[1:], (title, row, column)
        expected[title][row][column] = [cell[0], *(end and pytest.approx(end, abs=1e-3) for end in corrected)]
    assert json.loads(tables.read_text())["tables"] == expected
    assert metrics(tmp_path / method) == metrics(V1 / method), "no part is done again"


@pytest.mark.usefixtures("as_released")
def test_without_its_config_a_run_is_held_to_its_policys_settings_and_goes_on(llarp, tmp_path, caplog):
    shutil.copytree(V1 / "run", tmp_path / "run")
    shutil.move("run/config.yaml", "mine.yaml")
    code, printed = llarp("train", "config=mine.yaml", "run.dir=run", "policy.head_width=7")
    assert (code, "policy.head_width was" in printed, "taken on trust" in caplog.text) == (2, True, True)
    assert llarp("train", "config=mine.yaml", "run.dir=run")[0] == 0
    assert_follows_the_loss_curve(tmp_path / "run")
