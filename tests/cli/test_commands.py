import json
import os
import re
import subprocess
import sys
from pathlib import Path

import processes
import pytest
import safetensors.torch
from tiny import FEATURED
from transformers import T5Config

from llarp import cli
from llarp.cli.dispatch import COMMANDS
from llarp.config import schema
from llarp.config.parsing import train_settings
from llarp.config.presets import DEFAULT, PRESETS

QUICK = "train", "preset=smoke", "run.dir=run", "run.eval_episodes=0"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.slow
def test_the_scripts_train_and_then_evaluate_to_the_same_scores(tmp_path):
    root = Path(__file__).parents[2]
    for script, *words in (
        ["train.py", "preset=smoke", *FEATURED, "precision=fp32"],
        ["eval.py", "policy=runs/smoke", "count=2", "num_envs=3", "precision=fp32"],
    ):
        processes.run(tmp_path, sys.executable, root / script, *words)
    run = tmp_path / "runs/smoke"
    assert {path.name for path in run.glob("[!.]*")} == {
        "config.yaml",
        "metrics.jsonl",
        "checkpoints",
        "policy",
        "eval",
    }
    assert (run / "eval/episodes.gif").exists()
    assert (run / "eval/episodes.jsonl").read_text() == (
        tmp_path / "runs/eval/smoke/episodes.jsonl"
    ).read_text()


def test_a_seed_decides_the_weights(llarp, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert llarp(*QUICK, *FEATURED, f"run.dir={name}", f"run.seed={seed}", "run.total_steps=200")[0] == 0
    a, b, c = ((tmp_path / name / "policy/model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_the_same_command_resumes_from_the_last_checkpoint(llarp, tmp_path):
    llarp(*QUICK, "run.total_steps=560")
    before = metrics(tmp_path / "run")
    assert len(before) == 5
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    code, printed = llarp(*QUICK, "run.total_steps=900")
    assert code == 0
    assert f"from step {before[3]['steps']}" in printed
    after = metrics(tmp_path / "run")
    assert after[:4] == before[:4]
    assert [line["update"] for line in after] == list(range(1, len(after) + 1))
    assert after[-2]["steps"] < 900 <= after[-1]["steps"]
    saved = safetensors.torch.load_file(max((tmp_path / "run/checkpoints").iterdir()))
    assert saved["optimiser/head.critic.bias/step"] == 2 * len(after)

    finished = snapshot(tmp_path / "run")
    assert llarp("train", "config=run/config.yaml")[0] == 0
    assert snapshot(tmp_path / "run") == finished


def test_resuming_with_other_settings_is_refused_and_loses_nothing(llarp, tmp_path):
    llarp(*QUICK, "run.total_steps=100")
    before = snapshot(tmp_path)
    code, printed = llarp(*QUICK, "policy.head=tied")
    assert code == 2
    assert "policy.head was flat and is now tied" in printed
    assert snapshot(tmp_path) == before


def test_a_folder_with_someone_elses_config_is_left_alone(llarp, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert llarp(*QUICK, "run.dir=.")[0] == 2
    assert snapshot(tmp_path) == {tmp_path / "config.yaml": b"mine: 1"}


def test_a_policy_trained_with_the_stop_skill_is_evaluated_with_it(llarp, tmp_path):
    assert llarp(*QUICK, "task.require_stop=true", "run.total_steps=50", "run.eval_episodes=1")[0] == 0
    assert json.loads((tmp_path / "run/eval/results.json").read_text())["require_stop"]
    assert llarp("eval", "policy=run", "require_stop=false")[0] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*QUICK, "ppo.lerning_rate=1"], "Did you mean 'ppo.learning_rate'"),
        ([*QUICK, "seed=1"], "Did you mean 'run.seed'"),
        ([*QUICK, "run.seed=many"], "run.seed cannot be 'many'"),
        ([*QUICK, "run.total_steps=1.5"], "run.total_steps cannot be '1.5'"),
        ([*QUICK, "ppo.gamma=2"], "ppo.gamma must be at most 1"),
        ([*QUICK, "ppo.clip=nan"], "must be a finite number"),
        ([*QUICK, "ppo.num_envs=0"], "must be at least 1"),
        ([*QUICK, "policy.head=flatt"], "Did you mean 'flat'"),
        ([*QUICK, "policy.layers=3"], "the model has 2"),
        ([*QUICK, "policy.vision=resnet81"], "unknown vision model 'resnet81'. Did you mean"),
        ([*QUICK, "policy.vision=resnet18.no_such_tag"], "cannot load the vision model"),
        ([*QUICK, "policy.language=./nowhere/at/all"], "cannot load the language model './nowhere/at/all'"),
        ([*QUICK, "policy.language=random:huge"], "unknown random language model"),
        ([*QUICK, "policy.language=random:1x30x8x4x2"], "must be a multiple"),
        ([*QUICK, "episodes=."], "its other files are for evaluation"),
        ([*QUICK, f"config={os.devnull}"], "holds no settings"),
        ([*QUICK, "device=tpu"], "device must be"),
        ([*QUICK, "config=none.yaml"], "cannot read none.yaml"),
        ([*QUICK, "task.families=[mvoe]"], "Did you mean 'move'"),
        ([*QUICK, "run.start_from=nowhere"], "nowhere holds no saved policy"),
        ([*QUICK, "policy.vision=random:test_resnet:stage9"], "cannot load the vision model"),
        ([*QUICK, "policy.lora_rank=2", "policy.train_language=true"], "Set policy.lora_rank=0"),
        (["eval", "policy=llm", "agent.endpoint=localhost:8000"], "must be a URL"),
        (["eval", "policy=vlm", "agent.model=./nowhere/at/all"], "cannot load the chat model"),
        ([*QUICK, "wandb.project=team/x"], "Give a team as wandb.entity"),
        (["eval", "policy=random", "episodes=~nobody-at-all/x.jsonl"], "cannot read ~nobody-at-all"),
        (["train", "preset=smok"], "Did you mean 'smoke'"),
        (["train", "smoke"], "key=value"),
        (["eval"], "say what to evaluate"),
        (["eval", "policy=planer"], "Did you mean 'planner'"),
        (["eval", "policy=."], "holds no saved policy"),
        (["eval", "policy=random", "splits=[contxt]"], "Did you mean 'context'"),
        (["eval", "policy=random", "episodes=none.pickle"], "none.pickle: it cannot be read"),
        (["eval", "policy=random", "episodes=."], "holds no evaluation files"),
    ],
)
def test_bad_input_gets_exit_code_2_and_its_cause_and_writes_nothing(llarp, tmp_path, words, message):
    code, printed = llarp(*words)
    assert code == 2
    assert message in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_model_that_the_hub_does_not_have_is_named(llarp):
    code, printed = llarp(*QUICK, "policy.language=HuggingFaceTB/SmolLM2-135")
    assert code == 2
    assert "cannot load the language model 'HuggingFaceTB/SmolLM2-135'" in printed


def test_a_model_of_another_architecture_is_refused(llarp, tmp_path):
    T5Config().save_pretrained(tmp_path / "flan")
    assert llarp(*QUICK, "policy.language=flan") == (
        2,
        "llarp train: flan is a t5 model; policy.language needs a decoder-only one.\n",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_words_override_a_file_which_overrides_the_preset(tmp_path, encoding):
    text = "preset: smoke\n\nrun:\n  total_steps: 2e8\n  seed: 4\n  dir: é ${HOME}\nppo.clip: 1e-1\nwandb:\n"
    (tmp_path / "c.yaml").write_text(text, encoding, newline="\r\n")
    settings = train_settings([f"config={tmp_path / 'c.yaml'}", "run.seed=010"])
    assert (settings.run.total_steps, settings.run.seed, settings.run.dir) == (200_000_000, 10, "é ${HOME}")
    assert (settings.ppo.clip, settings.ppo.num_envs) == (0.1, 8)


def test_a_wrong_setting_in_a_file_is_named_with_its_line(llarp, tmp_path):
    (tmp_path / "c.yaml").write_text("run:\n\n  seed: 1\n  total_steps: -5\n")
    assert "c.yaml, line 4: run.total_steps must be at least 1" in llarp("train", "config=c.yaml")[1]


def help_of(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        cli.main(words)
    return capsys.readouterr().out


def listed(text):
    """Each setting of a help, with its default."""
    return dict(re.findall(r"^  ([\w.]+)=(\S*)", text.partition("\noptions:")[2], re.M))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_lists_every_setting_and_so_does_help_but_for_those_of_training(command, capsys):
    defaults = COMMANDS[command].parse([])
    assert listed(help_of(capsys, command, "--help-all")).keys() == schema.values(defaults).keys()
    text = help_of(capsys, command, "--help")
    is_whole = listed(text).keys() == schema.values(defaults).keys()
    assert is_whole == (command not in ("train", "doctor", "bench")) == ("--help-all" not in text)


def test_help_has_a_few_settings_of_training_with_the_values_that_a_run_gets(capsys):
    brief, whole = (listed(help_of(capsys, "train", word)) for word in ("--help", "--help-all"))
    assert 20 <= len(brief) <= 30
    assert {"env", "run.total_steps", "policy.language"} < brief.keys()
    assert brief.items() < whole.items()
    typed = [f"{key}={default}" for key, default in brief.items()]
    assert train_settings(["preset=" + DEFAULT, *typed]) == train_settings([])
    assert brief.keys() | {"what", "out", "repeats"} == listed(help_of(capsys, "bench", "--help")).keys()


def test_help_says_what_each_preset_is_under_the_package_that_has_it(capsys):
    lines = help_of(capsys, "train", "--help").partition("presets:\n")[2].partition("\n\n")[0].splitlines()
    folders_under = {}
    for line in lines:
        if line.startswith("    "):
            name, about = line.split(maxsplit=1)
            assert len(about.split()) > 3
            folders_under[list(folders_under)[-1]].append(PRESETS[name].parent)
        else:
            folders_under[line] = []
    assert sum(map(len, folders_under.values())) == len(PRESETS)
    for title, folders in folders_under.items():
        (folder,) = set(folders)
        assert ("guided" in folder.parts) == ("not LLaRP" in title)


def test_help_names_the_presets_without_importing_torch():
    script = "import sys, llarp.cli as c; sys.modules['torch'] = None; c.main(['train', '--help'])"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert all(preset in printed for preset in PRESETS)
