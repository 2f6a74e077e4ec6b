import re
import sqlite3

import numpy as np
import pytest
import torch
from families import saved, tiny_model
from huggingface_hub import constants
from rich.console import Console
from tiny import saved_llama
from transformers import AutoTokenizer

from language_rearrangement import SKILLS, InputError
from language_rearrangement.episodes.families import wordings
from llarp.config.parsing import train_settings
from llarp.evaluation.chat import prompts as chat_prompts
from llarp.methods.guided import plan_writer, reader
from llarp.methods.guided.memory import Skills
from llarp.methods.guided.plan_writer import PlanWriter
from llarp.models.identity import Identity, digest_of
from llarp.models.loading import load_causal_model
from llarp.models.preprocessing import LEGACY, LIBRARY

CPU = torch.device("cpu")
BENCHMARK = Skills([(skill.verb, skill.argument) for skill in SKILLS])


@torch.no_grad()
def test_a_plan_holds_the_models_own_likelihoods():
    name = "random:1x32x64x4x2"
    objects, places = ["apple", "pear", "cup"], ["left counter", "left drawer", "left"]
    skills = Skills([*(("pick", o) for o in objects), *((v, p) for v in ("place", "nav") for p in places)])
    model, tokeniser = load_causal_model(name, torch.float32, "policy.reader")

    def likelihoods(instruction, answer, words):
        text = f"{plan_writer.prompt(skills)} {instruction}\nRobot: Bring the {answer}"
        logits = model(torch.tensor([tokeniser.start + tokeniser.encode(text)])).logits[0, -1]
        return logits[[tokeniser.encode(word)[0] for word in words]].softmax(0).numpy()

    prior = np.mean([likelihoods(text, "", objects) for text in plan_writer._NAMING_NOTHING], axis=0)
    instructions = [f"request number {number} {'again ' * number}" for number in range(8)]
    plans = PlanWriter(name, skills, CPU, torch.float32, False).write(instructions)
    for instruction, plan in zip(instructions, plans, strict=True):
        answer, weights = "", prior**-0.75
        for number, move in enumerate(plan, start=1):
            wanted = likelihoods(instruction, answer, objects) * weights
            assert move[:3] == pytest.approx(wanted / wanted.sum(), abs=1e-4)
            weights[wanted.argmax()] = 0
            answer += f"{objects[wanted.argmax()]} to the"
            targets = likelihoods(instruction, f"{answer} left", ["counter", "drawer", "."])
            assert move[3:] == pytest.approx(np.tile(targets, 2), abs=1e-4)
            answer += f" {places[targets.argmax()]}"
            assert number == 3 or (likelihoods(instruction, answer, ",.")[0] >= 0.5) == (number < len(plan))
            answer += ", the "
    assert len({len(plan) for plan in plans}) > 1


@pytest.fixture
def written(monkeypatch, tmp_path):
    """The instructions that have reached a model, with an empty cache to begin with."""
    monkeypatch.setenv("LLARP_CACHE", str(tmp_path))
    seen, write = [], PlanWriter.write
    monkeypatch.setattr(PlanWriter, "write", lambda self, texts: seen.extend(texts) or write(self, texts))
    return seen


def tiny_reader(name="random:tiny"):
    return reader.Reader(name, BENCHMARK, CPU, torch.float32, False, Identity({}, {}))


def test_an_instruction_is_read_once_for_all_runs_with_that_model(written):
    first = tiny_reader()
    first.prepare(["aa", "b", "aa"], Console(quiet=True))
    plans = first.plans(["b", "c", "b"])
    assert all(map(np.array_equal, plans, tiny_reader().plans(["b", "c", "b"])))
    assert written == ["b", "aa", "c"]
    tiny_reader("random:1x32x64x4x2").plans(["b"])
    assert written[3:] == ["b"]


def test_the_store_drops_its_oldest_plans(written, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MOST_PLANS", 2)
    for text in "abcba":
        tiny_reader().plans([text])
    assert written == list("abca")
    assert sqlite3.connect(tmp_path / "plans.sqlite").execute("SELECT count(*) FROM plans").fetchone() == (2,)


def test_a_damaged_store_costs_time_and_a_warning(written, tmp_path, caplog):
    (tmp_path / "plans.sqlite").write_text("not a database, " * 100)
    reading = tiny_reader()
    assert np.array_equal(*reading.plans(["a"]), *reading.plans(["a"]))
    assert (written, "cannot keep the reader's plans" in caplog.text) == (["a"], True)


def test_an_instruction_beyond_the_models_context_is_refused():
    with pytest.raises(InputError, match="at most"):
        tiny_reader().plans(["." * 2000])


def test_prompts_hold_training_wordings_only():
    def matches(sentence, kind):
        forms = (wording for family in wordings()[kind].values() for wording in family)
        return any(
            re.fullmatch(re.sub(r"\\{\w+\\}", r"[\\w ]+", re.escape(form)), sentence) for form in forms
        )

    template = chat_prompts._OURS["rearrangement"].read_text()
    of_words = train_settings(["preset=words"]).policy.preamble
    examples = re.findall(r"(?i)^(?:- )?task: (.+)", template + of_words, re.M)
    assert len(examples) == 5
    for sentence in (*plan_writer._EXAMPLES, *plan_writer._NAMING_NOTHING, *examples):
        assert matches(sentence, "training"), sentence
    prompts = plan_writer.prompt(BENCHMARK) + template + of_words
    assert not [
        text for kind in ("descriptions", "needs") for text in wordings()[kind].values() if text in prompts
    ]


@pytest.mark.slow
def test_the_default_reader_binds_objects_to_targets_and_knows_what_things_are_for():
    writer = PlanWriter(
        train_settings(["preset=guided_cpu"]).policy.reader, BENCHMARK, CPU, torch.float32, False
    )
    two, implied = writer.write(
        [
            "The pear goes on the sink, and the lego on the left counter.",
            "I want to study a novel. Fetch that to the sofa.",
        ]
    )
    named = [{str(SKILLS[s]) for s in np.flatnonzero(move > 0.5) if SKILLS[s].verb != "nav"} for move in two]
    assert sorted(map(sorted, named)) == [["pick lego", "place left counter"], ["pick pear", "place sink"]]
    assert SKILLS[np.argmax(implied[0] * BENCHMARK.of("pick"))].argument == "book"


def test_plans_are_kept_by_the_readers_commit_and_written_by_that_commit(written, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    old = "a" * 40
    new = "b" * 40
    snapshots = tmp_path / "models--lab--tiny/snapshots"
    saved(tiny_model("llama"), snapshots / old)
    saved(tiny_model("mistral"), snapshots / new)
    plans = [
        reader.Reader(
            "lab/tiny", BENCHMARK, CPU, torch.float32, False, Identity({}, {"reader": commit})
        ).plans(["a"])[0]
        for commit in (old, new, old)
    ]
    assert written == ["a", "a"]
    (expected,) = PlanWriter(str(snapshots / old), BENCHMARK, CPU, torch.float32, False).write(["a"])
    assert [np.array_equal(plan, expected) for plan in plans] == [True, False, True]


def test_an_older_policys_reader_keeps_its_start_token_and_its_own_plans(written, tmp_path):
    name = str(tmp_path / "model")
    saved_llama(tmp_path / "model", ["?", "the", "apple", "sofa", "<s>"], bos_token="<s>")

    def reading(preprocessing):
        backbones = Identity({"policy.reader": digest_of(name, "policy.reader", preprocessing)}, {})
        return reader.Reader(name, BENCHMARK, CPU, torch.float32, False, backbones, preprocessing)

    (today,) = reading(LIBRARY).plans(["a"])
    (legacy,) = reading(LEGACY).plans(["a"])
    waiting = reading(LIBRARY)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(name)
    (with_start,) = reading(LIBRARY).plans(["a"])
    assert (np.array_equal(legacy, with_start), np.array_equal(today, with_start)) == (True, False)
    with pytest.raises(InputError, match="have changed since"):
        waiting.plans(["b"])
