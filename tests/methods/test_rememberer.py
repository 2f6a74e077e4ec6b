import json
import re
import signal
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import SKILL, episode, task_of
from hypothesis import given
from hypothesis import strategies as st
from processes import finish, started

from language_rearrangement import SKILLS
from llarp.methods.frozen import FrozenModel
from llarp.methods.rememberer import agent, prompt
from llarp.methods.rememberer.comparison import with_shuffled_values
from llarp.methods.rememberer.deciders import Scoring, most_encouraged
from llarp.methods.rememberer.memory import Memory, Record, Situation, Step, Store, Value
from llarp.methods.rememberer.settings import CONDITIONS, MemorySettings
from llarp.methods.sentences import Sentences
from llarp.models.loading import load_causal_model

DIRECTIONS = {"x": (1, 0), "y": (0, 1), "mostly x": (0.8, 0.6)}
DIES_IN_ITS_SIXTH_EPISODE = """
import signal, sys, llarp
from llarp.methods.rememberer.memory import Store
write = Store.write
def dying(store, memory, name, *outcome):
    if name == "epoch 0, training/0/7":
        signal.raise_signal(signal.SIGKILL)
    write(store, memory, name, *outcome)
Store.write = dying
llarp.main(sys.argv[1:])
"""


def memory_of(*records, **settings):
    return Memory(MemorySettings(**settings), lambda texts: np.array([DIRECTIONS[t] for t in texts]), records)


def at(facts, task="x", history=()):
    return Situation(task, facts, frozenset(facts), tuple(history))


def record(situation, visits=1, **qs):
    return Record(situation, {skill.replace("_", " "): Value(q, visits) for skill, q in qs.items()})


def qs(memory):
    return {(seen, s): v.q for (_, seen), r in memory.records.items() for s, v in r.values.items()}


@given(st.lists(st.lists(st.integers(-5, 10), min_size=1, max_size=4), min_size=1, max_size=5))
def test_by_default_q_is_the_mean_return(episodes):
    memory = memory_of()
    for rewards in episodes:
        memory.learn([Step(at(str(t)), "go", reward) for t, reward in enumerate(rewards)])
    assert qs(memory)["0", "go"] == pytest.approx(np.mean([sum(rewards) for rewards in episodes]))


def test_the_n_step_target_bootstraps_borrows_and_vanishes_past_the_end():
    known = record(at("a"), visits=3, go=2), record(at("c"), go=8, stay=-4), record(at("de"), go=20)
    memory = memory_of(*known, gamma=0.5, n_steps=2)
    memory.learn([Step(at(facts), "go", reward) for facts, reward in zip("abcd", (1, 2, 4, 8), strict=True)])
    assert qs(memory) == {
        ("a", "go"): 2 + (1 + 2 / 2 + 8 / 4 - 2) / 4,
        ("b", "go"): 2 + 4 / 2 + 20 / 4,
        ("c", "go"): 8 + (4 + 8 / 2 - 8) / 2,
        ("c", "stay"): -4,
        ("d", "go"): 8,
        ("de", "go"): 20,
    }


def test_retrieval_weighs_task_and_facts_equally_and_ties_go_to_visits():
    others = [at("ab", "y"), at("bc", "mostly x"), at("c"), at("a")]
    memory = memory_of(*(record(situation, visits, go=0) for visits, situation in enumerate(others, 1)))
    assert memory.similarities([at("ab")], others)[0] == pytest.approx([0.5, 0.4 + 1 / 6, 0.5, 0.75])
    assert [r.situation.observation for r in memory.nearest(at("ab"), 4)] == ["a", "bc", "c", "ab"]


def test_records_of_little_value_are_recalled_last_if_that_is_asked_for():
    known = record(at("ab"), go=3.9), record(at("a"), go=4, stay=-1), record(at("c"), go=9)
    for least, expected in ((None, ["ab", "a", "c"]), (4, ["a", "c", "ab"])):
        recalled = agent.recalling(memory_of(*known, least_value=least), 3)(at("ab"))
        assert [r.situation.observation for r in recalled] == expected


def test_distinct_examples_are_the_nearest_for_each_skill():
    memory = memory_of(record(at("ab"), go=1), record(at("a"), go=9), record(at("c"), stay=1), distinct=True)
    assert [r.situation.observation for r in memory.recalled(at("ab"), 2)] == ["ab", "c"]


def test_overflow_drops_the_worst_skill_and_the_rarer_of_two_twins_and_the_shortest_history_stays():
    memory = memory_of(record(at("abc"), go=1), record(at("z", "y"), go=1), keys=2, skills=2)
    for history, skill, reward in (("123", "good", 1), ("1", "bad", -1), ("12", "fair", 0)):
        memory.learn([Step(at("ab", history=history), skill, reward)] * 2)
    assert set(qs(memory)) == {("z", "go"), ("ab", "good"), ("ab", "fair")}
    assert memory.records["x", "ab"].situation.history == ("1",)


def test_the_prompt_has_the_closest_example_last_with_its_advice():
    close, far = (
        record(at("a", history="123456"), nav_sofa=5, nav_sink=1, pick_cup=-0.2),
        record(at("b"), pick_cup=0),
    )
    _, first, second, asked = prompt.parts([close, far], at("c", "y"), discouraging=True)
    assert (
        second == "###\nTask: x\nSo far: 2; 3; 4; 5; 6.\na\nEncouraged: nav sofa -> 5.0\n"
        "Discouraged: pick cup -> -0.2\n"
    )
    assert asked == "###\nTask: y\nSo far: nothing.\nc\nEncouraged:"
    assert (
        prompt.parts([], at("c", "y", "12"), True, brief=True)[-1]
        == "###\nSo far: 1; 2.\nTask: y\nEncouraged:"
    )
    assert "Discouraged: pick cup -> 0.0" in first
    assert "Discouraged" not in "".join(prompt.parts([close, far], at("c"), discouraging=False))
    ((stand_in, value),) = prompt.advice(far)[0].items()
    assert (stand_in != "pick cup", 0 <= value <= 0.5) == (True, True)
    ((stand_in, value),) = prompt.advice(record(at("a"), nav_sofa=5))[1].items()
    assert (stand_in != "nav sofa", value) == (True, 0)


def test_shuffling_moves_the_values_and_nothing_else():
    memory = memory_of(*(record(at(str(n)), go=n, stay=-n) for n in range(1, 5)))
    before = qs(memory)
    after = qs(memory_of(*with_shuffled_values(list(memory.records.values()), 0)))
    assert (list(after), sorted(after.values()), qs(memory)) == (
        list(before),
        sorted(before.values()),
        before,
    )
    assert after != before


def test_a_skills_score_is_the_stock_models_mean_log_likelihood_whatever_was_cached():
    model, tokeniser = load_causal_model("random:tiny", torch.float32, "model")
    scoring = Scoring(FrozenModel("random:tiny", "model", "cpu", "fp32"))
    scoring.scores(["rules ", "one example ", "another task"])
    parts, expected = ["rules ", "one example ", "this task"], []
    asked = tokeniser.start + tokeniser.encode("".join(parts))
    for skill in SKILLS:
        name = tokeniser.encode(f"{skill} ->")
        labels = torch.tensor([[-100] * len(asked) + name])
        expected.append(-model(torch.tensor([asked + name]), labels=labels).loss.item())
    assert scoring.scores(parts) == pytest.approx(expected, abs=1e-4)
    rng = np.random.default_rng(0)
    assert scoring.decide([parts], [rng], 0) == [np.argmax(expected)]
    drawn = np.bincount(scoring.decide([parts] * 4000, [rng] * 4000, 0.2), minlength=70) / 4000
    assert drawn == pytest.approx((torch.tensor(expected) / 0.2).softmax(0).numpy(), abs=0.03)


def test_among_offers_a_score_is_the_whole_log_likelihood_and_nothing_else_is_chosen():
    model, tokeniser = load_causal_model("random:tiny", torch.float32, "model")
    scoring, parts = Scoring(FrozenModel("random:tiny", "model", "cpu", "fp32")), ["rules ", "this task"]
    asked, offers, expected = tokeniser.start + tokeniser.encode("".join(parts)), (3, 20, 69), []
    for skill in offers:
        name = tokeniser.encode(f"{SKILLS[skill]} ->")
        labels = torch.tensor([[-100] * len(asked) + name])
        expected.append(-len(name) * model(torch.tensor([asked + name]), labels=labels).loss.item())
    assert scoring.scores(parts, offers)[list(offers)] == pytest.approx(expected, abs=1e-3)
    rng = np.random.default_rng(0)
    assert set(scoring.decide([parts] * 200, [rng] * 200, 100, [offers] * 200)) == set(offers)


def test_the_offers_and_the_stage_follow_a_move():
    moves = iter(["nav black table", "pick apple", "nav sofa", "place sofa"])
    start, near, holding, arrived = (
        step.situation for step in agent.play(task_of(episode()), lambda _: SKILL[next(moves)])
    )

    def besides_walks(situation):
        return {name for skill in situation.offers if not (name := str(SKILLS[skill])).startswith("nav")}

    assert (besides_walks(near), besides_walks(arrived)) == ({"pick apple"}, {"place sofa"})
    assert (SKILL["nav sofa"] in holding.offers, SKILL["nav sofa"] in arrived.offers) == (True, False)
    assert [sorted(s.stage) for s in (start, holding)] == [["hand empty", "start"], ["hand full", "pick"]]
    memory = Memory(MemorySettings(likeness="stage"), lambda texts: np.ones((len(texts), 1)))
    assert memory.similarities([arrived], [start, near, arrived])[0] == pytest.approx([0.5, 0.5 + 1 / 6, 1])


def test_copying_passes_over_a_nearer_record_whose_skill_is_not_on_offer():
    memory = memory_of(record(at("a"), pick_cup=1), record(at("ab"), nav_sofa=1))
    here = at("a")._replace(offers=(SKILL["nav sink"], SKILL["nav sofa"]))
    assert agent.copying(memory)([here], []) == [SKILL["pick cup"]]
    assert agent.copying(memory, offers=True)([here], []) == [SKILL["nav sofa"]]


def test_a_narrow_study_tests_on_other_episodes_of_its_families_and_labels_its_control(llarp, tmp_path):
    words = "families=[move]", "offers=true", "training.planned=3", "run.only=[planner,trained]"
    assert llarp("rememberer", "preset=smoke", "run.dir=run", *words)[0] == 0
    played = list(map(json.loads, (tmp_path / "run/planner/episodes.jsonl").read_text().splitlines()))
    assert {e["family"] for e in played} == {"move"}
    assert not {e["instruction"] for e in played} & {r.situation.task for r in stored(tmp_path / "run")[0]}
    summary = json.loads((tmp_path / "run/planner/results.json").read_text())
    assert (summary["learned_from"], summary["privileged"]) == ("imitation", True)


@pytest.mark.parametrize(
    ("reply", "skill"),
    [
        (" nav sofa -> 1.5, pick cup -> 12\nDiscouraged: nav sink -> 99", "pick cup"),
        ("**Encouraged:** Nav TV stand -> -1; nav the sink -> -0.5", "nav sink"),
        ("open fridge", "open fridge"),
        ("<answer>nav sofa -> 1, pick cup -> 2</answer>", "pick cup"),
        ("1. nav sofa: 0.5\n2. pick cup (value 0.7)\n3. nav sink: 0.6", "pick cup"),
        ("Step 9: nav sofa -> 1\nStep 1: pick cup -> 2", "pick cup"),
        ("Discouraged: nav sink -> 9\nEncouraged: pick cup -> 1", "pick cup"),
        ("Thought: nav sink -> 9, perhaps.\nEncouraged: pick cup -> 1", "pick cup"),
        ('{"discouraged": {"nav sink": 9}, "encouraged": {"nav sofa": 1, "pick cup": 2}}', "pick cup"),
        ('[{"skill": "nav sofa", "value": 1}, {"skill": "pick cup", "value": 2}]', "pick cup"),
        ("Encouraged: fly -> 3, stop -> 2\nDiscouraged: nav sink -> 0", None),
    ],
)
def test_the_highest_valued_encouraged_skill_is_taken(reply, skill):
    found = most_encouraged(reply)
    assert (None if found is None else str(SKILLS[found])) == skill


def stored(folder):
    with closing(Store(folder / "memory.sqlite")) as store:
        return store.read()


def test_every_condition_plays_the_same_episodes_and_the_memory_can_be_inspected(llarp, tmp_path):
    assert llarp("rememberer", "preset=smoke", "run.dir=run")[0] == 0
    played = [
        list(map(json.loads, (tmp_path / f"run/{c}/episodes.jsonl").read_text().splitlines()))
        for c in CONDITIONS
    ]
    assert {tuple(e["id"] for e in episodes) for episodes in played} == {("new_scenes/0/0", "new_scenes/0/1")}
    assert max(e["steps"] for episodes in played for e in episodes) == 5
    summary = json.loads((tmp_path / "run/trained/results.json").read_text())
    assert (summary["privileged"], summary["protocol"]) == (True, "5 steps")
    records, _ = stored(tmp_path / "run")
    task = records[0].situation.task
    code, printed = llarp("rememberer", "inspect", "run.dir=run", f"like={task.upper()}")
    assert f"{sum(r.situation.task == task for r in records)} of {len(records)} records" in printed
    (tmp_path / "run/memory.sqlite").write_text("no database at all")
    code, printed = llarp("rememberer", "inspect", "run.dir=run")
    assert (code, "damaged" in printed) == (2, True)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_memory_of_an_undisturbed_one(llarp, tmp_path):
    words = (
        "rememberer",
        "preset=smoke",
        "training.tasks=10",
        "run.only=nearest",
        "precision=fp32",
        "memory.n_steps=2",
    )
    with started(tmp_path, sys.executable, "-c", DIES_IN_ITS_SIXTH_EPISODE, *words, "run.dir=killed") as job:
        assert finish(job)[0] == -signal.SIGKILL
    assert llarp(*words, "run.dir=whole")[0] == 0
    assert 1 + 5 == len(stored(tmp_path / "killed")[1]) < len(stored(tmp_path / "whole")[1])
    assert llarp(*words, "run.dir=killed")[0] == 0
    assert stored(tmp_path / "killed") == stored(tmp_path / "whole")


def test_an_endpoint_is_obeyed_and_an_unparsable_reply_ends_the_episode(llarp, tmp_path, server):
    server.script = ["Encouraged: nav sofa -> 1, nav sink -> 2"] * 3 + ["I cannot say."]
    words = "training.tasks=0", "run.only=trained", "test.count=1", "agent.model=mine", server.setting
    assert llarp("rememberer", "preset=smoke", "run.dir=run", *words)[0] == 0
    episode = json.loads((tmp_path / "run/trained/episodes.jsonl").read_text())
    assert (episode["skills"], episode["cause"]) == (["nav sink"] * 3, "no plan")
    assert json.loads((tmp_path / "run/trained/results.json").read_text())["chat"] == {
        "requests": 4,
        "unparsable": 1,
    }
    asked = server.requests[-1]["messages"][-1]["content"]
    assert (asked.count("Discouraged"), f"Task: {episode['instruction']}\n" in asked) == (2, True)


def test_the_memory_learns_no_skill_that_the_model_did_not_give(llarp, tmp_path, server):
    words = "rememberer", "preset=smoke", "run.only=nearest", "agent.model=mine", server.setting
    assert llarp(*words, "run.dir=untrained", "training.tasks=0")[0] == 0
    server.script = ["<think>nav sofa -> 1</think>I cannot say."]
    assert llarp(*words, "run.dir=unparsable")[0] == 0
    server.script = ["nav sofa", 500]
    assert llarp(*words, "run.dir=failing", "agent.retries=0")[0] == 1
    records = [stored(tmp_path / name)[0] for name in ("untrained", "unparsable", "failing")]
    assert records[0] == records[1] == records[2]


def test_a_run_credits_the_model_that_answers_and_goes_on_with_no_other(llarp, tmp_path, server):
    def reply_of(model):
        return json.dumps({"model": model, "choices": [{"message": {"content": "nav sofa"}}]}).encode()

    words = (
        "rememberer",
        "preset=smoke",
        "run.dir=run",
        "training.tasks=0",
        "agent.model=mine",
        server.setting,
    )
    server.script = [reply_of("small")]
    assert llarp(*words, "run.only=trained")[0] == 0
    assert json.loads((tmp_path / "run/trained/results.json").read_text())["model"] == "small"
    server.script = [reply_of("large")]
    code, printed = llarp(*words, "run.only=fixed")
    assert (code, "served_model" in printed, (tmp_path / "run/fixed/results.json").exists()) == (
        2,
        True,
        False,
    )


def test_each_condition_asks_with_its_own_examples(llarp, server):
    server.script, asked = ["nav sofa", "pick cup", "nav sink", "nav black table"], {}
    words = "rememberer", "preset=smoke", "training.tasks=6", "test.count=4", "agent.model=mine"
    assert llarp(*words, server.setting, "run.only=nearest")[0] == 0
    for condition in CONDITIONS[:-1]:
        server.requests.clear()
        server.script = ["nav sink"]
        assert llarp(*words, server.setting, f"run.only={condition}")[0] == 0
        asked[condition] = frozenset(request["messages"][-1]["content"] for request in server.requests)
    assert len(set(asked.values())) == len(asked)
    assert len({text.rpartition("###")[0] for text in asked["fixed"]}) == 1
    assert {re.sub("Discouraged.*\n", "", text) for text in asked["trained"]} == asked["no_discouraged"]


@pytest.mark.slow
def test_the_encoder_finds_a_paraphrase_closer_than_a_sentence_with_the_same_words():
    embed = Sentences("sentence-transformers/all-MiniLM-L12-v2")
    one, alike, other = embed(["Shut the fridge.", "Close the refrigerator.", "Shut the laptop."])
    assert 1.001 > one @ one > one @ alike > one @ other
