"""Parts of one's own, named on the command line, with settings of their own."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from processes import metrics

from llarp import InputError, Policy, register_decoder, setting
from llarp.config.parsing import train_settings

MODULE = """
import dataclasses, pathlib, torch, llarp

pathlib.Path("imported").touch()


class Eye(torch.nn.Module):
    @dataclasses.dataclass
    class Settings:
        width: int = llarp.setting(3, "hidden width", least=1)

    def __init__(self, policy, settings):
        super().__init__()
        self.narrow = torch.nn.Linear(policy.vision.shape[-1], settings.width)
        self.wide = torch.nn.Linear(settings.width, policy.language.width)

    def forward(self, features):
        return self.wide(self.narrow(features.mean(dim=1, keepdim=True)))


class Stubborn(torch.nn.Module):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        skills: list[int] = dataclasses.field(default_factory=lambda: [0, 1])
        label: str = "none given"

    def __init__(self, policy, settings):
        super().__init__()
        self.layer = torch.nn.Linear(policy.language.width, len(policy.skills))
        self.allowed = settings.skills

    def forward(self, hidden, tokens, spans):
        outputs = self.layer(hidden)
        mask = torch.full_like(outputs, -torch.inf)
        mask[:, self.allowed] = 0
        return llarp.Decision((0 * outputs + mask).log_softmax(dim=1), outputs[:, 0])


class Tax(llarp.Extension):
    @dataclasses.dataclass
    class Settings:
        rate: float = 1.0

    def __init__(self, policy, settings):
        super().__init__()
        self.rate = settings.rate

    def losses(self, spans, decision):
        return {"tax": self.rate + 0 * decision.values_N}


class Noting(llarp.PPO):
    @dataclasses.dataclass
    class Settings:
        note: int = 1

    def __init__(self, policy, ppo, ranks, settings):
        super().__init__(policy, ppo, ranks)
        self.note = settings.note

    def update(self, *arguments):
        return super().update(*arguments) | {"note": self.note}


llarp.register_reward("seven", lambda **_: 7.0)
llarp.register_decoder("stubborn_by_name", Stubborn)
"""
TRAIN = "train", "preset=smoke", "run.dir=run", "run.eval_episodes=0", "ppo.num_envs=2", "run.total_steps=1"
EVAL = "eval", "policy=run", "splits=[train]", "count=1", "gif_episodes=0", "report_frames=0", "out=out"
PARTS = "policy.adapter=mine:Eye", "policy.head=mine:Stubborn", "policy.extensions=[mine:Tax]"


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MODULE)
    yield
    sys.modules.pop("mine", None)


def as_a_new_process():
    del sys.modules["mine"]
    Path("imported").unlink()


def test_each_kind_of_part_gets_its_own_settings_which_are_saved_and_kept_on_resuming(llarp):
    own = "--policy.adapter_settings.width=5", "--policy.head_settings={'skills': [4, 5, 6]}"
    own += "policy.extension_settings.Tax.rate=0.25", "algorithm=mine:Noting", "algorithm_settings.note=9"
    assert llarp(*TRAIN, *PARTS, *own)[0] == 0
    (first,) = metrics(Path("run"))
    assert (first["tax"], first["note"], first["entropy"]) == pytest.approx((0.25, 9, 1.0986), abs=1e-3)
    assert safetensors.torch.load_file("run/policy/model.safetensors")["adapter.narrow.bias"].shape == (5,)
    saved = json.loads(Path("run/policy/config.json").read_text())["settings"]
    assert saved["head_settings"] == {"skills": [4, 5, 6], "label": "none given"}
    assert saved["extension_settings"] == {"Tax": {"rate": 0.25}}

    as_a_new_process()
    code, printed = llarp("train", "config=run/config.yaml", "run.total_steps=40")
    assert (code, printed.count(" was "), metrics(Path("run"))[-1]["note"]) == (0, 1, 9)
    code, printed = llarp("train", "config=run/config.yaml", "policy.head_settings.skills=1")
    assert (code, "policy.head_settings was" in printed) == (2, True)


def test_a_saved_policy_says_what_to_import_and_imports_nothing_unasked(llarp):
    llarp(*TRAIN, *PARTS, "policy.head_settings.skills=7")
    as_a_new_process()
    for words in (EVAL, ("play", "policy=run", "Go."), (*TRAIN, "run.dir=more", "run.start_from=run")):
        code, printed = llarp(*words)
        assert (code, "add imports=mine" in printed) == (2, True)
    with pytest.raises(InputError, match="`import mine`"):
        Policy.from_pretrained("run")
    assert not Path("imported").exists()

    assert llarp(*EVAL, "imports=mine")[0] == 0
    assert len(set(json.loads(Path("out/episodes.jsonl").read_text())["skills"])) == 1


@pytest.mark.parametrize("head", ["os:system", "builtins:print", "json:JSONDecoder", "torch.nn:Identity"])
def test_a_saved_policy_cannot_name_what_is_no_part(llarp, head):
    llarp(*TRAIN)
    config = json.loads(Path("run/policy/config.json").read_text())
    config["settings"]["head"] = head
    Path("run/policy/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="nor has a subclass of Module"):
        Policy.from_pretrained("run")


def test_a_module_may_register_what_the_settings_name():
    assert train_settings(["policy.head=mine:stubborn_by_name"]).policy.head_settings["skills"] == [0, 1]
    assert train_settings(["task.reward=seven", "imports=mine"]).task.reward == "seven"


@pytest.mark.parametrize("label", ["010", "1.10", "no", "${oc.env:HOME}", "???", "[a, b]"])
def test_a_plug_ins_text_stays_as_it_was_typed(label):
    settings = train_settings(["policy.head=mine:Stubborn", f"policy.head_settings.label={label}"])
    assert settings.policy.head_settings["label"] == label


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["policy.head=nowhere:Head"], "cannot import nowhere"),
        (["policy.head=mine:Stubbon"], "mine neither registers Stubbon"),
        (["algorithm=mine:Eye"], "nor has a subclass of PPO"),
        (["policy.head=Stubborn"], "One of your own is MODULE:NAME"),
        (["imports=mine.py"], "cannot import mine.py"),
        (["policy.head_settings.label=x"], "flat has none"),
        ([*PARTS, "policy.head_settings.lable=x"], "Did you mean 'policy.head_settings.label'"),
        ([*PARTS, "policy.adapter_settings.width=0"], "policy.adapter_settings.width must be at least 1"),
        ([*PARTS, "policy.extension_settings.Tax.rate=much"], "policy.extension_settings.Tax.rate cannot be"),
        ([*PARTS, "policy.extension_settings.Tux.rate=1"], "Did you mean 'Tax'"),
        ([*PARTS, "policy.tokens_per_frame=2"], "policy.adapter must give"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_by_cause(llarp, words, message):
    code, printed = llarp(*TRAIN, *words)
    assert (code, message in printed, Path("run").exists()) == (2, True, False), printed


class Varied(torch.nn.Module):
    @dataclasses.dataclass(slots=True)
    class Settings:
        doubled: int = 1
        flag: bool = False
        note: str | None = "Cost ${price}"
        betas: tuple[float, float] = (0.5, 0.5)
        sizes: None | list[int] = setting(None, "", least=1)  # noqa: RUF036
        either: int | float = 1
        half: float = dataclasses.field(init=False)

        def __post_init__(self):
            if self.doubled < 0:
                raise ValueError("it is negative.")
            self.half = self.doubled / 2
            self.doubled *= 2

    def __init__(self, policy, settings):
        super().__init__()
        self.settings = settings


def varied(*words):
    register_decoder("varied", Varied)
    return train_settings(["preset=smoke", "policy.head=varied", *words]).policy


def test_any_ordinary_dataclass_gets_its_values_once_however_often_it_is_saved():
    own = "doubled=3", "flag", "betas=0.8,0.9", "sizes=[1e3,2]", "either=0.5"
    settings = varied(*(f"--policy.head_settings.{word}" for word in own))
    Policy(settings, [("go", "")]).save_pretrained("saved")
    got = dataclasses.astuple(Policy.from_pretrained("saved").head.settings)
    assert got == (6, True, "Cost ${price}", (0.8, 0.9), [1000, 2], 0.5, 1.5)
    assert varied("--policy.head_settings={'note': None}").head_settings["note"] is None


@pytest.mark.parametrize(
    ("word", "message"), [("doubled=-1", "it is negative"), ("sizes=[2,0]", "at least 1")]
)
def test_a_plug_ins_own_checks_and_the_bounds_of_its_lists_hold(word, message):
    with pytest.raises(InputError, match=message):
        varied(f"policy.head_settings.{word}")


def test_a_run_with_a_chosen_adapter_is_not_taken_for_the_default_one(llarp):
    llarp(*TRAIN, "policy.adapter=none")
    code, printed = llarp(*TRAIN, "run.total_steps=99")
    assert (code, "policy.adapter was none and is now mlp" in printed) == (2, True)
