"""Against real habitat-sim, ReplicaCAD and the official episodes. `pytest -s` prints the measured figures."""

import json
import os
import re
import shutil
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import solve, wait_until
from processes import TRAIN, kill, metrics, run, started, torchrun
from subgoal_search import paying_skills

from language_rearrangement import SKILLS, SPLITS, InputError, evaluation_episodes, read_episodes
from language_rearrangement.catalogue import PLACE
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.habitat import HabitatWorld, installation

NAVS = [index for index, skill in enumerate(SKILLS) if skill.verb == "nav"]


@pytest.fixture(scope="module")
def data():
    if not (folder := os.environ.get("LLARP_HABITAT_DATA")):
        pytest.skip("set LLARP_HABITAT_DATA to Habitat's data folder, with ReplicaCAD")
    try:
        installation.find_python(None)
    except InputError:
        pytest.skip("needs Habitat: set LLARP_HABITAT_PYTHON to an interpreter that has it")
    return Path(folder).resolve()


@pytest.fixture
def in_habitat(data):
    return "world=habitat", f"habitat.data={data}"


@pytest.fixture(scope="module")
def official(official_folder):
    return list(read_episodes(official_folder))


def tasks_of(episodes, data, **options):
    with closing(HabitatWorld(data, **options)) as world:
        stages = world.load({row: (e, e.seed) for row, e in enumerate(episodes)})
    return [Task(e, stages[row], e.seed, TaskOptions()) for row, e in enumerate(episodes)]


def misses(tasks):
    return [task for task in tasks if solve(task) and not task.success]


def test_the_planner_solves_the_official_episodes_and_misses_only_for_reach_without_the_recorded_one(
    official, data
):
    tasks = tasks_of(official, data)
    missed, strictly = misses(tasks), misses(tasks_of(official, data, recorded_reach=False))
    print(f"of {len(official)}, missed {len(missed)}, and {len(strictly)} without the recorded reach")
    assert len(missed) <= 0.005 * len(official)
    widened = {task.episode.id for task in tasks if task.rules.far}
    print(f"{len(widened)} episodes have the recorded reach")
    assert {task.episode.id for task in strictly} - {task.episode.id for task in missed} <= widened
    assert len(widened) <= 0.06 * len(official)


def test_some_nav_pays_the_first_recorded_subgoal(official, data):
    paid = []
    for task in tasks_of(official, data):
        # A recorded solution that began within reach of its object has no `nav` to start with.
        if task.episode.recorded_subgoals and not any(fact.name == "holding" for fact in task.subgoals[0]):
            after = [task.rules.apply(task.state, nav) for nav in NAVS]
            paid.append(any(all(task.rules.holds(state, f) for f in task.subgoals[0]) for state in after))
    print(f"{sum(paid)} of {len(paid)} first subgoals")
    assert sum(paid) >= 0.99 * len(paid) >= 0.96 * len(official)


def test_some_skills_pay_all_recorded_subgoals(official, data):
    paid = 0
    for task in tasks_of(official, data):
        visited = [task.state]
        for skill in paying_skills(task) or ():
            task.step(skill)
            visited.append(task.state)
        subgoals = task.episode.ground_recorded_subgoals(as_released=True)
        paid += all(any(all(task.rules.holds(s, f) for f in facts) for s in visited) for facts in subgoals)
    print(f"all subgoals in {paid} of {len(official)} episodes")
    assert paid >= 0.97 * len(official)


def test_generated_episodes_lie_on_the_furniture_and_the_planner_solves_them(data):
    with closing(HabitatWorld(data)) as world:
        scenes = world.scenes()
        episodes = [e for s in SPLITS for e in evaluation_episodes(s, 50 if s == "train" else 15, 0, scenes)]
    tasks = tasks_of(episodes, data)
    for task in tasks:
        assert task.episode.scene.startswith("v3_sc3_") == (task.episode.split != "train")
        assert not task.rules.far
        for obj, placed in enumerate(task.episode.objects):
            assert obj == task.state.held or task.rules.on(task.state, obj, placed.receptacle)
    missed = misses(tasks)
    print(f"missed {len(missed)} of {len(tasks)} generated episodes")
    assert (len(tasks), len(missed) <= 2) == (200, True)


def test_a_frame_shows_a_picked_object_leave_and_does_not_depend_on_earlier_episodes(official, data):
    films = []
    for before in ([], official[-3:]):
        episodes = [*before, official[0]]
        with closing(RearrangementEnv(episodes=episodes, shuffle=False, world=HabitatWorld(data))) as env:
            for _ in episodes:
                env.reset()
            skills = [env.task.planner_skill()]
            frames = [env.step(skills[0])[0]["image"]]
            skills.append(env.task.planner_skill())
            films.append(np.array([*frames, env.step(skills[1])[0]["image"]]))
    assert [SKILLS[skill].verb for skill in skills] == ["nav", "pick"]
    assert 0 < (films[0][0] != films[0][1]).any(axis=-1).mean() < 0.3
    assert np.array_equal(*films)


def test_objects_over_a_kept_backdrop_are_the_whole_drawing_and_need_no_change_of_scene(official, data):
    episodes = list({e.scene: e for e in official if e.split == "train"}.values())[:3]
    rng = np.random.default_rng(0)
    with closing(HabitatWorld(data, workers=1)) as world:
        stages = world.load({row: (e, e.seed) for row, e in enumerate(episodes)})
        views = []
        for row, episode in enumerate(episodes):
            task = Task(episode, stages[row], episode.seed, TaskOptions())
            for _ in range(20):
                valid = [s for s in range(len(SKILLS)) if task.rules.apply(task.state, s)]
                verb = rng.choice(sorted({SKILLS[s].verb for s in valid}))
                task.state = task.rules.apply(
                    task.state, rng.choice([s for s in valid if SKILLS[s].verb == verb])
                )
                views.append(world._view(*world._rows[row], task.state))

        def drawn(views):
            frames = np.zeros((len(views), 96, 96, 3), np.uint8)
            world._simulators.draw(dict(enumerate(views)), 1, frames)
            return frames, world._simulators._pool.run({0: [("status", {})]})[0][0][1]

        whole, _ = drawn([view | {"recurs": False} for view in views])
        first, loads = drawn(views)
        again, loads_after = drawn([view for view in views if view["recurs"]])
    recurring = [view["recurs"] for view in views]
    assert sum(recurring) > 50
    assert any(any(view["joints"]) for view in views)
    assert any(support == "held" for view in views for *_, support in view["objects"])
    assert np.array_equal(first, whole)
    assert np.array_equal(again, whole[recurring])
    assert loads_after == loads


def test_the_chair_is_the_later_of_a_scenes_two(official, data):
    for task in tasks_of(official[::25], data):
        scene = json.loads((data / installation.Assets(data).scene_path(task.episode.scene)[5:]).read_text())
        chairs = [o["translation"] for o in scene["object_instances"] if "chair_01" in o["template_name"]]
        gaps = np.linalg.norm(np.subtract(chairs, task.rules.geometry.centres[PLACE["chair"]]), axis=1)
        assert (len(chairs), gaps.argmin()) == (2, 1)


def test_doctor_loads_an_official_episode_and_leaves_no_link(llarp, in_habitat, official_folder, monkeypatch):
    monkeypatch.setenv("LLARP_CACHE", "cache")
    code, printed = llarp("doctor", "preset=smoke", *in_habitat, f"episodes={official_folder}")
    assert code == 0
    assert re.search(r"loaded v3_sc\w+ with an official episode", " ".join(printed.split()))
    assert all(path.exists() for path in Path().rglob("*"))


@pytest.mark.parametrize("preset", ["preset=paper", "preset=paper_fast"])
def test_the_paper_presets_on_two_ranks_validate_are_killed_resume_and_print_the_official_table(
    in_habitat, official_folder, tmp_path, preset
):
    datasets = Path(shutil.copytree(official_folder, tmp_path / "datasets"))
    shutil.copy(datasets / "train_validation.pickle", datasets / "train.pickle")
    command = (
        *(*torchrun(2), TRAIN, preset, *in_habitat, "episodes=datasets/train.pickle", "run.dir=run"),
        *("policy.language=random:tiny", "policy.vision=random:test_resnet", "policy.adapter_width=32"),
        *("device=cpu", "wandb.mode=disabled", "ppo.num_envs=1", "habitat.workers=1", "ppo.minibatches=2"),
        *(
            "run.total_steps=250",
            "run.validate_every=150",
            "run.validation_episodes=1",
            "run.eval_episodes=1",
        ),
    )
    simulators = set()

    def has_validated():
        for child in psutil.Process(job.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "serve.py" in "".join(child.cmdline()):
                    simulators.add(child.pid)
        log = tmp_path / "run/metrics.jsonl"
        return log.exists() and "validation/" in log.read_text()

    with started(tmp_path, *command) as job:
        wait_until(has_validated, seconds=600)
        kill(job)
    assert len(simulators) == 2, "validation takes turns in each rank's own simulator"
    assert not (tmp_path / "run/eval").exists()

    printed = " ".join(run(tmp_path, *command).split())
    assert "Resuming" in printed
    assert "World: habitat. Episodes: official, from datasets." in printed
    steps = [line["steps"] for line in metrics(tmp_path / "run")]
    assert steps == sorted(set(steps))
    played = [json.loads(line) for line in (tmp_path / "run/eval/episodes.jsonl").read_text().splitlines()]
    published = {e.id: e.instruction for e in read_episodes(official_folder)}
    assert len(played) == len(list(official_folder.glob("*.pickle")))
    assert all(published[line["id"]] == line["instruction"] for line in played)
    (validation,) = (tmp_path / "run/validation").glob("*/results.json")
    assert json.loads(validation.read_text())["source"] == "generated with seed 1"


@pytest.mark.skipif(not os.environ.get("LLARP_LONG"), reason="takes half an hour: set LLARP_LONG=1")
def test_the_default_preset_learns_from_replica_cads_pixels(llarp, in_habitat, official_folder, tmp_path):
    final = f"run.evaluate_on={official_folder / 'train_validation.pickle'}"
    assert llarp("train", *in_habitat, final, "wandb.mode=disabled")[0] == 0
    results = json.loads((tmp_path / "runs/cpu/eval/results.json").read_text())
    assert (results["world"], results["source_kind"]) == ("habitat", "official")
    assert results["splits"]["train"]["success"] >= 0.85
