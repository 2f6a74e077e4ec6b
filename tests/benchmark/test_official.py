import math
import os
import pickle
from collections import Counter

import helpers
import numpy as np
import pytest
from helpers import official_content, solve, task_of, write_pickle
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from saving import junk

from language_rearrangement import InputError, evaluation_episodes, read_episodes, training_episodes
from language_rearrangement.apartments.floor import geometry_of
from language_rearrangement.catalogue import PLACE_BY_ID, SURFACES
from language_rearrangement.geometry import PLACE_REACH

SOURCE = evaluation_episodes("new_scenes", 3)


@pytest.fixture(scope="module")
def official(official_folder):
    return read_episodes(official_folder)


def test_a_file_reads_back_as_the_episodes_it_was_made_from(tmp_path):
    episodes = read_episodes(write_pickle(tmp_path / "new_scenes.pickle", official_content(SOURCE)))
    for read, source in zip(episodes, SOURCE, strict=True):
        assert (read.instruction, read.goal, read.start) == (source.instruction, source.goal, source.start)
        for got, wanted in zip(read.objects, source.objects, strict=True):
            assert got[:2] == wanted[:2]
            assert got.position == pytest.approx(wanted.position, abs=1e-5)
            assert abs(np.dot(got.rotation, wanted.rotation)) == pytest.approx(1)


def test_furniture_is_recovered_from_the_objects_on_it(tmp_path):
    source = [e for e in evaluation_episodes("new_scenes", 400) if e.scene in ("annex-00", "annex-01")]
    episodes = read_episodes(write_pickle(tmp_path / "x.pickle", official_content(source)))
    for read, original in zip(episodes, source, strict=True):
        inferred, true = geometry_of(read.apartment), geometry_of(original.apartment)
        assert max(math.dist(inferred.centres[s], true.centres[s]) for s in SURFACES) < 0.15


def test_a_scene_with_bare_surfaces_still_gets_all_its_furniture(tmp_path):
    (read,) = read_episodes(write_pickle(tmp_path / "x.pickle", official_content([helpers.episode()])))
    task = task_of(read)
    solve(task)
    assert task.success


def test_files_are_named_as_the_paper_names_their_splits(tmp_path):
    for stem in ("multiple_objects", "train_validation", "train"):
        write_pickle(tmp_path / f"{stem}.pickle", official_content(SOURCE[:1]))
    assert [episode.split for episode in read_episodes(tmp_path)] == ["multiple_rearrangements", "train"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_that_would_run_code_is_refused_and_nothing_runs(tmp_path):
    path = write_pickle(tmp_path / "x.pickle", Calls(os.mkdir, str(tmp_path / "ran")))
    with pytest.raises(InputError, match=r"asks for \w+\.mkdir"):
        read_episodes(path)
    assert not (tmp_path / "ran").exists()


def changed(change):
    content = official_content(SOURCE)
    change(content, content["all_eps"][1])
    return pickle.dumps(content, protocol=4)


BAD_FILES = {
    "truncated or damaged": pickle.dumps(official_content(SOURCE), protocol=4)[:5000],
    "it is empty": b"",
    "not a pickle": b"id,instruction\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not a Language Rearrangement file": pickle.dumps({"weights": [1, 2]}),
    "only numbers are allowed": pickle.dumps(np.array([None]), protocol=4),
    "asks for numpy.load": pickle.dumps(Calls(np.load, "x")),
    "holds no episodes": changed(lambda file, _: file.update(all_eps=[])),
    "within 100 m": changed(lambda file, _: file["all_transforms"].fill(np.nan)),
    "episode 0: the object 'kettle' is of an unknown category": changed(
        lambda file, _: file["idx_to_name"].update({0: "kettle.object_config.json"})
    ),
    "episode 1: the entry 'goal_preds' is missing": changed(lambda _, entry: entry.pop("goal_preds")),
    "episode 1: unknown category 'kettle'": changed(
        lambda _, entry: entry["goal_preds"].update(
            quantifier="EXISTS", inputs=[{"name": "X", "expr_type": "kettle"}]
        )
    ),
    "episode 1: an instruction must be": changed(lambda _, entry: entry.update(instruction="go " * 1000)),
    "episode 1: it does not follow the format": changed(lambda _, entry: entry.update(rigid_objs=3)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_exit_code_2_and_its_cause(llarp, tmp_path, cause):
    (tmp_path / "bad.pickle").write_bytes(BAD_FILES[cause])
    code, printed = llarp("eval", "policy=planner", "episodes=bad.pickle", "out=out")
    assert code == 2
    assert "bad.pickle: " in printed
    assert cause in printed
    assert not (tmp_path / "out").exists()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(official_content(SOURCE)["all_eps"][0])), junk)
def test_junk_in_any_field_is_refused_or_leaves_a_playable_episode(tmp_path, key, value):
    (tmp_path / "x.pickle").write_bytes(changed(lambda _, entry: entry.update({key: value})))
    try:
        episodes = read_episodes(tmp_path / "x.pickle")
    except InputError:
        return
    assert task_of(episodes[1]).step(0).reward > -0.1


def test_the_planner_solves_the_official_files(official):
    solved, total = Counter(), Counter(episode.split for episode in official)
    for episode in official:
        task = task_of(episode)
        solve(task)
        solved[episode.split] += task.success
    assert set(total.values()) == {100}
    assert min(solved.values()) >= 99


def test_reach_agrees_with_what_habitat_recorded(official):
    """Standing at the surface of the first object picked, which other surfaces is the robot at?"""
    both = ours = theirs = 0
    for episode in official:
        first, second, *_ = (*episode.recorded_subgoals, (), ())
        if not (held := [p.arguments[0] for p in second if p.name == "holding"]):
            continue
        source = episode.objects[episode.object_index[held[0]]].receptacle
        others, geometry = set(SURFACES) - {source}, geometry_of(episode.apartment)
        recorded = {PLACE_BY_ID.get(p.arguments[0]) for p in first if p.name == "robot_at"} & others
        reached = {s for s in others if PLACE_REACH.covers(geometry.standing[source], geometry.centres[s])}
        both, ours, theirs = both + len(recorded & reached), ours + len(reached), theirs + len(recorded)
    print(f"F1 {2 * both / (ours + theirs):.3f} over {theirs} recorded facts")
    assert 2 * both / (ours + theirs) >= 0.85


def test_the_flawed_template_is_flagged(official):
    assert {(e.split, e.family) for e in official if e.flaw} == {("multiple_objects", "92bcf9b3")}


def test_official_evaluation_sentences_of_new_kinds_are_not_in_training(official):
    new = {e.instruction for e in official if e.split not in ("train", "new_scenes", "novel_objects")}
    assert not new & {episode.instruction for episode in training_episodes()[:5000]}
