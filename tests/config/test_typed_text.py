"""What was typed arrives as it was meant, or is refused."""

import dataclasses
import json
from pathlib import Path

import hypothesis
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from language_rearrangement.episodes.scenes import BUILTIN_SCENES
from language_rearrangement.episodes.task_file import TaskFile
from llarp import InputError
from llarp.config import schema
from llarp.config.parsing import eval_settings, train_settings


def sentences_of(tmp_path, wordings):
    text = f"families:\n  mine:\n    like: open_fridge\n    wordings: {wordings}\n"
    (path := tmp_path / "t.yaml").write_text(text + "splits:\n  own: {families: [mine], seen: true}\n")
    return {e.instruction for e in TaskFile(path).evaluation_episodes("own", 12, 0, BUILTIN_SCENES)}


@pytest.mark.parametrize(
    ("wordings", "message"),
    [
        ("\n      - Order #1 is to open the fridge.", "for a comment"),
        ("\n      - Open fridge # 2", "for a comment"),
        ("\n      - Open the #kitchen fridge", "for a comment"),
        ("[When you have a moment, open the fridge]", "a comma ends the item"),
        ("[Robot, I need the fridge open.]", "a comma ends the item"),
    ],
)
def test_a_wording_that_yaml_cuts_or_splits_is_refused_with_its_line(tmp_path, wordings, message):
    with pytest.raises(InputError, match=rf"line [45]: .*{message}"):
        sentences_of(tmp_path, wordings)


@pytest.mark.parametrize(
    ("wordings", "expected"),
    [
        ("\n      - Open the fridge  # a short one", {"Open the fridge"}),
        ("\n      - 'Order #1: open it, please.' #mine", {"Order #1: open it, please."}),
        ("[Open it., Pull the door!]", {"Open it.", "Pull the door!"}),
        ("[Open the fridge, Pull the door]", {"Open the fridge", "Pull the door"}),
    ],
)
def test_comments_and_lists_that_are_meant_still_work(tmp_path, wordings, expected):
    assert sentences_of(tmp_path, wordings) == expected


def test_a_prompt_that_yaml_cuts_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("policy:\n  prompt: Do {instruction} as task #1\n")
    with pytest.raises(InputError, match=r"line 2: YAML takes '#1'"):
        train_settings([f"config={tmp_path / 'c.yaml'}"])


@hypothesis.settings(max_examples=30)
@given(st.text(st.sampled_from("${}\\?:#'\"[], ab0\né")) | st.sampled_from(["???", "no", "~", "None", "1e3"]))
def test_text_survives_the_command_line_and_the_saved_config(tmp_path_factory, text):
    settings = train_settings([f"policy.preamble={text}"])
    (path := tmp_path_factory.getbasetemp() / "text.yaml").write_text(
        yaml.safe_dump(dataclasses.asdict(settings))
    )
    assert settings.policy.preamble == text == train_settings([f"config={path}"]).policy.preamble


@pytest.mark.parametrize("typed", ["[no,010,${x}]", "no, 010, ${x}", "['no', \"010\", '${x}']"])
def test_a_list_keeps_its_names(typed):
    assert eval_settings([f"splits={typed}"]).splits == ["no", "010", "${x}"]


@pytest.mark.parametrize("typed", ["50.000", "50,000", "1.000.000", "50 000", "1:30", "true"])
def test_a_count_that_could_mean_two_things_is_refused(typed):
    with pytest.raises(InputError, match=r"run\.total_steps cannot be"):
        train_settings([f"run.total_steps={typed}"])


CHOSEN = {
    "ppo.learning_rate": 1e-05,
    "ppo.num_envs": 64.0,
    "ppo.anneal": False,
    "policy.blind": True,
    "policy.step_layers": None,
    "task.pool": None,
    "task.families": ["move", "fetch"],
}
NESTED = {
    section: {key.partition(".")[2]: value for key, value in CHOSEN.items() if key.startswith(section)}
    for section in ("ppo", "policy", "task")
}


@pytest.mark.parametrize(
    "words",
    [
        [f"--{key}={value}" for key, value in CHOSEN.items()],
        [f"--{key}" if value is True else f"--{key}={value}" for key, value in CHOSEN.items()],
        [f"--{key}={value}" for key, value in NESTED.items()],
        [json.dumps(CHOSEN)],
        [json.dumps(NESTED)],
    ],
    ids=["args", "flags", "nested", "json", "nested json"],
)
def test_settings_come_as_a_sweep_agent_writes_them(words):
    values = schema.values(train_settings(words))
    assert {key: values[key] for key in CHOSEN} == CHOSEN


def test_folders_named_after_settings_can_be_reported_on(llarp):
    names = "lr=0.001", "lr=0.01,seed=1"
    for name in names:
        llarp("eval", "policy=random", "splits=train", "count=1", "gif_episodes=0", f"--out={name}")
    assert "the same seed twice" in llarp("report", ",".join(names))[1], "both folders are found"
    code, printed = llarp("report", *names, "out=both.html")
    assert (code, "against lr=0.001" in printed, Path("both.html").exists()) == (0, True, True)
    assert "unknown setting 'ot'" in llarp("report", *names, "ot=x.html")[1]


@dataclasses.dataclass
class Part:
    width: int = schema.setting(1, "", least=1)


@dataclasses.dataclass
class Whole:
    part: Part = schema.section(Part, schema.Role.FIXED)


@dataclasses.dataclass
class RicherPart(Part):
    rate: float = 2


@dataclasses.dataclass
class RicherWhole(Whole):
    part: RicherPart = schema.section(RicherPart, schema.Role.FIXED)


def test_a_subclass_may_give_a_section_more_settings():
    assert repr(schema.build(RicherWhole, {"part.width": "3"}).part) == "RicherPart(width=3, rate=2.0)"
    assert schema.build(RicherWhole, {"part.rate": "0.5"}).part == RicherPart(1, 0.5)
    with pytest.raises(InputError, match="unknown setting"):
        schema.build(Whole, {"part.rate": "0.5"})


def test_keywords_take_truth_values_in_yamls_three_spellings_and_other_words_stay_text():
    given = eval_settings(
        ["env_kwargs={a: FALSE, b: True, c: 'FALSE', d: none, e: '${oc.env:HOME}', f: '???'}"]
    )
    assert given.env_kwargs == {
        "a": False,
        "b": True,
        "c": "FALSE",
        "d": "none",
        "e": "${oc.env:HOME}",
        "f": "???",
    }
