"""The rules that hold in ReplicaCAD, tried on the built-in geometry. None of this needs Habitat."""

import math

import pytest
from helpers import ID, do, episode, node, on

from language_rearrangement.catalogue import PLACE
from language_rearrangement.geometry import Pose
from language_rearrangement.goals import ground_predicate, parse_predicate
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.builtin.world import stage

APPLE = "013_apple_:0000"
NEVER = node("OR")
both_rules = pytest.mark.parametrize("as_released", [True, False])


def task_under(as_released, played, gripper=None, **changes):
    staged = stage(played, played.seed)
    geometry = staged.geometry._replace(as_released=as_released, gripper=gripper or staged.geometry.gripper)
    staged = staged._replace(geometry=geometry, use_recorded_subgoals=True, **changes)
    return Task(played, staged, played.seed, TaskOptions())


def holds(task, text):
    return task.rules.holds(task.state, ground_predicate(parse_predicate(text), task.episode.object_index))


def recorded(*subgoals):
    return tuple(tuple(map(parse_predicate, subgoal)) for subgoal in subgoals)


@both_rules
def test_a_drawer_closes_from_its_handle_because_that_counts_as_where_it_was(as_released):
    task = task_under(as_released, episode([("apple", "left drawer")], NEVER))
    (x, _, z), (out_x, out_z) = task.rules.geometry.centres[0], task.rules.geometry.slide
    # ReplicaCAD's navmesh lets the robot stand nearer than the drawer slides out.
    task.state = task.state._replace(pose=Pose(x + 0.3 * out_x, z + 0.3 * out_z, math.atan2(out_z, -out_x)))
    inside = task.state.positions[0]
    do(task, "open left drawer")
    assert math.dist(inside, task.state.positions[0]) == pytest.approx(0.45)
    do(task, "close left drawer")
    assert task.last_valid == as_released


@both_rules
def test_a_held_object_is_on_what_it_is_held_above(as_released):
    played, table = episode(start=[f"holding({APPLE})"], goal=NEVER), PLACE["black table"]
    geometry = stage(played, 0).geometry
    task = task_under(as_released, played, geometry.standing[table].to_local(geometry.boxes[table].centre))
    do(task, "nav black table")
    assert holds(task, on(APPLE, "black table")) == as_released
    do(task, "nav sofa")
    assert not holds(task, on(APPLE, "black table"))


@both_rules
def test_a_placed_object_lands_at_any_height_of_the_shrunken_box(as_released):
    shares = []
    for seed in range(200):
        task = task_under(as_released, episode(start=[f"holding({APPLE})"], seed=seed))
        do(task, "nav sofa", "place sofa")
        box = task.rules.geometry.boxes[PLACE["sofa"]]
        shares.append((task.state.positions[0][1] - box.bottom) / (box.top - box.bottom))
        assert task.success
    assert (min(shares), max(shares)) == pytest.approx((0.1, 0.9) if as_released else (0, 0), abs=0.02)


@both_rules
def test_the_robot_may_start_where_the_goal_holds(as_released):
    played = episode(goal=node("AND", f"robot_at({ID['sofa']})"))
    spots = tuple(stage(played, 0).geometry.standing[PLACE[name]] for name in ("sofa", "fridge"))
    assert task_under(as_released, played, starts=spots).state.pose == spots[not as_released]


@both_rules
def test_repeated_and_already_true_subgoals_stay_in_the_count(as_released):
    at_sink = [f"robot_at({ID['sink']})"]
    played = episode(goal=NEVER, recorded_subgoals=recorded(["not_holding()"], at_sink, at_sink))
    task = task_under(as_released, played, starts=(stage(played, 0).geometry.standing[PLACE["sofa"]],))
    assert len(task.subgoals) == (3 if as_released else 1)
    rewards = [outcome.reward for outcome in do(task, "nav sink", "nav sink")]
    assert rewards == pytest.approx([(10 if as_released else 5) - 0.01, -0.01])


@pytest.mark.parametrize(("distance", "picked"), [(1.4, ["apple", "pear"]), (1.9, ["apple"]), (2.1, [])])
def test_only_a_far_object_is_picked_from_two_metres(distance, picked):
    for category in ("apple", "pear"):
        task = task_under(True, episode([("apple", "sink"), ("pear", "sink")], NEVER), far=frozenset([0]))
        x, _, z = task.state.positions[0]
        task.state = task.state._replace(pose=Pose(x - distance, z, 0))
        do(task, f"pick {category}")
        assert task.last_valid == (category in picked)
