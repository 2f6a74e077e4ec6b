"""Small scenes and files that tests share."""

import dataclasses
import pickle
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import numpy as np

from language_rearrangement import SKILLS, Episode
from language_rearrangement.apartments.floor import geometry_of
from language_rearrangement.apartments.layouts import apartment_named
from language_rearrangement.catalogue import ASSETS, PLACE, PLACE_IDS
from language_rearrangement.episodes.record import PlacedObject
from language_rearrangement.goals import goal_tree, parse_goal, parse_predicate
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.builtin.world import stage

SKILL = {str(skill): index for index, skill in enumerate(SKILLS)} | {"stop": 70}
ID = {name: PLACE_IDS[place] for name, place in PLACE.items()}


def node(connective, *terms, quantifier=None, **variables):
    inputs = [{"name": name, "expr_type": category} for name, category in variables.items()]
    tree = {"expr_type": connective, "sub_exprs": list(terms)}
    return tree | {"quantifier": quantifier or "EXISTS", "inputs": inputs} if variables else tree


def on(variable, receptacle):
    return f"on_top({variable}, {ID[receptacle]})"


APPLE_TO_SOFA = node("AND", on("X", "sofa"), "not_holding()", X="apple")


def episode(objects=(("apple", "black table"),), goal=APPLE_TO_SOFA, start=(), **fields):
    """Each (category, receptacle) stands at that receptacle's centre."""
    apartment = apartment_named("loft-00")
    boxes = geometry_of(apartment).boxes
    placed = tuple(
        PlacedObject(ASSETS[category][0], PLACE[name], boxes[PLACE[name]].floor_point(0, 0), (0, 0, 0, 1))
        for category, name in objects
    )
    made = Episode(
        id="test/0",
        split="test",
        family="test",
        instruction="Bring the apple to the sofa.",
        scene="loft-00",
        apartment=apartment,
        objects=placed,
        goal=parse_goal(goal),
        start=tuple(map(parse_predicate, start)),
    )
    return dataclasses.replace(made, **fields)


def task_of(played, **options):
    return Task(played, stage(played, played.seed), played.seed, TaskOptions(**options))


def do(task, *skills):
    return [task.step(SKILL[skill]) for skill in skills]


def solve(task):
    """Follow the planner to the episode's end, and return the outcomes."""
    outcomes = [task.step(task.planner_skill())]
    while not (outcomes[-1].terminated or outcomes[-1].truncated):
        outcomes.append(task.step(task.planner_skill()))
    return outcomes


def official_content(episodes):
    """What an official file with these episodes would hold."""
    names, transforms, entries = {}, [], []

    def name(text):
        return names.setdefault(text, len(names))

    for number, source in enumerate(episodes):
        rigid, receptacles = [], []
        for placed, instance in zip(source.objects, source.object_index, strict=True):
            angle = 2 * np.arctan2(placed.rotation[1], placed.rotation[3])
            matrix = np.eye(4)
            matrix[[0, 0, 2, 2], [0, 2, 0, 2]] = np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)
            matrix[:3, 3] = placed.position
            rigid.append((name(f"{placed.asset}.object_config.json"), len(transforms)))
            receptacles.append((name(instance), name(PLACE_IDS[placed.receptacle])))
            transforms.append(matrix)
        entries.append(
            {
                "episode_id": str(number),
                "scene_id": source.scene,
                "instruction": source.instruction,
                "instruct_id": f"{source.family.replace('_', '')}_1",
                "rigid_objs": np.array(rigid),
                "name_to_receptacle": np.array(receptacles[::-1]),
                "start_preds": [str(predicate) for predicate in source.start],
                "goal_preds": goal_tree(source.goal),
                "subgoals": [list(map(str, subgoal)) for subgoal in source.recorded_subgoals],
            }
        )
    return {
        "all_transforms": np.array(transforms, np.float32),
        "idx_to_name": {index: text for text, index in names.items()},
        "all_eps": entries,
    }


def write_pickle(path, content):
    path.write_bytes(pickle.dumps(content, protocol=4))
    return path


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


@contextmanager
def loopback(handler, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
