"""The model's reply, and prefills that are kept on the disk."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import metrics, weights
from recipes.tiny_llarp import LLARP
from rich.console import Console
from tiny import SMOKE, as_mapping, newest, saved_llama, tiny_env, tiny_policy
from torch.testing import assert_close

from llarp import Actor, InputError, Policy, train
from llarp.models.backbone import Backbone
from llarp.policy.sequence import Sequence
from llarp.policy.spans import Spans
from llarp.recipes.replier import Lines
from llarp.recipes.reply import HAS_LINE
from llarp.recipes.settings import ReplySettings, TiedRecipeSettings

NAMES = ["sofa", "sink", "apple", "pear", "plum"]
WORDS = ["?", *NAMES, "the", "to", ",", "Bring", "Go", "a", "move", "from"]
SKILLS = [("place", name) for name in NAMES[:2]] + [("pick", name) for name in NAMES[2:]]
TEXTS = [f"move a {one} to the {other}" for one in NAMES for other in NAMES] + ["Go"]
REPLY = ReplySettings(most_lines=3, least_weight=0.015)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLARP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model():
    return saved_llama(Path("model"), WORDS)[0]


def replying(**more):
    settings = {"language": "model", "head": "tied", "step_layers": 1, "replies": True, "reply": REPLY}
    settings |= {"preamble": "Go {arguments of pick} ", "prompt": "{instruction} Bring the"}
    return Policy(replace(SMOKE.policy, **settings | more), SKILLS, precision="fp32")


def read(model, text):
    tokens = [WORDS.index(word) for word in f"Go apple , pear , plum {text}".split()]
    return model(torch.tensor([tokens]), output_hidden_states=True)


def plain_reply(model, instruction):
    """Each line's weight, the logits that named it, its name, and the text so far. All is read anew."""
    text, weight, lines = f"{instruction} Bring the", 1.0, []
    while len(lines) < REPLY.most_lines and weight >= REPLY.least_weight:
        logits = read(model, text).logits[0, -1, 1:6]
        text += f" {NAMES[logits.argmax()]} to the"
        branch = read(model, f"{text.removesuffix('to the')} from the")
        lines.append((weight, logits, int(logits.argmax()), text, branch))
        text += f" {NAMES[read(model, text).logits[0, -1, 1:6].argmax()]}"
        weight *= read(model, text).logits[0, -1].softmax(dim=0)[WORDS.index(",")].item()
        text += " , the"
    return lines


def seen(text, holding=0):
    size = SMOKE.policy.image_size
    return {"image": np.zeros((1, size, size, 3), np.uint8), "instruction": [text], "holding": [holding]}


def test_replies_in_one_batch_equal_a_plain_loop_over_stock_transformers(model):
    lengths = set()
    for text, instruction in zip(TEXTS, replying().language.instructions(TEXTS), strict=True):
        expected, reply = plain_reply(model, text), Lines(**instruction.read_on)
        lengths.add(len(expected))
        assert reply.name_K.tolist() == [name for *_, name, _, _ in expected] + [-1] * (3 - len(expected))
        assert not reply.log_weight_K[len(expected) :].exp().any()
        for line, (weight, _, _, so_far, branch) in enumerate(expected):
            *_, entering, hidden = (layer[0, -1] for layer in read(model, so_far).hidden_states)
            assert reply.log_weight_K[line].exp().item() == pytest.approx(weight, rel=1e-2)
            got = reply.held_entry_KD[line], reply.held_hidden_KD[line], reply.empty_hidden_KD[line]
            assert_close(got, (entering, hidden, branch.hidden_states[-1][0, -1]), atol=1e-3, rtol=1e-3)
    assert lengths == {1, 2, 3}


@torch.no_grad()
def test_an_empty_hand_wants_all_that_the_reply_names_and_a_full_one_goes_by_its_own_line(model):
    policy = replying(tied=TiedRecipeSettings(reply_share=1))
    head = policy.head
    head.by_verb.weight.zero_()
    head.by_verb.bias.view(2, 3)[:, 1] = 50
    prior = read(model, "Bring the").logits[0, -1, 1:6]
    own_lines = 0
    for text in TEXTS:
        lines = plain_reply(model, text)
        wanted = sum(weight * (logits - 0.5 * prior).softmax(dim=0) for weight, logits, *_ in lines)
        wanted += sum(weight * branch.logits[0, -1, 1:6].softmax(dim=0) for weight, *_, branch in lines)
        for held in range(2, 5):
            actor = Actor(policy, 1)
            picks = actor.observe(seen(text), {0: None}).log_probabilities_NA[0, 2:].softmax(dim=0)
            assert_close(picks, wanted[2:] / wanted[2:].sum(), atol=2e-3, rtol=0)

            line = next((line for line in lines if line[2] == held), lines[0])
            own_lines += line is not lines[0]
            stock = read(model, line[3])
            places = actor.observe(seen(text, 1), {0: held}).log_probabilities_NA[0, :2].softmax(dim=0)
            assert_close(places, stock.logits[0, -1, 1:3].softmax(dim=0), atol=2e-3, rtol=0)
            spans = Spans.latest([actor.trajectories[0]])
            entering = policy.enter(torch.zeros(2, 1, 16), Sequence(spans, policy.layout))
            assert_close(entering[1, 0], stock.hidden_states[-2][0, -1], atol=1e-3, rtol=1e-3)

            actor.observe(seen(text), {0: 0})
            assert not newest(actor)[HAS_LINE]
    assert own_lines


def test_lora_moves_the_steps_past_and_leaves_the_reply_to_the_pretrained_model(model):
    adapted = replying(lora_rank=2)
    for weight in adapted.language.lora.weights:
        weight.data.normal_()
    ours, plain = (policy.language.instructions(TEXTS)[7] for policy in (adapted, replying()))
    assert_close(ours.read_on, plain.read_on, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(ours.past_TL2HE, plain.past_TL2HE, atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preamble": "{arguments of pik}"}, "no such verb. Set policy.preamble=null"),
        ({"reply": ReplySettings(held_line=" to the")}, "held_line must hold {argument} once"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        tiny_policy(tiny_env(1), **settings)


@pytest.mark.parametrize("more", [{}, {"policy.lora_rank": 2, "policy.step_layers": None}])
def test_a_run_has_a_ratio_of_one_and_resumes_exactly(more):
    settings = as_mapping(LLARP) | {"precision": "fp32", "run.imitation_steps": 100}
    settings |= more | {"ppo.minibatches": 1, "run.total_steps": 300, "policy.reply.least_weight": 1e-6}
    logged = train(settings | {"run.dir": "whole"}).metrics
    assert max(line["kl"] for line in logged) < 1e-6
    train(settings | {"run.dir": "parts"}, [lambda *_: True])
    train(settings | {"run.dir": "parts"})
    assert weights(Path("parts")) == weights(Path("whole"))
    assert metrics(Path("parts")) == metrics(Path("whole"))


def prepared(monkeypatch, texts=TEXTS, **more):
    """Whether a new policy's layers had to run, and all that it knows of the texts."""
    policy, passes, prefill = replying(**more), [], Backbone.prefill
    with monkeypatch.context() as patch:
        patch.setattr(
            Backbone, "prefill", lambda *given, **named: passes.append(1) or prefill(*given, **named)
        )
        policy.prepare(lambda: texts, Console(quiet=True))
    found = policy.language.instructions(texts)
    return bool(passes), [[one.past_TL2HE, one.hidden_TD, one.entry_D, one.read_on] for one in found]


def test_a_second_policy_takes_the_same_prefills_from_the_disk_and_a_damaged_file_is_made_again(
    model, monkeypatch
):
    first, second = prepared(monkeypatch), prepared(monkeypatch)
    (file,) = Path("cache/prefill").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    third, fourth = prepared(monkeypatch), prepared(monkeypatch)
    assert [computed for computed, _ in (first, second, third, fourth)] == [True, False, True, False]
    for _, again in (second, third, fourth):
        assert_close(again, first[1], atol=0, rtol=0)


def test_nothing_is_taken_from_the_disk_once_a_premise_has_changed(model, monkeypatch):
    prepared(monkeypatch)
    changes = {"step_layers": 2, "layers": 1, "preamble": "Go ", "prompt": "{instruction} the"}
    changes |= {"reply": replace(REPLY, most_lines=2), "pretrained": "embeddings"}
    for key, value in changes.items():
        assert prepared(monkeypatch, **{key: value})[0], key
    model.model.norm.weight.mul_(2)
    model.save_pretrained("model")
    assert prepared(monkeypatch)[0]


def test_the_disk_keeps_the_latest_prefills_within_its_bound_and_may_be_unwritable(model, monkeypatch):
    monkeypatch.setenv("LLARP_PREFILL_CACHE_MB", "1")
    batches = [[f"{text} {'a ' * 100} {name}" for text in TEXTS[:16]] for name in NAMES]
    for batch in batches:
        prepared(monkeypatch, batch)
    assert 0 < sum(file.stat().st_size for file in Path("cache/prefill").iterdir()) <= 1 << 20
    assert [prepared(monkeypatch, batches[index])[0] for index in (-1, 0)] == [False, True]
    Path("file").touch()
    monkeypatch.setenv("LLARP_CACHE", "file")
    assert prepared(monkeypatch)[0]
