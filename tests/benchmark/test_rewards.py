import pytest
from helpers import do, episode, node, on, solve, task_of

SOLUTION = "nav black table", "pick apple", "nav sofa", "place sofa"


def rewards(task, *skills):
    return [outcome.reward for outcome in do(task, *skills)]


@pytest.mark.parametrize(
    ("variant", "expected"), [("paper", [4.99, 4.99, 4.99, 14.99]), ("release", [1.25, 1.25, 1.25, 11.25])]
)
def test_subgoals_and_success_pay(variant, expected):
    assert rewards(task_of(episode(), reward=variant), *SOLUTION) == pytest.approx(expected)


@pytest.mark.parametrize(("variant", "expected"), [("paper", [-0.01, -0.11]), ("release", [0, 0])])
def test_a_step_and_an_invalid_skill_cost(variant, expected):
    assert rewards(task_of(episode(), reward=variant), "nav sink", "place sink") == pytest.approx(expected)


def test_a_subgoal_pays_once():
    paid = rewards(task_of(episode()), "nav black table", "nav sink", "nav black table")
    assert paid == pytest.approx([4.99, -0.01, -0.01])


def test_subgoals_pay_in_any_order():
    goal = node("AND", on("X", "sofa"), on("Y", "sofa"), "not_holding()", X="apple", Y="pear")
    both = episode([("apple", "black table"), ("pear", "sink")], goal)
    pear = "nav sink", "pick pear", "nav sofa", "place sofa"
    for order in (SOLUTION + pear, pear + SOLUTION):
        assert rewards(task_of(both), *order) == pytest.approx([4.99] * 7 + [14.99])


def test_success_terminates_and_the_step_limit_truncates():
    assert [o[1:] for o in do(task_of(episode()), *SOLUTION)] == [(False, False)] * 3 + [(True, False)]
    assert [o[1:] for o in do(task_of(episode()), *["nav sink"] * 32)] == [(False, False)] * 31 + [
        (False, True)
    ]
    assert do(task_of(episode()), *["nav sink"] * 28, *SOLUTION)[-1][1:] == (True, False)


def test_patience_counts_from_the_last_subgoal():
    outcomes = do(task_of(episode(), patience=3), "nav sink", "nav black table", *["nav sink"] * 3)
    assert [outcome.truncated for outcome in outcomes] == [False] * 4 + [True]


def test_the_harder_setting_needs_a_stop_and_forgives_nothing():
    task = task_of(episode(), require_stop=True)
    assert not do(task, *SOLUTION)[-1].terminated
    assert do(task, "stop") == [(pytest.approx(9.99), True, False)]
    for mistake in ("stop", "place sofa"):
        task = task_of(episode(), require_stop=True)
        assert do(task, mistake)[0].terminated
        assert not task.success
    task = task_of(episode(), require_stop=True)
    assert len(solve(task)) == 5
    assert task.success


def test_a_forgiven_mistake_is_an_invalid_skill_and_one_more_ends_the_episode():
    task = task_of(episode(), require_stop=True, forgiven=2)
    assert do(task, "stop", "place sofa") == [(pytest.approx(-0.11), False, False)] * 2
    assert do(task, *SOLUTION, "stop")[-1] == (pytest.approx(9.99), True, False)
    task = task_of(episode(), require_stop=True, forgiven=2)
    assert [o.terminated for o in do(task, "place sofa", "stop", "stop")] == [False, False, True]
    assert not task.success
