"""The GPU path, against the CPU's answers. `make gpu` runs these."""

import numpy as np
import pytest
import torch
from processes import SMOKE, TRAIN, metrics, run, torchrun
from tiny import FEATURED, TIED, VARIANTS, collectors_of, tiny_env, tiny_policy, whole

from llarp import Actor, Policy
from llarp.rl.collection import collect

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("variant", [*VARIANTS, "tied"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.02), ("bf16", 0.2)])
def test_a_gpu_decides_as_the_cpu_does(tmp_path, variant, precision, tolerance):
    env = tiny_env()
    on_cpu, observation = tiny_policy(env, **VARIANTS.get(variant, TIED)), env.reset(seed=0)[0]
    on_cpu.save_pretrained(tmp_path)
    on_gpu = Policy.from_pretrained(tmp_path, device="cuda", precision=precision)
    one, other = (
        Actor(p, 4).observe(observation, dict.fromkeys(range(4)))[0].exp().cpu() for p in (on_cpu, on_gpu)
    )
    assert (one - other).abs().sum(dim=1).max() < tolerance


@pytest.mark.parametrize("compiled", [False, True])
def test_overlapped_acting_equals_the_training_pass_and_never_stalls_the_host(tmp_path, compiled):
    tiny_policy(tiny_env()).save_pretrained(tmp_path)
    policy, rng = Policy.from_pretrained(tmp_path, device="cuda", precision="fp32"), np.random.default_rng(0)
    collectors = collectors_of([tiny_env(patience=6) for _ in range(2)], policy, compile=compiled)
    collect(collectors, 40, rng)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rollout = collect(collectors, 12, rng)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    spans = whole(rollout)
    torch.testing.assert_close(policy(spans).values_N, spans.steps["value"], atol=1e-3, rtol=0)


def test_a_run_moves_from_a_gpu_to_the_cpu(llarp):
    assert llarp("train", *SMOKE, *FEATURED, "device=cuda", "ppo.env_groups=2")[0] == 0
    code, printed = llarp(
        "train", *SMOKE, *FEATURED, "ppo.env_groups=2", "run.total_steps=900", "run.eval_episodes=1"
    )
    assert (code, "device was cuda and is now cpu" in printed) == (0, True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_together(tmp_path):
    run(tmp_path, *torchrun(2), TRAIN, *SMOKE, *FEATURED, "device=cuda")
    assert metrics(tmp_path / "run")[0]["steps"] > 8 * 16
