"""Every preset trains, also without any one of its parts, and parsing goes by the words alone."""

import json
from pathlib import Path

import gymnasium
import pytest
import tasks  # noqa: F401
import timm
import yaml
from tiny_presets import tiny_words

import llarp as package
from llarp.config import schema
from llarp.config.parsing import train_settings
from llarp.config.presets import PRESETS
from llarp.config.settings import TrainSettings
from llarp.models import vc1

OFF = {"step_layers": None, "preamble": None, "start_word": None, "lora_rank": 0, "tune_vision": "frozen"}


@pytest.mark.parametrize(
    ("preset", "env"),
    [*((name, "null") for name in PRESETS), ("any_env", "Robot-v0"), ("any_env", "Doors-v0")],
)
def test_a_preset_trains_with_tiny_models_and_so_it_does_with_any_one_part_turned_off(preset, env, tmp_path):
    words = [f"preset={preset}", *tiny_words(f"preset={preset}", tmp_path), f"env={env}"]

    def saved(name, changes):
        typed = [f"policy.{key}={'null' if x is None else x}" for key, x in changes.items()]
        assert package.train([*words, *typed, f"run.dir={tmp_path / name}"]).metrics[0]["update"] == 1
        return json.loads((tmp_path / name / "policy/config.json").read_text())["settings"]

    whole = saved("whole", {})
    off = OFF | {key: False for key, value in whole.items() if value is True}
    parts = [key for key in off if whole[key] != off[key]]
    assert parts
    for part in parts:
        assert saved(part, {part: off[part]}) == whole | {part: off[part]}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_encoder_exists(preset):
    vision = train_settings([f"preset={preset}"]).policy.vision
    name = vision.removeprefix("timm/").removeprefix("random:").partition(":stage")[0]
    assert name in (*vc1.ARCHITECTURES, "own") or timm.is_model(name)


def values_of(*words):
    return schema.values(train_settings(words))


def test_an_environment_starts_from_any_env_unless_a_preset_is_named_and_null_names_none():
    own = "env=CartPole-v1", "run.dir=run"
    assert values_of(*own) == values_of("preset=any_env", *own) != values_of("preset=null", *own)
    assert values_of("env=CartPole-v1")["run.dir"] == "runs/CartPole-v1"
    plain = schema.values(TrainSettings()) | {"run.dir": "runs/run", "ppo.normalise_returns": False}
    assert values_of("preset=null") == plain


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "word", ["policy.head=words", "policy.vision=own", "policy.core=lstm", "env=Pendulum-v1"]
)
def test_a_word_changes_no_setting_but_its_own(preset, word):
    key, value = word.split("=")
    assert values_of(f"preset={preset}", word) == values_of(f"preset={preset}") | {key: value}


@pytest.mark.parametrize("words", [[], ["preset=smoke"], ["policy.head=words"]], ids=str)
def test_parsing_makes_no_environment(words, monkeypatch):
    made = []
    spec = gymnasium.envs.registration.EnvSpec("Costly-v0", lambda **_: made.append(1))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert (train_settings(["env=Costly-v0", *words]).env, made) == ("Costly-v0", [])


@pytest.mark.parametrize(
    ("env", "words", "expected"),
    [
        ("Dial-v0", [], (2, 0.2)),
        ("Robot-v0", [], (3, 0.3)),
        ("Robot-v0", ["ppo.epochs=5"], (5, 0.3)),
        ("Doors-v0", [], (4, 0.2)),
    ],
)
def test_a_run_gets_a_presets_section_for_its_kind_of_environment_and_saves_it(
    llarp, monkeypatch, env, words, expected
):
    sections = {
        "with_a_camera": {"ppo": {"epochs": 3, "clip": 0.3}},
        "with_texts_as_actions": {"ppo.epochs": 4},
    }
    Path("mine.yaml").write_text(json.dumps({"preset": "smoke", "ppo.epochs": 2} | sections))
    monkeypatch.setitem(PRESETS, "mine", Path("mine.yaml"))
    short = "run.total_steps=1", "run.eval_episodes=0", "ppo.num_envs=2", "ppo.rollout_steps=2"
    assert llarp("train", "preset=mine", f"env={env}", *short, *words)[0] == 0
    saved = yaml.safe_load(Path("runs/mine/config.yaml").read_text())["ppo"]
    assert (saved["epochs"], saved["clip"]) == expected
