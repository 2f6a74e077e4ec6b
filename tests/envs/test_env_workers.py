"""Environments in worker processes."""

import multiprocessing
import os
import resource
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from processes import SMOKE, metrics, weights
from tiny import FEATURED, tiny_env

import llarp as package
from language_rearrangement import training_episodes
from llarp.config.parsing import train_settings
from llarp.envs.rearrangement import training_envs
from llarp.envs.workers import Workers
from llarp_base.errors import InputError, RunError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="workers are forked")
TRAIN = "train", *SMOKE, *FEATURED, "ppo.env_workers=4", "ppo.env_groups=2"
TRAIN += "ppo.anneal=false", "task.patience=3"


def test_workers_that_prepare_ahead_give_what_their_environments_give_in_this_process():
    with closing(Workers(lambda rows: tiny_env(rows, patience=2), 5, 32, 2, 60)) as workers:
        here = [tiny_env(3, patience=2), tiny_env(2, patience=2)]
        workers.reset(seed=7)
        for env, snapshot in zip(here, workers.snapshot()["workers"], strict=True):
            env.restore(snapshot)
        rng, endings = np.random.default_rng(0), 0
        for _ in range(25):
            skills = np.where(
                rng.random(5) < 0.7, workers.expert_skills([0, 1, 2, 3, 4]), rng.integers(70, size=5)
            )
            seen, *outcome, info = workers.step(skills)
            parts = [env.step(its) for env, its in zip(here, (skills[:3], skills[3:]), strict=True)]
            for column, got in enumerate((seen, *outcome, info)):
                for key, rows in got.items() if isinstance(got, dict) else [(..., got)]:
                    assert np.array_equal(rows, np.concatenate([part[column][key] for part in parts])), key
            endings += (outcome[1] | outcome[2]).sum()
        assert endings > 8
        assert data_equivalence(workers.snapshot()["workers"], [env.snapshot() for env in here])
    assert not multiprocessing.active_children()


def test_a_run_with_workers_resumes_bit_identically_and_goes_on_without_them(llarp):
    for name, steps in (("whole", 400), ("run", 150), ("run", 400)):
        assert llarp(*TRAIN, f"run.dir={name}", f"run.total_steps={steps}", "run.imitation_steps=50")[0] == 0
    assert (weights(Path("run")), metrics(Path("run"))) == (weights(Path("whole")), metrics(Path("whole")))
    assert llarp(*TRAIN, "run.total_steps=600", "ppo.env_workers=0")[0] == 0


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "has died, with exit code -9"), (signal.SIGSTOP, "was silent")]
)
def test_a_dead_or_silent_worker_is_reported_and_none_is_left_behind(llarp, monkeypatch, number, message):
    monkeypatch.setattr("llarp.envs.workers._SECONDS_TO_LEAVE", 0.5)
    with closing(Workers(tiny_env, 2, 32, 2, 60)) as workers:
        workers.reset(seed=0)
        workers._timeout = 1 if number == signal.SIGSTOP else 60
        os.kill(multiprocessing.active_children()[0].pid, number)
        with pytest.raises(RunError, match=message):
            workers.step(np.zeros(2, int))
    assert not multiprocessing.active_children()


def test_workers_get_the_open_files_that_they_need_or_are_refused(monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    few = len(os.listdir("/dev/fd")) + 2
    resource.setrlimit(resource.RLIMIT_NOFILE, (few, hard))
    try:
        with closing(Workers(tiny_env, 4, 32, 4, 60)) as workers:
            assert len(workers.reset(seed=0)[0]["instruction"]) == 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (few, few))
    with pytest.raises(InputError, match=f"`ulimit -n` allows {few}"):
        Workers(tiny_env, 4, 32, 4, 60)


def test_a_signal_to_the_whole_job_still_saves_and_an_error_in_a_worker_keeps_its_words(llarp):
    def signal_everyone(*_):
        for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
            os.kill(process.pid, signal.SIGTERM)

    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        package.train(TRAIN[1:], [signal_everyone])
    assert len(metrics(Path("run"))) == 1
    assert Path("run/checkpoints/update-00000001.safetensors").exists()
    package.register_reward("unwell", lambda **_: float("inf"))
    assert "the reward 'unwell' gave inf" in llarp(*TRAIN, "run.dir=other", "task.reward=unwell")[1]


@pytest.mark.parametrize(("rows", "sizes"), [(1, [1]), (3, [2, 1])])
def test_there_are_never_more_groups_than_environments(rows, sizes):
    settings = train_settings(["preset=smoke", "ppo.env_groups=2", f"ppo.num_envs={rows}"])
    assert [env.num_envs for env in training_envs(settings, training_episodes(5))] == sizes
