"""What happens when a run needs more memory than there is."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from tiny import SMOKE, rollouts, tiny_env, tiny_policy

from llarp import InputError
from llarp.config.parsing import train_settings
from llarp.models.identity import Identity
from llarp.training import footprint

SEVEN_B = "policy.language=random:32x4096x11008x32x32"
# Four square projections, three wide ones and two norms in a layer. Then the embeddings and the last norm.
IN_EIGHT_LAYERS = 8 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 4096 * 4096 + 4096


def bytes_of_eight_layers(*words, ranks=1):
    settings = train_settings(["preset=smoke", "device=cpu", SEVEN_B, "policy.layers=8", *words])
    return footprint.check_weights(settings, Identity({}, {}), ranks)


def test_weights_are_counted_without_loading_them_and_a_machines_ranks_share_its_memory(monkeypatch):
    monkeypatch.setenv("LLARP_MEMORY_MB", "8192")
    assert bytes_of_eight_layers("precision=fp32") == 4 * IN_EIGHT_LAYERS
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert bytes_of_eight_layers("precision=bf16", "shard=true", ranks=4) == 2 * IN_EIGHT_LAYERS / 4
    with pytest.raises(InputError, match=r"the language model of 4 ranks would take at least 12\.2 GiB"):
        bytes_of_eight_layers("precision=bf16", ranks=4)


def test_with_a_gpu_it_is_the_gpus_memory_that_counts(monkeypatch):
    monkeypatch.setattr(footprint, "choose_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=4 << 30))
    monkeypatch.setenv("LLARP_MEMORY_MB", "1024")
    assert bytes_of_eight_layers("precision=bf16") == 2 * IN_EIGHT_LAYERS
    with pytest.raises(InputError, match=r"the GPU has 4\.0"):
        bytes_of_eight_layers("precision=fp32")


def test_the_bound_on_a_rollout_is_near_what_one_holds_and_no_more():
    env = tiny_env(SMOKE.ppo.num_envs)
    policy = tiny_policy(env)
    rollout = rollouts(env, policy)(SMOKE.ppo.rollout_steps)
    held = rollout.segments[0].trajectory.slots.store.columns["features"].nbytes
    assert held / 2 < footprint.check_rollout(SMOKE, policy.vision, cameras=1) <= held


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([SEVEN_B], "policy.layers"),
        (["policy.image_size=512", "ppo.num_envs=64", "ppo.rollout_steps=2048"], "ppo.rollout_steps"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_settings_to_lower_and_leaves_nothing(
    llarp, monkeypatch, words, named
):
    monkeypatch.setenv("LLARP_MEMORY_MB", "4096")
    for command, expected in (("train", 2), ("doctor", 1)):
        code, printed = llarp(command, "preset=smoke", "device=cpu", "run.dir=run", *words)
        printed = " ".join(printed.split())
        assert (code, "this machine has 4.0" in printed, named in printed) == (expected, True, True)
    assert not list(Path().glob("run/*.yaml"))


def allocate_an_exabyte(_words):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("failure", "place"),
    [
        (allocate_an_exabyte, "this machine"),
        (MemoryError(), "this machine"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "the GPU"),
        (RuntimeError("CUDA error: out of memory"), "the GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "the GPU"),
    ],
)
def test_running_out_of_memory_says_where_and_what_to_lower(llarp, failure, place):
    with patch("llarp.cli.dispatch.dispatch", side_effect=failure):
        code, printed = llarp("train")
    assert (code, f"{place} ran out of memory" in printed, "ppo.num_envs" in printed) == (1, True, True)
