"""What a part measures is saved with the policy, and never reaches the optimiser."""

import math

import pytest
import safetensors.torch
import torch
from tiny import FEATURED, as_mapping
from torch.testing import assert_close

import llarp

SHORT = {"preset": "smoke", "run.eval_episodes": 0, "ppo.num_envs": 4, "task.pool": 8, "run.total_steps": 180}
SHORT |= as_mapping(FEATURED)


class Tally(llarp.Extension):
    learning_rate_scale = 1.0

    def __init__(self, policy):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("least", torch.tensor(math.inf))
        self.register_buffer("examples", torch.zeros(3), persistent=False)

    def after_update(self, spans, optimise, rng, ranks):
        self.steps = torch.cat([self.steps, torch.tensor([len(spans.steps["skill"])])])
        optimise(self.weight.square())
        return {}


llarp.register_extension("tally", Tally)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = {"policy.extensions": ["tally"]}
    return folder, *llarp.train(SHORT | settings | {"run.imitation_steps": 180, "run.dir": str(folder)})


def test_weight_decay_leaves_what_was_measured(run, tmp_path):
    # With so many examples validity keeps its moments, and with no `new_view` it labels no more.
    policy = llarp.Policy.from_pretrained(run[0])
    policy.step_features.validity.examples_A.fill_(100)
    policy.save_pretrained(tmp_path / "start")
    settings = {
        "run.start_from": str(tmp_path / "start"),
        "run.dir": str(tmp_path / "run"),
        "run.total_steps": 1,
    }
    settings |= {"ppo.weight_decay": 1, "policy.learned_validity.new_view": 0}
    before = policy.step_features.validity
    after = llarp.train(SHORT | settings).policy.step_features.validity
    assert after.examples_A.tolist() == [100] * 70
    assert after.moments_2C.equal(before.moments_2C)


@pytest.mark.parametrize("source", ["policy", "checkpoints"])
def test_statistics_come_back_with_the_policy_whatever_their_shape(run, source):
    folder, policy, metrics = run
    loaded = llarp.Policy.from_pretrained(
        folder / source if source == "policy" else max(folder.glob("checkpoints/*"))
    )
    assert loaded.tally.steps.cumsum(dim=0).tolist() == [line["steps"] for line in metrics]
    assert loaded.tally.least == math.inf
    owners = {name.split(".")[-2] for name in loaded.statistics()}
    assert owners == {"validity", "relevance", "trust", "background", "tally"}
    assert_close(loaded.statistics(), policy.statistics(), atol=0, rtol=0)


def test_examples_stay_out_of_the_policy_and_one_saved_without_its_buffers_loads(run, tmp_path):
    run[1].save_pretrained(tmp_path)
    stored = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    assert "tally.examples" not in stored
    del stored["tally.steps"]
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    assert llarp.Policy.from_pretrained(tmp_path).tally.steps.tolist() == []
