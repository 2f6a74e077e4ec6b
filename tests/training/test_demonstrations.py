"""`llarp record`, and learning from what it or Minari's own tools wrote."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tasks  # noqa: F401

from language_rearrangement import training_episodes
from language_rearrangement.envs import RearrangementVectorEnv
from llarp.demonstrations.dataset import Dataset
from llarp.demonstrations.playback import Playback
from llarp.envs.gymnasium_batch import GymnasiumBatch

minari = pytest.importorskip("minari")
SMALL = "preset=smoke", "ppo.rollout_steps=8", "run.eval_episodes=0"


def test_minari_loads_a_recording_and_it_has_what_the_environment_showed(llarp, monkeypatch):
    assert (
        llarp("record", "policy=planner", "count=3", "num_envs=2", "image_size=32", "out=sets/best-v0")[0]
        == 0
    )
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("sets").resolve()))
    episodes = {episode.instruction: episode for episode in training_episodes(3)}
    dataset = minari.load_dataset("best-v0")
    assert dataset.total_episodes == 3
    for recorded in dataset:
        episode = episodes.pop(recorded.observations["instruction"][0])
        env = RearrangementVectorEnv(episodes=[episode], shuffle=False, image_size=32)
        frames = [env.reset()[0]["image"][0]]
        for action, reward in zip(recorded.actions, recorded.rewards, strict=True):
            seen, (paid,), (terminated,), _, _ = env.step(np.array([action]))
            frames.append(seen["image"][0])
            assert paid == reward
        np.testing.assert_array_equal(recorded.observations["image"], frames)
        assert terminated == recorded.terminations[-1] == recorded.infos["success"][-1]

    learning = "run.demonstrations=best-v0", "run.imitation_steps=1", "run.total_steps=1"
    assert llarp("train", *SMALL, *learning)[0] == 0
    printed = llarp("eval", "policy=runs/smoke", "splits=[train]", "count=1", "gif_episodes=0")[1]
    assert "3 demonstrations were by planner, and were privileged" in " ".join(printed.split())


@pytest.mark.parametrize("name", ["Robot-v0", "Doors-v0", "Dial-v0", "Switches-v0"])
def test_a_recording_plays_back_as_the_environment_plays(llarp, name):
    assert llarp("record", "policy=random", f"env={name}", "count=1", "image_size=16", "out=set")[0] == 0
    (seed,) = (about["seed"] for about in minari.MinariDataset("set/data").storage.get_episode_metadata([0]))
    assert seed >= 2**31, "evaluation draws its seeds below"
    env = GymnasiumBatch(name, 1, image_size=16, seeds=[seed])
    playback = Playback(Dataset("set"), env, 1, 16)
    ours, theirs = playback.reset(seed=0), env.reset()
    has_ended = False
    while not has_ended:
        np.testing.assert_equal({key: ours[0][key] for key in theirs[0]}, theirs[0])
        action = np.array(playback.expert_skills([0]))
        ours, theirs = playback.step(action), env.step(action)
        np.testing.assert_allclose(ours[1:4], theirs[1:4], atol=1e-6)
        has_ended = theirs[2][0]


@pytest.mark.parametrize("how", ["run.imitation_steps=400", "ppo.demonstration_weight=20"])
def test_it_learns_what_was_shown_and_results_say_so(llarp, how):
    Path("idle.py").write_text("def wait(turn):\n    return [0] * len(turn.previous_skills)\n")
    assert llarp("record", "policy=idle:wait", "env=Bell-v0", "count=4", "out=set")[0] == 0
    learning = (
        "env=Bell-v0",
        "run.demonstrations=set",
        "run.total_steps=380",
        "ppo.learning_rate=1e-2",
        "ppo.anneal=false",
    )
    assert llarp("train", *SMALL, *learning, how)[0] == 0
    printed = llarp("eval", "policy=runs/smoke", "count=20", "out=out")[1]
    results = json.loads(Path("out/results.json").read_text())
    # Only pressing is paid: random play earns 1.5, and learning from reward would earn more.
    assert results["splits"]["Bell-v0"]["return"] < 0.5
    assert results["learned_from"] == ("imitation" if "imitation" in how else "imitation and reward")
    assert "by idle:wait, and were not privileged" in " ".join(printed.split())


def test_someone_elses_dataset_is_learned_from_and_marked_as_unknown(llarp):
    env = gymnasium.make("Dial-v0")
    storage = minari.dataset.minari_storage.MinariStorage.new(
        Path("data").absolute(), env.observation_space, env.action_space
    )
    columns = {"observations": np.zeros((3, 1), np.float32), "actions": np.full((2, 2), 11, np.float32)}
    ends = {"rewards": [1, 1], "terminations": [False, True], "truncations": [False, False]}
    storage.update_episodes([minari.data_collector.EpisodeBuffer(**columns, **ends)])
    storage.update_metadata({"dataset_id": "dial-v0", "minari_version": minari.__version__})
    learning = "env=Dial-v0", "run.demonstrations=.", "run.imitation_steps=1", "run.total_steps=1"
    code, printed = llarp("train", *SMALL, *learning, "run.eval_episodes=1")
    assert (code, "may be privileged" in " ".join(printed.split())) == (0, True)


def test_a_damaged_or_unfitting_dataset_is_refused_and_nothing_is_overwritten(llarp):
    assert llarp("record", "policy=random", "env=Bell-v0", "count=2", "out=set")[0] == 0
    whole = Path("set/data/main_data.hdf5").read_bytes()
    metadata = json.loads(Path("set/data/metadata.json").read_text())

    def refusal(env="Bell-v0", data=whole, text=None):
        shutil.copytree("set", "copy", dirs_exist_ok=True)
        Path("copy/data/main_data.hdf5").write_bytes(data)
        Path("copy/data/metadata.json").write_text(text or json.dumps(metadata))
        code, printed = llarp(
            "train", *SMALL, f"env={env}", "run.demonstrations=copy", "run.imitation_steps=1"
        )
        assert code == 2
        return " ".join(printed.split())

    assert "damaged" in refusal(data=whole[:-100])
    assert "damaged" in refusal(text="{")
    assert "damaged" in refusal(data=b"junk", text=json.dumps(metadata | {"llarp": {}}))
    assert "lacks the spaces" in refusal(text=json.dumps({"env_spec": "{}"}))
    assert "other actions" in refusal("Lift-v0")
    assert "other actions" in refusal("Robot-v0")
    assert llarp("train", *SMALL, "run.demonstrations=set")[0] == 2
    assert llarp("record", "policy=random", "out=set")[0] == 2
    assert Path("set/data/main_data.hdf5").read_bytes() == whole
