"""What the first release wrote still opens, and means what it did. `stored_v1.py` wrote these files."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from processes import metrics
from released import stored_v1

from language_rearrangement import read_episodes
from llarp import Policy

V1 = Path(__file__).parent / "v1"


def stored_json(name):
    return json.loads((V1 / name).read_text())


@pytest.mark.parametrize("name", ["flat", "paper"])
def test_a_policy_gives_the_same_probabilities(name):
    then = np.load(V1 / f"policies/{name}.npy")
    assert np.ptp(then, axis=(0, 1)).max() > 2e-4, "its inputs must matter"
    assert stored_v1.probabilities(V1 / "policies" / name) == pytest.approx(then, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", stored_v1.EPISODE_FILES)
def test_episodes_read_the_same(name):
    def numbers_rounded(records):
        return json.loads(json.dumps(records), parse_float=lambda text: round(float(text), 5))

    then = stored_json("episodes_read.json")[name]
    assert numbers_rounded(stored_v1.described(read_episodes(V1 / name))) == numbers_rounded(then)


@pytest.mark.usefixtures("as_released")
def test_a_run_on_a_wrapped_benchmark_keeps_its_numbered_skills_and_goes_on(llarp, tmp_path):
    gymnasium.register(
        "Limited-v0", lambda: TimeLimit(gymnasium.make("LanguageRearrangement-v0", image_size=32), 9)
    )
    shutil.copytree(V1 / "wrapped", tmp_path / "wrapped")
    for steps in (50, 100):
        assert llarp("train", "config=wrapped/config.yaml", f"run.total_steps={steps}")[0] == 0
    losses = [line["loss"] for line in metrics(tmp_path / "wrapped")]
    assert losses == pytest.approx(stored_json("wrapped_losses.json"), abs=1e-4)
    assert (
        llarp("eval", "policy=wrapped", "count=1", "num_envs=2", "report_frames=0", "gif_episodes=0")[0] == 0
    )


def test_a_checkpoint_file_is_the_policy_of_its_run():
    policy = Policy.from_pretrained(max(V1.glob("wrapped/checkpoints/*")))
    torch.testing.assert_close(policy.state_dict(), Policy.from_pretrained(V1 / "wrapped").state_dict())
