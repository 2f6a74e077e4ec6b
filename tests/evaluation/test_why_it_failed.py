"""An episode's goal, subgoals and plan in words, its frames afterwards, and greedy play."""

import json
import re
from pathlib import Path

import pytest
from helpers import ID, do, episode, node, on, task_of
from tiny import tiny_env, tiny_policy

from language_rearrangement import SPLITS, evaluation_episodes
from language_rearrangement.episodes.json_lines import write_json_lines
from language_rearrangement.goal_text import goal_in_words, subgoals_in_words

EVAL = "eval", "out=out", "count=2", "report_frames=0"


def records():
    return [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("goal", "words"),
    [
        (
            node("AND", on("X", "sofa"), "not_holding()", X="apple"),
            "for some apple: the apple is on the sofa and the hand is empty",
        ),
        (
            node("NAND", on("X", "sink"), quantifier="FORALL", X="apple"),
            "for every apple: it is not so that the apple is on the sink",
        ),
        (
            node("OR", f"opened_fridge({ID['fridge handle']})", node("AND", "holding(X)", X="apple")),
            "the fridge is open or (for some apple: the hand holds the apple)",
        ),
    ],
)
def test_a_goal_in_words(goal, words):
    assert goal_in_words(episode(goal=goal)) == words


def test_subgoals_say_when_they_were_reached_and_no_id_is_left_in_any_splits_goal():
    do(task := task_of(episode()), "nav sink", "nav black table", "pick apple")
    told = subgoals_in_words(task)
    assert [steps for _, steps in told] == [2, 3, None, None]
    assert ("holds the apple" in told[1][0], "the apple is on the sofa" in told[3][0]) == (True, True)
    for split in SPLITS:
        assert not re.search(r"[_\d]", " ".join(map(goal_in_words, evaluation_episodes(split, 5))))


def test_greedy_takes_the_top_choice_and_results_say_which_it_was(llarp):
    tiny_policy(tiny_env()).save_pretrained("tiny")
    for greedy, said in ((True, "Greedy"), (False, "Skills are sampled")):
        assert (
            said in llarp(*EVAL, "policy=tiny", "splits=[context]", f"greedy={greedy}", "gif_episodes=0")[1]
        )
        tops = [[step[0][0] for step in r["choices"]] == r["skills"] for r in records()]
        assert tops == [greedy] * 2

    printed = llarp("play", "policy=tiny", "episode=context/0/1")[1]
    assert re.findall(r"^\d+\. ([\w ]+):", printed, re.M) == records()[1]["skills"]
    assert ("samples its skills" in printed, f"Failed: {records()[1]['cause']}," in printed) == (True, True)


def test_without_the_recipes_a_failure_is_reported_with_no_cause(llarp, monkeypatch):
    monkeypatch.setattr("llarp.config.installed._PACKAGES", ())
    assert llarp(*EVAL, "policy=random", "splits=[context]", "gif_episodes=0")[0] == 0
    assert [(r["success"], r["cause"]) for r in records()] == [(False, "no known cause")] * 2
    assert llarp("report", "out")[0] == 0


def test_play_stops_with_a_verdict_when_the_goal_holds(llarp, monkeypatch):
    write_json_lines([episode()], Path("e.jsonl"))
    typed = iter(["nav black table", "pick apple", "nav sofa", "place sofa"])
    monkeypatch.setattr("builtins.input", lambda *_: next(typed))
    code, printed = llarp("play", "episodes=e.jsonl", "episode=test/0")
    assert (code, "Success, after 4 steps." in printed) == (0, True)


@pytest.mark.parametrize(
    "words",
    [
        ["policy=planner", "splits=[context]", "seed=3", "require_stop=true"],
        ["policy=planner", "episodes=e.jsonl"],
        ["policy=random", "env=BabyAI-GoToObj-v0", "env_kwargs.max_episode_steps=3"],
    ],
)
def test_an_episode_is_drawn_afterwards_as_the_evaluation_drew_it(llarp, words):
    write_json_lines([episode()], Path("e.jsonl"))
    assert llarp(*EVAL, *words, "count=1")[0] == 0
    assert llarp("replay", "out", records()[0]["id"], "out=again.gif")[0] == 0
    assert Path("again.gif").read_bytes() == Path("out/episodes.gif").read_bytes()
    assert "unknown episode" in llarp("replay", "out", "nothing")[1]
    Path("e.jsonl").write_text(Path("e.jsonl").read_text().replace("Bring", "Take"))
    assert llarp("replay", "out", records()[0]["id"])[0] == 2 * ("episodes=e.jsonl" in words)
