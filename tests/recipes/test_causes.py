"""Why an episode of the benchmark failed."""

import json

import pytest
from helpers import APPLE_TO_SOFA, ID, SKILL, do, episode, node, on, task_of

from language_rearrangement.episodes.json_lines import write_json_lines
from llarp import evaluate
from llarp.evaluation.causes import cause_of_failure
from llarp.evaluation.progress import progress_of

FETCH = "nav black table", "pick apple"
BOTH = node("AND", on("X", "sofa"), on("Y", "sink"), "not_holding()", X="apple", Y="pear")
DELIVER = *FETCH, "nav sofa", "place sofa"


@pytest.mark.parametrize(
    ("goal", "skills", "cause", "progress"),
    [
        (APPLE_TO_SOFA, [*FETCH, "nav sink", "place sink"], "wrong target", (1, 1, 0)),
        (APPLE_TO_SOFA, ["nav black table", "pick pear"], "wrong object", (1, 0, 0)),
        (APPLE_TO_SOFA, ["nav sink", "pick apple"], "never found", (1, 0, 0)),
        (APPLE_TO_SOFA, [], "never picked", (1, 0, 0)),
        (APPLE_TO_SOFA, FETCH, "never put down", (1, 1, 0)),
        (APPLE_TO_SOFA, ["nav sink", "nav sofa"] * 15 + [*FETCH], "out of time", (1, 1, 0)),
        (BOTH, DELIVER, "left one out", (2, 1, 1)),
        (BOTH, [*DELIVER, "pick apple", "nav sink", "place sink"], "undid a delivery", (2, 1, 1)),
        (
            BOTH,
            [*DELIVER, "nav black table", "pick pear", "nav sofa", "place sofa"],
            "wrong target",
            (2, 2, 1),
        ),
        (node("AND", f"opened_fridge({ID['fridge handle']})"), FETCH, "door left as it was", None),
        (node("AND", f"robot_at({ID['sofa']})"), ["nav sink", "pick cup"], "never arrived", None),
    ],
)
def test_a_failure_gets_a_cause_that_fits_its_task_and_how_far_it_got(goal, skills, cause, progress):
    task = task_of(episode([("apple", "black table"), ("pear", "black table")], goal=goal))
    do(task, *skills, *["close fridge"] * (32 - len(skills)))
    assert cause_of_failure(task.skills, True, task) == cause
    assert progress_of(task) == (
        progress and dict(zip(("objects", "picked", "delivered"), progress, strict=True))
    )


@pytest.mark.parametrize(
    ("skills", "ran_out", "cause"),
    [("ab", False, "ended early"), ("xababab", True, "loop"), ("abcabd", True, "out of time")],
)
def test_in_another_environment_the_skills_alone_tell(skills, ran_out, cause):
    assert cause_of_failure(skills, ran_out, None) == cause


def test_an_evaluation_records_the_cause(llarp, tmp_path):
    def stay(turn):
        return [SKILL["nav sofa"]] * len(turn.previous_skills)

    write_json_lines([episode()], tmp_path / "e.jsonl")
    evaluate(stay, episodes="e.jsonl", out="out", gif_episodes=0, report_frames=0)
    assert json.loads((tmp_path / "out/episodes.jsonl").read_text())["cause"] == "never picked"
