"""Ordinary handling of a run's folder, and of other people's files, loses nothing."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import yaml
from processes import SMOKE, metrics, weights
from tiny import saved_llama

from language_rearrangement import training_episodes
from language_rearrangement.episodes.json_lines import write_json_lines
from llarp import InputError, Policy
from llarp.training.wandb_mirror import _run_id

TRAIN = "train", *SMOKE, "policy.head=flat", "ppo.num_envs=2", "ppo.rollout_steps=4", "run.checkpoint_every=1"
SHORT, LONG = ((*TRAIN, "ppo.anneal=false", f"run.total_steps={steps}") for steps in (16, 40))
EVAL = "eval", "policy=planner", "splits=[train]", "count=1", "report_frames=0"


def files(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def test_copies_of_a_checkpoint_are_neither_resumed_from_nor_deleted(llarp):
    llarp(*LONG, "run.dir=unbroken")
    llarp(*SHORT)
    first = Path("run/checkpoints/update-00000001.safetensors")
    names = "best", "00000002 (copy)", "99999999", "00000000"
    copies = [shutil.copy(first, first.with_name(f"update-{name}.safetensors")) for name in names]
    assert "from step 16." in llarp(*LONG)[1]
    assert weights(Path("run")) == weights(Path("unbroken"))
    assert set(first.parent.iterdir()) == {*copies, *(first.with_stem(f"update-0000000{n}") for n in (4, 5))}


@pytest.mark.parametrize("name", ["results.json", "episodes.jsonl", "report.html", "episodes.gif"])
@pytest.mark.parametrize("after_ours", [False, True])
def test_an_evaluation_replaces_no_one_elses_file(llarp, name, after_ours):
    llarp(*EVAL, "out=out") if after_ours else Path("out").mkdir()
    Path("out", name).write_text('{"splits": ["mine"], "efficiency": 1}')
    before = files(".")
    code, printed = llarp(*EVAL, "out=out")
    assert (code, name in printed, files(".")) == (2, True, before)


def test_only_the_video_that_an_evaluation_wrote_goes_with_it(llarp):
    llarp(*EVAL, "out=out", "video=mp4")
    converted = Path("out/episodes.mp4").read_bytes()
    assert llarp(*EVAL, "out=out")[0] == 0
    assert [path.name for path in Path("out").glob("episodes.[gm]*")] == ["episodes.gif"]
    Path("out/episodes.mp4").write_bytes(converted)
    assert llarp(*EVAL, "out=out")[0] == 0
    assert Path("out/episodes.mp4").read_bytes() == converted


@pytest.mark.parametrize(
    "words",
    [["report", "ours", "out=mine.html"], ["play", "out=mine.gif"], ["bench", "sim", "out=mine.json"]],
)
def test_no_command_writes_over_someone_elses_file(llarp, words):
    llarp(*EVAL, "out=ours", "gif_episodes=0")
    (mine := Path(words[-1].removeprefix("out="))).write_text("{}")
    assert (llarp(*words)[0], mine.read_text()) == (2, "{}")


def test_a_policy_is_not_saved_over_a_model_of_transformers(llarp):
    llarp(*SHORT)
    saved_llama(Path("model"), ["a", "b"])
    before = files("model")
    with pytest.raises(InputError, match="not a policy"):
        Policy.from_pretrained("run").save_pretrained("model")
    assert files("model") == before


@pytest.mark.parametrize("stage", ["report.page.filled", "animation.encoded"])
def test_ctrl_c_while_drawing_keeps_the_earlier_evaluation_whole_or_else_the_new_scores(llarp, stage):
    llarp(*EVAL, "out=out")
    before = files("out")
    with patch(f"llarp.evaluation.{stage}", side_effect=KeyboardInterrupt):
        assert [llarp(*EVAL, "policy=random", f"out={out}")[0] for out in ("out", "new")] == [130, 130]
    assert files("out") == before
    assert json.loads(Path("new/results.json").read_text())["agent"] == "random"


def test_two_policies_of_one_name_get_a_folder_each(llarp):
    llarp(*SHORT, "run.dir=a/run")
    shutil.copytree("a", "b")
    for policy in ("./a/run/policy", "b/run/"):
        llarp(*EVAL, f"policy={policy}", "gif_episodes=0")
    agents = {p.parent.name: json.loads(p.read_text())["agent"] for p in Path("runs/eval").glob("*/*.json")}
    assert agents == {"run": "./a/run/policy", "run-2": "b/run/"}


def test_a_new_folder_is_locked_before_anything_is_read(llarp):
    outcomes = []

    def start_another(*_):
        if not outcomes:
            outcomes.append(None)
            outcomes.append(llarp(*SHORT, "run.seed=1"))

    with patch.object(Policy, "prepare", start_another):
        assert llarp(*SHORT)[0] == 0
    assert (outcomes[1][0], "another process" in outcomes[1][1]) == (2, True)


def test_a_copied_runs_config_goes_on_in_the_copy_as_another_wandb_run(llarp):
    llarp(*SHORT)
    Path("run/wandb").mkdir()
    original_id = _run_id(Path("run"))
    shutil.copytree("run", "copy")
    before = files("run")
    assert llarp("train", "config=copy/config.yaml", "run.total_steps=40")[0] == 0
    assert (files("run"), metrics(Path("copy"))[-1]["steps"]) == (before, 40)
    assert _run_id(Path("copy")) != original_id == _run_id(Path("run").rename("moved"))


@pytest.mark.parametrize("change", ["ppo.learning_rate=1e-5", "run.total_steps=8", "ppo.epochs=3"])
def test_a_second_trial_in_a_finished_runs_folder_is_refused(llarp, change):
    llarp(*SHORT)
    before = files(".")
    code, printed = llarp(*SHORT, change)
    assert (code, "would train nothing" in printed, files(".")) == (2, True, before)
    assert (llarp(*SHORT, "precision=bf16")[0], files(".")) == (0, before)


def test_an_edited_config_is_compared_with_what_the_weights_were_trained_under(llarp):
    llarp(*SHORT)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("reward: paper", "reward: release"))
    assert "task.reward was paper" in llarp("train", f"config={config}", "run.total_steps=40")[1]


def own_tasks():
    text = "families:\n  mine:\n    like: fetch\n    wordings:\n      - Ferry the {object} to the {target}.\n"
    Path("x").write_text(text := text + "training: [mine]\n")
    return (
        "tasks={}x",
        lambda: Path("x").write_text(f"# Mine.\n{text}", "utf-16", newline="\r\n"),
        lambda: Path("x").write_text(text.replace("Ferry", "Haul")),
    )


def own_episodes():
    write_json_lines(training_episodes(4), path := Path("x.jsonl"))
    a, b, c, d = path.read_text().splitlines(keepends=True)
    return (
        "episodes={}x.jsonl",
        lambda: path.write_text(f"{a}\n{b}{c}{d}", "utf-8-sig", newline="\r\n"),
        lambda: path.write_text(a + c + b + d),
    )


@pytest.mark.parametrize("make", [own_tasks, own_episodes])
def test_resuming_compares_what_files_hold_and_not_their_names(llarp, make):
    setting, save_again, change = make()
    assert llarp(*SHORT, setting.format(""))[0] == 0
    save_again()
    assert llarp(*SHORT, setting.format("./"), "run.total_steps=24")[0] == 0
    change()
    code, printed = llarp(*LONG, setting.format("./"))
    assert (code, "holds has changed" in printed) == (2, True)


def test_a_policy_is_refused_if_a_weight_is_not_finite(llarp):
    llarp(*SHORT)
    saved = safetensors.torch.load(weights(Path("run")))
    safetensors.torch.save_file({k: w / 0 for k, w in saved.items()}, "run/policy/model.safetensors")
    assert "not finite" in llarp(*EVAL, "policy=run")[1]


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml"])
@pytest.mark.parametrize("damage", [None, b"", b"\xff\0: [\n"])
def test_checkpoints_go_on_without_the_log_or_the_config(llarp, name, damage):
    llarp(*LONG, "run.dir=unbroken")
    llarp(*SHORT)
    Path("run", name).unlink() if damage is None else Path("run", name).write_bytes(damage)
    assert llarp(*LONG, "run.seed=1")[0] == 2
    assert llarp(*LONG)[0] == 0
    assert weights(Path("run")) == weights(Path("unbroken"))
    assert metrics(Path("run"))[-3:] == metrics(Path("unbroken"))[-3:]
    assert not damage or Path("run", f"{name}.damaged").read_bytes() == damage


def test_a_run_that_saved_nothing_takes_new_settings(llarp):
    with patch("llarp.training.checkpoints.save", side_effect=KeyboardInterrupt):
        assert llarp(*SHORT)[0] == 130
    assert llarp(*SHORT, "policy.head=tied", "run.seed=3")[0] == 0
    assert [line["update"] for line in metrics(Path("run"))] == [1, 2]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["run"]["seed"] == 3


def test_extending_a_run_names_the_rise_in_its_rate_and_sets_its_evaluation_aside(llarp):
    llarp(*TRAIN, "run.total_steps=32")
    llarp(*EVAL, "policy=run", "out=run/eval", "gif_episodes=0")
    printed = llarp(*TRAIN, "run.total_steps=128")[1]
    assert "rises from 0.00025 to 0.00075" in printed
    assert [line["learning_rate"] for line in metrics(Path("run"))[3:5]] == pytest.approx([0.00025, 0.00075])
    assert llarp("report", "run")[0] == 2
    Path("run/eval-32").rename("run/eval")
    assert "Outdated" in llarp("report", "run")[1]


def test_each_trial_of_a_sweep_has_a_folder(llarp, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "s")
    for trial, rate in (("a", 0.001), ("b", 1e-05)):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        assert llarp(*SHORT, "run.dir=null", f"--ppo.learning_rate={rate}")[0] == 0
        assert metrics(Path("runs/sweep-s", trial))[0]["learning_rate"] == rate
