"""The words decoder, against a stock model that reads each whole text."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tasks  # noqa: F401
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    SMOKE,
    assert_learning_sees_what_acting_saw,
    rollouts,
    saved_llama,
    tiny_env,
    tiny_policy,
    updates,
)

from llarp import Actor, InputError, Policy
from llarp.common.interface import Interface
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.protocol import ONE_SKILL
from llarp.policy.decoders.settings import WordsSettings
from llarp.policy.spans import Spans
from llarp.policy.spelling import Spellings

WORDS = ["?", "\n", "-", "go", "the", "to", "red", "blue", "door", "key", "take", "Thought", ":", "Action"]
NAMES = ["go red door", "go red", "go blue door", "take key", "take red key"]
SKILLS = [tuple(name.split(" ", 1)) for name in NAMES]
BLACK = np.zeros((1, 32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model, _ = saved_llama(folder, WORDS, pieces=r"\w+|\S|\n")

    def policy(skills=SKILLS, interface=None, **words):
        own = {"language": str(folder), "head": "words", "start_word": "-", "words": WordsSettings(**words)}
        return Policy(dataclasses.replace(SMOKE.policy, **own), skills, interface=interface)

    return model, policy


def tokens(text):
    return [WORDS.index(word) for word in text.replace("\n", " \n ").split(" ") if word]


def next_logits(model, before):
    return model(torch.tensor([before])).logits[0, -1]


def spelled_by_hand(model, before, names, temperature=1, cost=lambda _read, _spellings: 0):
    """Token by token, with a softmax over the tokens that go on to spell some name.

    `cost` is taken off a token's logit. It gets what has been read, and the spellings that go on with it.
    """
    spellings = [tokens(f"{name}\n") for name in names]
    totals = []
    for spelling in spellings:
        total = torch.zeros(())
        for depth, token in enumerate(spelling):
            read = before + spelling[:depth]
            left = [other for other in spellings if other[:depth] == spelling[:depth]]
            allowed = sorted({other[depth] for other in left})
            logits = next_logits(model, read) / temperature
            for each in allowed:
                logits[each] -= cost(read, [other for other in left if other[depth] == each])
            total += logits[token] - logits[allowed].logsumexp(dim=0)
        totals.append(total)
    return torch.stack(totals)


def seen(rows=1, **more):
    return {
        "image": BLACK.repeat(rows, 0),
        "instruction": ["go to the key"] * rows,
        "holding": [0] * rows,
        **more,
    }


def test_a_temperature_divides_the_logits_at_every_fork(llama):
    model, policy = llama
    scores = Actor(policy(temperature=5), 1).observe(seen(), {0: None}).log_probabilities_NA[0]
    torch.testing.assert_close(scores, spelled_by_hand(model, tokens("go to the key -"), NAMES, 5))


@torch.no_grad()
@pytest.mark.parametrize("learned", [0, 0.5])
def test_the_copy_bonus_and_its_gate_count_against_each_word_that_the_rows_instruction_lacks(llama, learned):
    model, policy = llama
    copying, gate_D = policy(copy_bonus=1.5, temperature=2), torch.linspace(-learned, learned, 16)
    copying.head.copy.weight.add_(gate_D)

    def cost(instruction, read, spellings):
        hidden_D = model.model(torch.tensor([read])).last_hidden_state[0, -1]
        gate = 1.5 + gate_D @ (hidden_D - hidden_D.mean()) / hidden_D.std(correction=0)
        # A skill's verb and its line's end never count.
        lacking = ([token for token in its[1:-1] if token not in tokens(instruction)] for its in spellings)
        return gate * min(map(len, lacking))

    instructions = ["go to the key", "the blue door"]
    scores = Actor(copying, 2).observe(seen(2, instruction=instructions), {0: None, 1: None})[0]
    for row, text in enumerate(instructions):
        expected = spelled_by_hand(model, tokens(f"{text} -"), NAMES, 2, partial(cost, text))
        torch.testing.assert_close(scores[row], expected, atol=1e-4, rtol=1e-4)
        assert not expected.allclose(spelled_by_hand(model, tokens(f"{text} -"), NAMES, 2), atol=0.01)


def test_scores_are_those_of_the_masked_model_and_the_taken_words_stay_in_the_sequence(llama):
    model, policy = llama
    actor = Actor(policy(), 1)
    first = actor.observe(seen(), {0: None})
    torch.testing.assert_close(first[0][0], spelled_by_hand(model, tokens("go to the key -"), NAMES))

    for uniform, taken in ((0.1, 4), (0.7, 1)):
        # What it has spelled is overruled.
        actor = Actor(actor.policy, 1)
        actor.draw([0], actor.observe(seen(), {0: None}, scores=False), np.array([[uniform]]))
        second = actor.observe(seen(action_mask=np.array([[0, 1, 1, 0, 1]])), {0: taken})
        before = tokens(f"go to the key - {NAMES[taken]}\n-")
        expected = spelled_by_hand(model, before, [NAMES[1], NAMES[2], NAMES[4]])
        torch.testing.assert_close(second[0][0, [1, 2, 4]], expected)
        assert second[0][0, [0, 3]].isneginf().all()


def test_draws_follow_the_scores_and_cost_only_the_tokens_before_their_last_fork(llama):
    actor = Actor(llama[1](), 2000)
    exact_A = Actor(actor.policy, 1).observe(seen(), {0: None})[0][0]
    valued = actor.observe(seen(2000), dict.fromkeys(range(2000)), scores=False)
    lengths = actor._cache.lengths.copy()
    skills, spelled = actor.draw(range(2000), valued, np.random.default_rng(0).random((2000, 1)))
    torch.testing.assert_close(spelled.log_probability(skills), exact_A[skills])
    torch.testing.assert_close(skills.bincount(minlength=5) / 2000, exact_A.exp(), atol=0.035, rtol=0)
    torch.testing.assert_close(spelled[0].exp().sum(dim=1), torch.ones(2000))
    entropy = -(exact_A.exp() * exact_A).sum().item()
    assert spelled.entropy().mean().item() == pytest.approx(entropy, abs=0.05)
    assert (actor._cache.lengths - lengths).tolist() == [[2, 2, 1, 1, 1][skill] for skill in skills.tolist()]


def test_the_divergence_along_drawn_skills_is_on_average_that_of_all_skills(llama):
    policy = llama[1]()
    actor = Actor(policy, 2000)
    valued = actor.observe(seen(2000), dict.fromkeys(range(2000)), scores=False)
    skills, _ = actor.draw(range(2000), valued, np.random.default_rng(0).random((2000, 1)))
    actor.take(dict(enumerate(skills.tolist())))
    spans = Spans.latest(list(actor.trajectories.values()))
    drawn, exact = [], []
    for gain in (0, 3):
        policy.gain_D.data.fill_(gain)
        drawn.append(policy(spans).distribution)
        exact.append(Actor(policy, 1).observe(seen(), {0: None})[0][0])
    expected = (exact[0].exp() * (exact[0] - exact[1])).sum().item()
    assert drawn[0].divergence(drawn[1]).mean().item() == pytest.approx(expected, rel=0.1)


def test_each_row_scores_its_own_offered_texts_and_their_beginnings_are_computed_once(llama, monkeypatch):
    model, policy = llama
    actor = Actor(policy(ONE_SKILL, Interface(cameras=0, has_text=True, offers_texts=True)), 3)
    backbone = actor.policy.language.backbone
    branch, sizes = backbone.branch, []
    monkeypatch.setattr(backbone, "branch", lambda *given: sizes.append(given[3]) or branch(*given))
    offered = [NAMES[:3], ["take key"], NAMES[1:]]
    texts = ["red door", "key", "the blue door"]
    scores = actor.observe(seen(3, text=texts, offered=offered), dict.fromkeys(range(3)))[0]
    for row, names in enumerate(offered):
        expected = spelled_by_hand(model, tokens(f"go to the key {texts[row]}\n-"), names)
        torch.testing.assert_close(scores[row, : len(names)], expected)
        assert scores[row, len(names) :].isneginf().all()
    # "go" and "go red"; "go" and "take".
    assert sizes == [[2, 2]]


def test_a_tree_that_is_scored_in_parts_gives_the_same_scores(llama, monkeypatch):
    model, policy = llama
    monkeypatch.setattr("llarp.policy.speller._FORKS_AT_ONCE", 1)
    actor = Actor(policy(ONE_SKILL, Interface(cameras=0, offers_texts=True)), 2)
    offered = [NAMES[:2], NAMES]
    scores = actor.observe(seen(2, offered=offered), dict.fromkeys(range(2)))[0]
    for row, names in enumerate(offered):
        expected = spelled_by_hand(model, tokens("go to the key -"), names)
        torch.testing.assert_close(scores[row, : len(names)], expected)


def test_reasoning_is_free_ends_at_a_line_break_and_counts_by_its_weight(llama):
    model, policy = llama
    actor = Actor(policy(reasoning_tokens=3, reasoning_weight=0.25), 400)
    valued = actor.observe(seen(400), dict.fromkeys(range(400)), scores=False)
    skills, spelled = actor.draw(range(400), valued, np.random.default_rng(1).random((400, 1)))
    thoughts = [actor.trajectories[row].lines[0].reasoning for row in range(400)]
    assert {len(thought) for thought in thoughts} == {1, 2, 3}
    for row, thought in {len(its): (row, its) for row, its in enumerate(thoughts)}.values():
        before = tokens("go to the key - Thought :")
        free = sum(next_logits(model, before + thought[:n]).log_softmax(0)[t] for n, t in enumerate(thought))
        line = [token for token in thought if token != WORDS.index("\n")]
        skill = spelled_by_hand(model, before + line + tokens("\nAction :"), NAMES)[skills[row]]
        assert spelled.log_probability(skills)[row].item() == pytest.approx(
            (skill + 0.25 * free).item(), abs=1e-4
        )


@pytest.mark.parametrize(("reasoning", "copy_bonus"), [(0, None), (2, None), (0, 2), (2, 2)])
@pytest.mark.parametrize("offers_texts", [False, True])
def test_the_ratio_is_one_across_updates_resets_and_forgetting(reasoning, copy_bonus, offers_texts):
    env = GymnasiumBatch("Doors-v0", 3, image_size=32) if offers_texts else tiny_env(3, patience=7)
    words = WordsSettings(
        reasoning_tokens=reasoning, reasoning=" think{reasoning} act", copy_bonus=copy_bonus
    )
    policy = tiny_policy(env, head="words", lora_rank=2, memory_steps=4, preamble="Do it.", words=words)
    next_rollout, update = rollouts(env, policy), updates(policy)
    for _ in range(3):
        assert_learning_sees_what_acting_saw(policy, rollout := next_rollout(5))
        update(rollout)


SPELLED = st.lists(
    st.lists(st.integers(1, 3), max_size=4).map(lambda its: (*its, 0)), min_size=1, unique=True
)


@given(SPELLED, st.integers(0, 3))
def test_there_is_one_fork_wherever_allowed_skills_go_on_differently(allowed, forbidden):
    spelled = [*allowed[:forbidden], None, *allowed[forbidden:]]
    spellings = Spellings(list(map(str, spelled)), spelled)
    following = {
        its[:n]: {other[n] for other in allowed if other[:n] == its[:n]}
        for its in allowed
        for n in range(len(its))
    }
    expected = [(beginning, tokens) for beginning, tokens in following.items() if len(tokens) > 1]
    expected.sort(key=lambda fork: len(fork[0]))
    assert [(fork.beginning, set(fork.tokens)) for fork in spellings.forks] == expected
    assert spellings.forks_of(spelled.index(None)) == []


@given(SPELLED)
def test_the_forks_on_a_skills_way_leave_that_skill_alone(spelled):
    spellings = Spellings(list(map(str, spelled)), spelled)
    for skill in range(len(spelled)):
        left = set(range(len(spelled)))
        for fork in spellings.forks_of(skill):
            assert fork.tokens[fork.branch_of(skill)] == spelled[skill][len(fork.beginning)]
            left &= set(fork.skill_S[fork.branch_S == fork.branch_of(skill)])
        assert left == {skill}


def test_skills_that_the_tokenizer_cannot_tell_apart_are_refused(llama):
    with pytest.raises(InputError, match="cannot tell 'take cup' from 'take hat'"):
        llama[1]([("take", "cup"), ("take", "hat")])


def test_an_evaluations_record_has_the_reasoning(llarp):
    short = "run.total_steps=1", "ppo.num_envs=2", "ppo.rollout_steps=2", "run.eval_episodes=0"
    assert (
        llarp("train", "preset=smoke", "policy.head=words", "policy.words.reasoning_tokens=2", *short)[0] == 0
    )
    for greedy in (True, False):
        chosen = "splits=[train]", "count=1", "gif_episodes=0", "report_frames=0", f"greedy={greedy}"
        assert llarp("eval", "policy=runs/smoke", "out=out", *chosen)[0] == 0
        record = json.loads(Path("out/episodes.jsonl").read_text())
        assert [len(step["reasoning"].split()) for step in record["remarks"]] == [2] * record["steps"]


def test_training_is_refused_if_only_the_critic_could_learn(llarp):
    words = "preset=smoke", "env=Doors-v0", "policy.own_state=false", "run.eval_episodes=0"
    short = "run.total_steps=1", "ppo.num_envs=2", "ppo.rollout_steps=2"
    code, printed = llarp("train", *words, *short)
    assert (code, Path("runs/smoke").exists()) == (2, False)
    assert llarp("train", *words, *short, printed.split()[-1])[0] == 0
