"""Real torchrun jobs, over Gloo on the loopback address."""

import itertools
import json
import signal
from pathlib import Path

import psutil
import pytest
from helpers import wait_until
from processes import SMOKE, TRAIN, finish, free_port, metrics, run, started, torchrun
from tiny import FEATURED

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(folder, *torchrun(2), Path(__file__).with_name("two_rank_checks.py"))
    read = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return [
        read[f"rank{rank}"] | {key: read[f"{key}{rank}"] for key in ("again", "validated")} for rank in (0, 1)
    ]


def test_ranks_that_join_a_second_time_start_afresh(seen):
    assert [rank["again"] for rank in seen] == [[0, [0, 1]]] * 2


def test_the_gradient_equals_one_processes_on_the_joined_batch(seen):
    assert all(rank["gradient_error"] < 1e-5 < 0.01 < rank["own_gradient_error"] for rank in seen)


def test_ranks_play_different_episodes_but_keep_identical_weights_and_metrics(seen):
    assert not set(seen[0]["episodes"]) & set(seen[1]["episodes"])
    assert seen[0]["weights"] == seen[1]["weights"]
    assert seen[0]["records"] == seen[1]["records"]


def test_a_slow_ranks_rollout_is_cut_short_and_steps_are_counted_truly(seen):
    assert [rank["steps_taken"] for rank in seen] == [[16] * 3, [4] * 3]
    assert 3 * 4 * 16 < seen[0]["records"][-1]["steps"] <= 3 * 4 * (16 + 4)


def test_what_fails_on_one_rank_fails_on_all(seen):
    assert [rank["failure"] for rank in seen] == ["only here"] * 2


def test_training_goes_on_after_a_validation_that_fails_on_rank_0_alone(seen):
    assert [rank["validated"] for rank in seen] == [[8, 16]] * 2


def node(folder, rank, port, *settings):
    """Each node has its own working folder, as if they shared no disk."""
    (folder / f"node{rank}").mkdir(exist_ok=True)
    command = torchrun(1, "--nnodes=2", f"--node-rank={rank}", port=port)
    return started(folder / f"node{rank}", *command, TRAIN, *SMOKE, *FEATURED, *settings)


def test_two_nodes_take_over_from_one_rank_shard_the_evaluation_and_hand_back(llarp, tmp_path):
    folder, port = tmp_path / "node0/run", free_port()
    assert llarp("train", *SMOKE, *FEATURED, f"run.dir={folder}", "run.total_steps=200")[0] == 0
    settings = "run.total_steps=600", "run.eval_episodes=1"
    with node(tmp_path, 0, port, *settings) as first, node(tmp_path, 1, port, *settings) as second:
        (first_code, first_printed), (second_code, second_printed) = finish(first), finish(second)
    assert (first_code, second_code) == (0, 0), first_printed + second_printed
    assert ("Resuming" in first_printed, "steps/s" in second_printed) == (True, False)
    assert not list((tmp_path / "node1").iterdir())

    assert llarp("eval", f"policy={folder}", "count=1", "out=alone", "gif_episodes=0")[0] == 0
    assert (tmp_path / "alone/episodes.jsonl").read_text() == (folder / "eval/episodes.jsonl").read_text()

    assert llarp("train", *SMOKE, *FEATURED, f"run.dir={folder}", "run.total_steps=800")[0] == 0
    steps = [0, *(line["steps"] for line in metrics(folder))]
    assert [round((after - before) / 128) for before, after in itertools.pairwise(steps)][:5] == [
        1,
        1,
        2,
        2,
        1,
    ]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "silent"])
def test_a_lost_rank_ends_the_job_with_a_message(tmp_path, fate):
    port, settings = free_port(), ("run.total_steps=1e9", "rank_timeout=20")
    with node(tmp_path, 0, port, *settings) as first, node(tmp_path, 1, port, *settings) as second:
        wait_until(lambda: (tmp_path / "node0/run/policy").exists())
        psutil.Process(second.pid).children()[0].send_signal(fate)
        code, printed = finish(first)
    assert code != 0
    assert "llarp train: rank 0 lost contact with another rank" in printed


def test_a_signal_to_one_rank_saves_and_stops_them_all(tmp_path):
    settings = "run.total_steps=1e9", "run.checkpoint_every=1000"
    with started(tmp_path, *torchrun(2), TRAIN, *SMOKE, *FEATURED, *settings) as job:
        wait_until(lambda: (log := tmp_path / "run/metrics.jsonl").exists() and log.stat().st_size)
        psutil.Process(job.pid).children()[-1].send_signal(signal.SIGUSR1)
        assert "Saved on signal" in finish(job)[1]
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert checkpoint.name == f"update-{len(metrics(tmp_path / 'run')):08d}.safetensors"
