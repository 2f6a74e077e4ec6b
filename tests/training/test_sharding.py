"""A frozen model that is split over two Gloo ranks."""

import json
from pathlib import Path

import pytest
from families import saved, tiny_model
from processes import SMOKE, run, torchrun
from tiny import FEATURED

pytestmark = pytest.mark.slow
WORDS = *SMOKE, *FEATURED, "shard=true", "run.total_steps=60", "ppo.num_envs=2"
WORDS += "run.eval_episodes=1", "task.patience=5"
# In bf16, the fast path of the unsharded model rounds differently.
WORDS += ("precision=fp32",)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    saved(tiny_model("llama"), folder / "model")
    run(folder, *torchrun(2), Path(__file__).with_name("sharding_checks.py"), *WORDS)
    return folder


def findings(folder):
    return [
        case for rank in (0, 1) for case in json.loads((folder / f"rank{rank}.json").read_text()).values()
    ]


def test_ranks_with_unequal_episodes_give_the_gradient_of_one_unsharded_process(folder):
    assert [case["error"] < 1e-3 for case in findings(folder)] == [True] * 4


def test_each_rank_holds_half_of_the_layers_weights_and_never_more_than_one_layer_whole(folder):
    for case in findings(folder):
        half_a_layer = 1 / 2 / case["layers"]
        assert (case["share"], case["peak_share"]) == pytest.approx((1 / 2, 1 / 2 + half_a_layer))


def test_a_sharded_run_trains_and_scores_as_its_policy_does_unsharded(folder, llarp):
    assert (
        llarp("eval", f"policy={folder / 'run'}", "count=1", "precision=fp32", "out=alone", "gif_episodes=0")[
            0
        ]
        == 0
    )
    played = [
        [json.loads(line)["skills"] for line in (its / "episodes.jsonl").read_text().splitlines()]
        for its in (folder / "run/eval", folder / "again", Path("alone"))
    ]
    assert played[0] == played[1] == played[2]
