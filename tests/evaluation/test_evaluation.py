import json
import math
import socket
from dataclasses import replace

import imageio.v3 as iio
import pytest
import torch
from helpers import episode, official_content, write_pickle
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_env, tiny_policy

import llarp as package
from language_rearrangement import SPLITS, evaluation_episodes, training_episodes
from language_rearrangement.episodes.json_lines import write_json_lines
from language_rearrangement.worlds.builtin import BuiltinWorld
from llarp.common.ranks import Ranks
from llarp.evaluation.agents import RandomAgent
from llarp.evaluation.policy_agent import PolicyAgent
from llarp.evaluation.runner import Played, play
from llarp.evaluation.statistics import summarise, wilson_interval
from llarp.models.sharding import Shards


@pytest.mark.parametrize("agent", ["policy", "random"])
def test_each_episode_is_played_once_and_alike_at_any_batch_size_or_order(agent):
    # Chance solves some of the last five, so the episodes end at different steps.
    episodes = [*evaluation_episodes("train", 8), *training_episodes(5, families=["go_to"])]
    policy = tiny_policy(tiny_env(), shaken=False)

    def outcomes(ordered, rows):
        env = tiny_env(rows, episodes=ordered, shuffle=False)
        ended = list(play(PolicyAgent(policy, env) if agent == "policy" else RandomAgent(env), env, ordered))
        assert sorted(index for index, _ in ended) == list(range(13))
        return {played.episode.id: (played.skills, played.rewards, played.success) for _, played in ended}

    alone = outcomes(episodes, 1)
    assert alone == outcomes(episodes, 5) == outcomes(episodes[::-1], 3) == outcomes(episodes, 20)
    assert len({len(skills) for skills, _, _ in alone.values()}) > 1


def test_a_slow_world_draws_one_scene_at_a_time_for_many_rows_and_the_episodes_go_as_ever(
    tmp_path, monkeypatch
):
    episodes = [
        replace(e, id=f"{e.id}/{n}", seed=n) for e in evaluation_episodes("train", 2) for n in range(5)
    ]
    write_json_lines(episodes, tmp_path / "mine.jsonl")
    policy = tiny_policy(tiny_env(), shaken=False)
    settings = {"episodes": tmp_path / "mine.jsonl", "gif_episodes": 0, "report_frames": 0}
    package.evaluate(policy, settings, out=tmp_path / "usual")

    drawn, scene_of, load, render = [], {}, BuiltinWorld.load, BuiltinWorld.render

    def loading(world, chosen):
        scene_of.update({row: episode.scene for row, (episode, _) in chosen.items()})
        return load(world, chosen)

    def noting(world, states, frames):
        drawn.append([scene_of[row] for row in states])
        render(world, states, frames)

    monkeypatch.setattr(BuiltinWorld, "most_rows", 1)
    monkeypatch.setattr(BuiltinWorld, "load", loading)
    monkeypatch.setattr(BuiltinWorld, "render", noting)
    package.evaluate(policy, settings, out=tmp_path / "slow")
    assert max(len(set(scenes)) for scenes in drawn) == 1 < max(map(len, drawn))
    assert len({scene for scenes in drawn for scene in scenes}) == 2
    usual, slow = (
        (tmp_path / name / "episodes.jsonl").read_text().splitlines() for name in ("usual", "slow")
    )
    assert [json.loads(line)["skills"] for line in slow] == [json.loads(line)["skills"] for line in usual]


def test_wilson_intervals_match_known_values():
    assert wilson_interval(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0, 100) == pytest.approx((0, 0.0370), abs=1e-4)


@given(st.integers(1, 500), st.floats(0, 1))
def test_interval_ends_are_where_the_score_test_rejects(trials, share):
    successes = round(share * trials)
    for end in wilson_interval(successes, trials):
        distance = abs(successes / trials - end)
        assert distance == pytest.approx(1.959964 * math.sqrt(end * (1 - end) / trials), abs=1e-6)


def test_aggregates_reproduce_the_papers_and_need_all_their_splits():
    published = dict(zip(SPLITS, [99, 96, 92, 26, 8, 34, 32, 47, 95, 0, 39], strict=True))
    records = {split: episode(split=split) for split in SPLITS}
    results = [Played(records[s], [0] * 8, success=n < published[s]) for s in SPLITS for n in range(100)]
    summary = summarise(results)
    assert [summary[name] for name in ("paraphrastic", "behaviour", "total")] == pytest.approx(
        [192 / 500, 181 / 400, 373 / 900]
    )
    assert summary["splits"]["context"]["efficiency"] == pytest.approx(0.34 * 0.75)
    partial = summarise(results[:-100])
    assert (partial["behaviour"], partial["total"]) == (None, None)
    assert partial["paraphrastic"] == summary["paraphrastic"]


def test_eval_writes_results_episodes_and_a_gif(llarp, tmp_path):
    code, printed = llarp("eval", "policy=planner", "splits=[context,train]", "count=3", "out=a b/é")
    assert code == 0
    assert "100%" in printed
    out = tmp_path / "a b/é"
    results = json.loads((out / "results.json").read_text())
    assert {name: (s["episodes"], s["success"]) for name, s in results["splits"].items()} == {
        "train": (3, 1),
        "context": (3, 1),
    }
    assert results["privileged"]
    lines = [json.loads(line) for line in (out / "episodes.jsonl").read_text().splitlines()]
    assert [line["instruction"] for line in lines[:3]] == [
        e.instruction for e in evaluation_episodes("context", 3)
    ]
    first_of_family = {line["family"]: line for line in reversed(lines)}
    assert len(iio.imread(out / "episodes.gif")) == sum(
        line["steps"] + 1 for line in first_of_family.values()
    )


def test_eval_takes_a_folder_of_files_and_shows_their_names_as_text(llarp, tmp_path):
    for stem in ("[red]mine", "context"):
        write_pickle(tmp_path / f"{stem}.pickle", official_content(evaluation_episodes("context", 2)))
    code, printed = llarp("eval", "policy=random", f"episodes={tmp_path}", "gif_episodes=0")
    assert code == 0
    assert "[red]mine" in printed
    assert list(json.loads((tmp_path / "runs/eval/random/results.json").read_text())["splits"]) == [
        "context",
        "[red]mine",
    ]


def test_a_policy_that_is_still_sharded_is_refused_with_its_folder(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
    policy = tiny_policy(tiny_env())
    policy.name_or_path = "runs/mine"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        Shards(Ranks(), torch.device("cpu")).add(policy.language.model.layers[0])
    finally:
        torch.distributed.destroy_process_group()
    with pytest.raises(package.InputError, match="'runs/mine', shard=True"):
        package.evaluate(policy)
