"""The guided agent, held to what the core's tests ask of every policy."""

from pathlib import Path

import pairings
import pytest
import torch
from processes import metrics, weights
from references import assert_equals_plain_forward
from tiny import tiny_env, tiny_policy

from language_rearrangement import SKILLS
from llarp import Policy, train
from llarp.config.installed import PolicySettings

TINY = "train", "preset=guided_smoke", "run.dir=run", "run.eval_episodes=0"


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}])
def test_the_cached_path_equals_a_plain_forward_pass_in_outputs_and_gradients(more):
    env = tiny_env(patience=7)
    assert_equals_plain_forward(tiny_policy(env, head="grounded", reader="random:tiny", **more), env)


def test_it_trains_with_every_other_part_or_is_refused_with_the_mend(tmp_path, monkeypatch):
    cases = pairings.sample(pairings.CORE | {"head": ("grounded",)}, {("head", "grounded")})
    reader = "policy.reader=random:tiny"
    pairings.assert_each_trains_as_typed_or_as_its_refusal_says(cases, tmp_path, monkeypatch, reader)


def test_a_run_resumes_exactly(llarp):
    words = [*TINY[1:], "run.total_steps=300"]
    train([*words, "run.dir=whole"])
    train(words, callbacks=[lambda *_: True])
    train(words)
    assert (weights(Path("run")), metrics(Path("run"))) == (weights(Path("whole")), metrics(Path("whole")))


def test_a_reader_that_is_not_there_is_named(llarp, tmp_path):
    code, printed = llarp(*TINY, "policy.reader=./nowhere/at/all")
    assert (code, "give a local copy as policy.reader" in printed, list(tmp_path.iterdir())) == (2, True, [])


def test_training_says_when_it_is_the_guided_agent(llarp):
    said = {
        head: "guided agent" in llarp(*TINY, f"policy.head={head}", f"run.dir={head}", "run.total_steps=1")[1]
        for head in ("grounded", "tied")
    }
    assert said == {"grounded": True, "tied": False}


@pytest.mark.slow
def test_real_embeddings_find_the_names_in_a_sentence():
    policy = Policy(PolicySettings(head="grounded"), [(s.verb, s.argument) for s in SKILLS])
    (instruction,) = policy.language.instructions(["Take my Screwdriver or toy airplane to the left counter"])
    likeness = instruction.by_token["likeness"].max(dim=0).values
    exact = {argument for (_, argument), score in zip(policy.skills, likeness, strict=True) if score > 0.99}
    assert exact == {"toy airplane", "left counter"}


def test_training_further_keeps_what_sight_has_learned(llarp, tmp_path):
    llarp(*TINY, "run.dir=first", "run.total_steps=400")
    llarp(*TINY, "run.start_from=first", "task.families=[go_to]", "run.total_steps=1")
    before, after = (Policy.from_pretrained(tmp_path / name).sight for name in ("first", "run"))
    assert before.examples_O.any()
    assert (after.examples_O >= before.examples_O).all()
    assert torch.equal(after.moments_2C, before.moments_2C)
