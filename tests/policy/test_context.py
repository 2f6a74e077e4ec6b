"""An episode never runs past the model's context: the oldest steps go first."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from tiny import (
    SMOKE,
    assert_learning_sees_what_acting_saw,
    rollouts,
    saved_llama,
    tiny_env,
    tiny_policy,
    updates,
    whole,
)

from language_rearrangement import InputError
from llarp import Actor, Policy
from llarp.common.interface import Interface
from llarp.envs.protocol import ONE_SKILL
from llarp.models.attention import Attention
from llarp.policy.decoders.settings import WordsSettings

WORDS = ["?", "\n", "go", "north", "south", "red", "blue"]
CONTEXT = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    saved_llama(folder, WORDS, pieces=r"\w+|\S|\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return str(folder)


@pytest.fixture(scope="module")
def reader(model):
    """Its steps have no features, so a decision depends on the sequence alone."""
    settings = dataclasses.replace(SMOKE.policy, language=model, head="words", own_state=False)
    interface = Interface(cameras=0, has_text=True, offers_texts=True)
    return Policy(dataclasses.replace(settings, preamble="red red "), ONE_SKILL, interface=interface)


def last_scores(policy, texts):
    actor = Actor(policy, 1)
    seen = {"image": np.zeros((1, 32, 32, 3), np.uint8), "instruction": ["go"], "holding": [0]}
    for step, text in enumerate(texts):
        shown = seen | {"text": [text], "offered": [["go north", "go south"]]}
        scores, _ = actor.observe(shown, {0: 0 if step else None})
    return scores


def test_a_step_that_would_not_fit_is_decided_as_if_the_episode_had_begun_later(reader):
    # The preamble and the instruction leave 37 tokens. A step takes 8, of which its answer has 3.
    texts = ["red red red", "red blue red", "blue red red", "blue blue red", "red red blue"]
    assert not last_scores(reader, texts[:4]).allclose(last_scores(reader, texts[1:4]))
    torch.testing.assert_close(last_scores(reader, texts), last_scores(reader, texts[2:]))
    assert not last_scores(reader, texts).allclose(last_scores(reader, texts[3:]))


def test_a_step_may_fill_all_the_room_and_no_more(reader):
    longest = "blue " * 32
    torch.testing.assert_close(last_scores(reader, ["red", longest]), last_scores(reader, [longest]))
    with pytest.raises(InputError, match="38 tokens, and the model's context has room for 37"):
        last_scores(reader, ["red", longest + "blue"])


@pytest.mark.parametrize(
    "settings",
    [
        {
            "head": "words",
            "lora_rank": 2,
            "words": WordsSettings(reasoning_tokens=2, reasoning="{reasoning}\n"),
        },
        {"head": "tied", "history": True, "tokens_per_frame": 7, "step_layers": 1},
    ],
)
def test_learning_sees_what_acting_saw_and_neither_passes_the_context(settings, monkeypatch):
    env = tiny_env(2, patience=30)
    monkeypatch.setattr("llarp.models.backbone._context", lambda _: (CONTEXT, False))
    policy = tiny_policy(env, **settings)
    ends, attend = [], Attention.__call__
    monkeypatch.setattr(
        Attention, "__call__", lambda self, *a, **k: ends.append(self.end) or attend(self, *a, **k)
    )
    next_rollout, update = rollouts(env, policy), updates(policy)
    for _ in range(2):
        assert_learning_sees_what_acting_saw(policy, rollout := next_rollout(7))
        update(rollout)
    assert any(trajectory.forgotten for trajectory in whole(rollout).trajectories)
    assert CONTEXT - 10 < max(ends) <= CONTEXT
