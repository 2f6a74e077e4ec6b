"""Exports, dealing by scene, and the messages for what is missing. None of this needs Habitat."""

import io
import json
import sys
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import trimesh
from helpers import ID, episode, official_content, write_pickle

from language_rearrangement import InputError, evaluation_episodes, training_episodes
from language_rearrangement.catalogue import PLACE_IDS, RECEPTACLES
from language_rearrangement.dealing import EPISODES_PER_SCENE, Dealer
from language_rearrangement.goals import parse_predicate
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.builtin.shapes import Part, Shape
from language_rearrangement.worlds.builtin.world import stage
from language_rearrangement.worlds.habitat import installation
from language_rearrangement.worlds.habitat.meshes import to_glb
from llarp.config.schema import build
from llarp.config.settings import MachineSettings
from llarp.envs.rearrangement import make_world


def test_a_simulator_stays_in_a_scene_and_every_episode_is_as_likely():
    episodes = [episode(id=str(n), scene="big" if n < 3 else "small") for n in range(4)]
    dealer, rng = Dealer(episodes, shuffle=True, simulators=2), np.random.default_rng(0)
    dealt = [dealer.deal(turn % 4, rng)[0] for turn in range(600 * EPISODES_PER_SCENE)]
    stays = [len(list(run)) for _, run in groupby(episodes[index].scene for index in dealt[::2])]
    assert len(stays) > 10
    assert all(stay % EPISODES_PER_SCENE == 0 for stay in stays)
    assert [count / len(dealt) for count in Counter(dealt).values()] == pytest.approx([0.25] * 4, abs=0.05)


def test_a_generated_episodes_scene_is_known_without_making_it():
    pool = training_episodes()
    assert [pool.scene_of(index) for index in range(50)] == [made.scene for made in pool[:50]]


def test_recorded_subgoals_are_used_where_the_world_says_so_in_either_spelling():
    recorded = [
        [f"robot_at(kitchen_counter_:0000|{ID['sink']})"],
        ["holding(013_apple_:0000)", f"on_top(013_apple_:0000,{ID['black table']})"],
    ]
    official = episode(recorded_subgoals=tuple(tuple(map(parse_predicate, s)) for s in recorded))
    paid = {}
    for use in (True, False):
        task = Task(official, stage(official, 0)._replace(use_recorded_subgoals=use), 0, TaskOptions())
        paid[use] = [task.step(skill).reward > 0 for skill in (9, 6, 16 + 17)]
    assert paid == {True: [True, False, True], False: [False, True, True]}


@pytest.mark.parametrize(
    ("shape", "volume"), [(Shape.BOX, 8), (Shape.BALL, 4.19), (Shape.CYLINDER, 6.28), (Shape.CONE, 2.09)]
)
def test_meshes_have_their_solids_size_and_face_outwards(shape, volume):
    glb = to_glb([Part(shape, 0x804020, (1, 2, 3), (1, 2, 0.5))])
    mesh = trimesh.load_mesh(io.BytesIO(glb), "glb")
    assert mesh.bounds == pytest.approx(np.array([[0, 0, 2.5], [2, 4, 3.5]]), abs=1e-5)
    assert mesh.volume == pytest.approx(volume, rel=0.07)


def test_an_export_has_every_scene_and_receptacle_and_stays_in_its_folder(llarp, tmp_path):
    content = official_content(evaluation_episodes("train", 1))
    content["all_eps"][0]["scene_id"] = "../../../../elsewhere.scene_instance.json"
    write_pickle(tmp_path / "x.pickle", content)
    assert llarp("episodes", "episodes=x.pickle", "format=habitat", "out=a/data")[0] == 0
    assets = installation.Assets(tmp_path / "a/data")
    assert assets.stand_ins
    assert len(assets.scene_names()) == 81
    assert assets.scene_path(content["all_eps"][0]["scene_id"]).endswith(
        "scenes/elsewhere.scene_instance.json"
    )
    configs = [json.loads(path.read_text()) for path in assets.folder.rglob("*_config.json")]
    assert sorted(name for c in configs for name in c.get("user_defined", ())) == sorted(
        PLACE_IDS[RECEPTACLES[0] :]
    )
    scene = json.loads((assets.folder / installation.SCENES / "elsewhere.scene_instance.json").read_text())
    assert sum("chair_01" in placed["template_name"] for placed in scene["object_instances"]) == 2
    with pytest.raises(InputError, match="has no scene 'v3_sc3_staging_00'"):
        assets.scene_path("data/replica_cad/configs/scenes/v3_sc3_staging_00.scene_instance.json")


def test_an_export_never_replaces_real_assets(llarp, tmp_path):
    (tmp_path / "data/replica_cad").mkdir(parents=True)
    code, printed = llarp("episodes", "format=habitat", "out=data")
    assert (code, [path.name for path in (tmp_path / "data").rglob("*")]) == (2, ["replica_cad"])
    assert "holds other files" in printed


@pytest.fixture
def bare_python(tmp_path_factory):
    """An interpreter that sees no installed package."""
    path = tmp_path_factory.mktemp("bin") / "python"
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("command", [["train"], ["eval", "policy=planner"]])
def test_a_missing_interpreter_or_habitat_gets_its_fix(llarp, tmp_path, bare_python, command):
    for python, fix in (("nowhere", "LLARP_HABITAT_PYTHON"), (bare_python, "habitat-lab#installation")):
        code, printed = llarp(*command, "world=habitat", f"habitat.python={python}")
        assert code == 2
        assert fix in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("given", "cards"), [("3", [3]), (3, [3]), ("-1", [-1]), ("[6,7]", [6, 7])])
def test_the_gpu_is_one_card_or_a_list(monkeypatch, tmp_path, given, cards):
    monkeypatch.setattr(installation, "find_python", lambda _: (sys.executable, ""))
    for needed in (installation.DATASET, installation.SCENES, installation.ROBOT, installation.YCB):
        (tmp_path / needed).mkdir(parents=True)
    values = {"world": "habitat", "habitat.data": str(tmp_path), "habitat.gpu": given}
    world = make_world(build(MachineSettings, values), cache=tmp_path)
    assert world._simulators._launch.gpus == cards


@pytest.mark.parametrize(
    ("given", "cause"), [("[]", "is empty"), ("[0,-2]", "at least -1"), ("[a]", "whole")]
)
def test_a_bad_list_of_cards_is_refused(llarp, given, cause):
    code, printed = llarp("eval", "policy=planner", "world=habitat", f"habitat.gpu={given}")
    assert code == 2
    assert "habitat.gpu" in printed
    assert cause in printed


def test_no_interpreter_is_assumed_since_this_one_cannot_hold_hydra(monkeypatch):
    monkeypatch.delenv("LLARP_HABITAT_PYTHON", raising=False)
    with pytest.raises(InputError, match=r"an environment of its own.*LLARP_HABITAT_PYTHON"):
        installation.find_python(None)


def test_missing_assets_get_both_fixes(tmp_path):
    with pytest.raises(InputError, match=r"(?s)llarp episodes format=habitat.*rearrange_task_assets"):
        installation.Assets(tmp_path)


def test_doctor_fails_only_for_what_the_settings_need(llarp, bare_python):
    code, printed = llarp("doctor", "preset=smoke", f"habitat.python={bare_python}")
    assert code == 0
    assert "unused Habitat's interpreter: Habitat is not installed" in printed
    code, printed = llarp(
        "doctor", "preset=smoke", f"habitat.python={bare_python}", "world=habitat", "policy.layers=9"
    )
    assert code == 1
    failed = [line[7:].partition(":")[0] for line in printed.splitlines() if line.startswith("FAILED")]
    assert failed == ["Language model", "Habitat's interpreter", "Habitat's assets"]
    assert "Memory: not tried. See Language model." in printed
    assert "(EGL): not tried. See Habitat's interpreter." in printed
