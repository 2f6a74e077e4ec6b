"""Against real habitat-sim, on exported scenes. `pytest -s` prints the measured figures."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from helpers import SKILL, episode, is_running, node, wait_until
from PIL import Image
from tiny import FEATURED

from language_rearrangement import SPLITS, InputError, evaluation_episodes
from language_rearrangement.apartments.floor import geometry_of
from language_rearrangement.catalogue import RECEPTACLES
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.builtin.world import stage
from language_rearrangement.worlds.habitat import HabitatWorld, installation
from llarp.cli import main


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    try:
        installation.find_python(None)
    except InputError:
        pytest.skip("needs Habitat: set LLARP_HABITAT_PYTHON to an interpreter that has it")
    folder = tmp_path_factory.mktemp("habitat") / "my data"
    assert main(["episodes", "format=habitat", f"out={folder}"]) == 0
    return folder


@pytest.fixture
def in_habitat(data):
    return "world=habitat", f"habitat.data={data}", "habitat.workers=2"


@pytest.fixture(scope="module")
def staged(data):
    """200 generated episodes over all splits, each as Habitat set it up."""
    episodes = [e for split in SPLITS for e in evaluation_episodes(split, 50 if split == "train" else 15)]
    episodes.sort(key=lambda e: e.scene)
    with closing(HabitatWorld(data, workers=2)) as world:
        world.open(len(episodes), 16)
        stages = world.load({row: (e, e.seed) for row, e in enumerate(episodes)})
    return [(e, stages[row]) for row, e in enumerate(episodes)]


def children(parent):
    return [int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]


def test_habitat_finds_receptacles_and_markers_where_they_were_exported(staged):
    for played, in_habitat in staged:
        ours, theirs = geometry_of(played.apartment), in_habitat.geometry
        assert max(map(math.dist, ours.centres, theirs.centres)) < 0.04
        assert theirs.slide == pytest.approx(ours.slide, abs=1e-3)
        for place in RECEPTACLES:
            assert math.dist(*(g.boxes[place].floor_point(1, 1) for g in (ours, theirs))) < 1e-3


def test_the_navmesh_puts_the_robot_about_where_the_built_in_world_does(staged):
    pairs = [zip(geometry_of(e.apartment).standing, s.geometry.standing, strict=True) for e, s in staged]
    gaps = [[math.dist(ours[:2], theirs[:2]) for ours, theirs in poses] for poses in pairs]
    assert np.median(gaps, axis=0).max() < 0.2


def test_the_planner_solves_generated_episodes_and_the_worlds_agree(staged):
    """Both worlds start from Habitat's spot. The skills are the planner's, and the planner's with every
    other one replaced by a random one that has a chance of being valid."""
    rng, solved, agreed = np.random.default_rng(0), 0, {0: [], 0.5: []}
    for played, in_habitat in staged:
        built_in = stage(played, played.seed)._replace(starts=in_habitat.starts)
        for noise, steps in agreed.items():
            theirs, ours = (Task(played, s, played.seed, TaskOptions()) for s in (in_habitat, built_in))
            ended = False
            while not ended:
                likely = [s for s in range(70) if any(t.rules.apply(t.state, s) for t in (ours, theirs))]
                skill = int(rng.choice(likely)) if rng.random() < noise else theirs.planner_skill()
                ended = any([*theirs.step(skill)[1:], *ours.step(skill)[1:]])
                steps.append((theirs.last_valid, theirs.success) == (ours.last_valid, ours.success))
            solved += not noise and (theirs.success or finishes(theirs))
    shares = {noise: (np.mean(steps), len(steps)) for noise, steps in agreed.items()}
    print(f"solved {solved} of {len(staged)}; agreement and steps by share of random skills: {shares}")
    assert len(staged) == 200
    assert solved >= 196
    assert min(share for share, _ in shares.values()) >= 0.95


def finishes(task):
    while not task.success and task.steps < 32:
        task.step(task.planner_skill())
    return task.success


def test_the_planner_solves_an_official_file_on_stand_ins(llarp, in_habitat, data, official_folder, tmp_path):
    episodes = f"episodes={official_folder / 'train_validation.pickle'}"
    assert llarp("episodes", episodes, "format=habitat", f"out={data}")[0] == 0
    assert llarp("eval", "policy=planner", episodes, *in_habitat, "num_envs=2", "out=out")[0] == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    print(results["splits"]["train"]["success"], "of train_validation")
    assert results["world"] == "habitat (stand-in scenes)"
    assert results["splits"]["train"]["success"] >= 0.95


def test_frames_show_what_the_built_in_worlds_do(data):
    played = episode([("plum", "black table"), ("lemon", "sofa")], node("OR"))
    skills = (
        "nav black table",
        "pick plum",
        "nav sofa",
        "nav fridge",
        "open fridge",
        "nav left drawer",
        "open left drawer",
    )
    films = []
    for world in (HabitatWorld(data), None):
        with closing(RearrangementEnv(episodes=[played], shuffle=False, world=world)) as env:
            env.reset()
            films.append(np.array([env.step(SKILL[skill])[0]["image"] for skill in skills], int))
    for film in films:
        purple = ((film[..., 2] > 2 * film[..., 1]) & (film[..., 0] > 2 * film[..., 1])).sum(axis=(1, 2))
        assert 50 < purple[0] < purple[1:].min()
        assert all((film[step] != film[step - 1]).any(axis=-1).mean() > 0.03 for step in (4, 6))
    distances = np.abs(films[0][[0, 2, 4], None] - films[1][None, [0, 2, 4]]).mean(axis=(2, 3, 4))
    assert distances.argmin(axis=1).tolist() == [0, 1, 2]


def test_with_replica_cad_present_episodes_are_generated_in_its_scenes(llarp, data, tmp_path):
    """An export under ReplicaCAD's scene names, without the mark of a stand-in."""
    real = Path(shutil.copytree(data, tmp_path / "real"))
    (real / installation.STAND_IN_MARK).unlink()
    scenes = real / installation.SCENES
    for path in scenes.glob("v3_*"):
        path.unlink()
    for ours, theirs in (("loft-03", "v3_sc1_staging_00"), ("annex-05", "v3_sc3_staging_00")):
        (scenes / f"{ours}.scene_instance.json").rename(scenes / f"{theirs}.scene_instance.json")
    words = (
        "policy=planner",
        "world=habitat",
        f"habitat.data={real}",
        "count=2",
        "num_envs=2",
        "gif_episodes=0",
    )
    assert llarp("eval", *words, "out=out")[0] == 0
    lines = [json.loads(line) for line in (tmp_path / "out/episodes.jsonl").read_text().splitlines()]
    assert [line["scene"] for line in lines] == ["v3_sc1_staging_00"] * 2 + ["v3_sc3_staging_00"] * 20
    assert all(line["success"] for line in lines)


def test_training_survives_a_killed_worker_unchanged_then_resumes_and_is_evaluated(
    llarp, in_habitat, tmp_path
):
    words = (
        "train",
        "preset=smoke",
        *FEATURED,
        *in_habitat,
        "ppo.num_envs=3",
        "run.eval_episodes=0",
        "run.total_steps=400",
    )
    with subprocess.Popen(
        [sys.executable, "-m", "llarp", *words, "run.dir=hurt"], stderr=subprocess.PIPE
    ) as run:
        wait_until(lambda: (tmp_path / "hurt/checkpoints").exists())
        workers = children(run.pid)
        os.kill(workers[-1], signal.SIGKILL)
        assert b"Restarting simulator worker 1" in run.communicate()[1]
    assert (run.returncode, len(workers), sum(map(is_running, workers))) == (0, 2, 0)
    assert llarp(*words, "run.dir=whole")[0] == 0
    hurt, whole = ((tmp_path / name / "policy/model.safetensors").read_bytes() for name in ("hurt", "whole"))
    assert hurt == whole

    code, printed = llarp(*words, "run.dir=hurt", "run.total_steps=500", "run.eval_episodes=1")
    assert code == 0
    assert "Resuming" in printed
    assert json.loads((tmp_path / "hurt/eval/results.json").read_text())["total"] is not None


def test_the_paper_preset_runs_with_small_models(llarp, in_habitat, official_folder, data, tmp_path):
    episodes = f"episodes={official_folder / 'train_validation.pickle'}"
    assert llarp("episodes", episodes, "format=habitat", f"out={data}")[0] == 0
    small = "policy.language=random:tiny", "policy.vision=random:test_resnet", "ppo.num_envs=2"
    assert (
        llarp(
            "train",
            "preset=paper",
            "device=cpu",
            *in_habitat,
            episodes,
            *small,
            "run.total_steps=100",
            "run.eval_episodes=0",
        )[0]
        == 0
    )
    assert len((tmp_path / "runs/paper/metrics.jsonl").read_text().splitlines()) == 2


def test_doctor_draws_a_frame_and_names_a_gpu_that_is_not_there(llarp, in_habitat):
    code, printed = llarp("doctor", "preset=smoke", *in_habitat)
    assert (code, "drew a frame" in printed) == (0, True)
    code, printed = llarp("doctor", "preset=smoke", *in_habitat, "habitat.gpu=60")
    assert (code, "set habitat.gpu=-1" in printed) == (1, True)


def test_an_export_of_the_first_release_is_played_and_drawn(llarp, data, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1/stand_ins.tar.xz", tmp_path, filter="data")
    words = "policy=planner", "world=habitat", "habitat.data=stand_ins", "habitat.workers=1", "count=2"
    assert llarp("eval", *words, "report_frames=0", "gif_episodes=1", "out=out")[0] == 0
    assert json.loads((tmp_path / "out/results.json").read_text())["total"] == 1
    assert np.asarray(Image.open(tmp_path / "out/episodes.gif").convert("RGB"))[60:-32].std() > 10


def test_once_its_scenes_are_surveyed_the_planner_needs_no_simulator(llarp, in_habitat, tmp_path):
    words = "eval", "policy=planner", *in_habitat, "count=1", "report_frames=0", "gif_episodes=0", "out=out"
    assert llarp(*words)[0] == 0
    with patch("language_rearrangement.worlds.habitat.pool._Worker", side_effect=AssertionError):
        assert llarp(*words)[0] == 0
    assert json.loads((tmp_path / "out/results.json").read_text())["total"] == 1
