import os
import shutil
import signal
import sys
from unittest.mock import patch

import pytest
from helpers import official_content, write_pickle
from processes import (
    SMOKE,
    TRAIN,
    assert_kills_change_nothing,
    finish,
    metrics,
    started,
    weights,
)
from tiny import FEATURED

from language_rearrangement import training_episodes
from language_rearrangement.worlds.habitat import WorkerError
from llarp.training.learner import Learner

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")
SHORT = "train", *SMOKE, "ppo.num_envs=4", "ppo.rollout_steps=8", "run.total_steps=170"
TRAINING = *SHORT, *FEATURED


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_killed_at_random_moments_ends_bit_identical(tmp_path, ranks):
    assert_kills_change_nothing(tmp_path, ranks, *SMOKE, *FEATURED)


@pytest.fixture
def after_update(monkeypatch):
    """Arranges for an action to happen right after a given update."""
    iterate, actions = Learner.iterate, {}

    def iterate_and_act(self):
        record = iterate(self)
        actions.pop(record["update"], lambda: None)()
        return record

    monkeypatch.setattr(Learner, "iterate", iterate_and_act)
    return actions.__setitem__


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        (signal.SIGTERM, [*FEATURED, "ppo.env_groups=2"]),
        (signal.SIGUSR1, [*FEATURED, "policy.lora_rank=2", "policy.tokens_per_frame=2"]),
        (signal.SIGINT, [*FEATURED, "task.patience=2"]),
        (
            signal.SIGTERM,
            [*FEATURED, "policy.train_language=true", "policy.core=lstm", "policy.step_layers=null"],
        ),
        pytest.param(
            signal.SIGTERM,
            [
                "preset=llarp_mlp",
                "policy.layers=2",
                "task.pool=50",
                "wandb.mode=disabled",
                "run.checkpoint_every=9",
            ],
            marks=pytest.mark.slow,
            id="pretrained",
        ),
    ],
)
def test_a_signal_saves_and_exits_and_costs_nothing(llarp, tmp_path, after_update, number, settings):
    assert llarp(*SHORT, *settings, "run.dir=unbroken")[0] == 0
    after_update(3, lambda: os.kill(os.getpid(), number))
    assert llarp(*SHORT, *settings)[0] == 128 + number
    assert max((tmp_path / "run/checkpoints").iterdir()).name == "update-00000003.safetensors"
    assert llarp(*SHORT, *settings)[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


VALIDATED = *TRAINING, "run.checkpoint_every=100", "run.validate_every=120", "run.validation_episodes=1"


def test_a_run_that_dies_while_validating_has_its_checkpoint_and_validates_again(llarp, tmp_path):
    assert llarp(*VALIDATED, "run.dir=unbroken")[0] == 0
    with patch("llarp.evaluation.runner.play", side_effect=MemoryError):
        assert "out of memory" in llarp(*VALIDATED)[1]
    (validated,) = (line for line in metrics(tmp_path / "unbroken") if "validation/train" in line)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert checkpoint.name == f"update-{validated['update']:08d}.safetensors"
    assert llarp(*VALIDATED)[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")


def test_training_goes_on_when_a_validations_simulator_is_lost(llarp, tmp_path):
    with patch("llarp.evaluation.runner.play", side_effect=WorkerError("no answer")):
        code, printed = llarp(*VALIDATED)
    assert (code, "without this validation: no answer" in printed) == (0, True)
    assert metrics(tmp_path / "run")[-1]["steps"] >= 170


def flip_a_bit(content):
    return content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:]


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda _: b"", flip_a_bit])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(llarp, tmp_path, caplog, damage):
    llarp(*TRAINING)
    expected = weights(tmp_path / "run"), metrics(tmp_path / "run")
    older, newest = sorted((tmp_path / "run/checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    assert llarp(*TRAINING)[0] == 0
    assert f"Falling back to {older.name}" in caplog.text
    assert (weights(tmp_path / "run"), metrics(tmp_path / "run")) == expected

    for path in (older, newest):
        path.write_bytes(damage(path.read_bytes()))
    code, printed = llarp(*TRAINING)
    assert (code, "every checkpoint" in printed) == (2, True)
    assert metrics(tmp_path / "run") == expected[1]


def test_a_full_disk_leaves_the_last_checkpoint_intact(llarp, tmp_path, after_update):
    """A limit on the size of files makes writes fail part of the way through, as a full disk does."""
    llarp(*TRAINING, "run.dir=unbroken")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_update(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))
    try:
        code, printed = llarp(*TRAINING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, "cannot write run/checkpoints/update-00000004" in printed) == (1, True)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["update-00000002.safetensors"]
    assert llarp(*TRAINING)[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_second_process_on_the_same_folder_is_refused(llarp, tmp_path, after_update):
    outcomes = []

    def start_another():
        with started(tmp_path, sys.executable, TRAIN, *TRAINING[1:]) as job:
            outcomes.append(finish(job))

    after_update(1, start_another)
    assert llarp(*TRAINING)[0] == 0
    assert outcomes == [
        (2, "llarp train: another process is training in run. Stop it, or choose another run.dir.\n")
    ]


def test_changed_settings_are_named_and_honoured(llarp, tmp_path):
    llarp(*TRAINING, "run.total_steps=50", "ppo.anneal=false")
    code, printed = llarp(*TRAINING, "ppo.anneal=false", "ppo.learning_rate=0.002", "ppo.num_envs=3")
    assert code == 0
    assert "ppo.learning_rate was 0.001 and is now 0.002" in printed
    assert "ppo.num_envs was 4 and is now 3" in printed
    lines = metrics(tmp_path / "run")
    assert (lines[0]["learning_rate"], lines[-1]["learning_rate"]) == (0.001, 0.002)
    assert lines[-1]["steps"] - lines[-2]["steps"] <= 3 * 8


def test_a_policy_whose_checkpoints_were_removed_is_not_overwritten(llarp, tmp_path):
    llarp(*TRAINING, "run.total_steps=25")
    before = weights(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    code, printed = llarp(*TRAINING)
    assert (code, "no checkpoint" in printed, weights(tmp_path / "run")) == (2, True, before)


def test_resuming_on_a_replaced_episode_file_is_refused(llarp, tmp_path):
    for count, code in ((9, 0), (3, 2)):
        write_pickle(tmp_path / "train.pickle", official_content(training_episodes(count)))
        assert llarp(*TRAINING, "episodes=.", "run.total_steps=25")[0] == code
