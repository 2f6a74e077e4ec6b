"""Starts, watches and kills real training jobs on this machine."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from helpers import wait_until

TRAIN = Path(__file__).parents[1] / "train.py"
SMOKE = "preset=smoke", "run.dir=run", "run.eval_episodes=0", "device=cpu"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, *more, port=None):
    address = "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"
    return sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *more


def launcher(ranks):
    return torchrun(ranks) if ranks > 1 else (sys.executable,)


@contextmanager
def started(folder, *command):
    """Kills whatever is left of the job on the way out."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),
    }
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job:
        try:
            yield job
        finally:
            kill(job)


def kill(job):
    if job.poll() is None:
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()


def finish(job):
    printed = job.communicate(timeout=300)[0]
    return job.returncode, printed


def run(folder, *command):
    with started(folder, *command) as job:
        code, printed = finish(job)
    assert code == 0, printed
    return printed


def weights(folder):
    return (folder / "policy/model.safetensors").read_bytes()


def metrics(folder):
    """Without the figures that depend on the clock or the allocator."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if "second" not in k and k != "memory_mb"} for line in lines]


def assert_follows(folder, curve):
    """`curve` is the metrics.jsonl of a release's run."""
    stored = [json.loads(line) for line in curve.read_text().splitlines()]
    assert len(stored) > 2
    for now, then in zip(metrics(folder), stored, strict=True):
        keys = [key for key in then if key.endswith("loss") or key in ("steps", "entropy", "kl")]
        assert [now[key] for key in keys] == pytest.approx([then[key] for key in keys], rel=1e-3, abs=1e-4)


def assert_kills_change_nothing(folder, ranks, *words):
    """LLARP_KILLS says how often the run is killed."""
    kills = int(os.environ.get("LLARP_KILLS", 1))
    command = *launcher(ranks), TRAIN, *words, f"run.total_steps={ranks * (800 + 400 * kills)}"
    config, rng = folder / "run/config.yaml", random.Random(ranks)

    def updates():
        return (folder / "run/metrics.jsonl").read_bytes().count(b"\n")

    for _ in range(kills):
        before = config.exists() and config.stat().st_mtime_ns
        with started(folder, *command, "run.checkpoint_every=1") as job:
            wait_until(lambda before=before: config.exists() and config.stat().st_mtime_ns != before)
            # At any point of the next two updates, however fast this machine is.
            done, began = updates(), time.perf_counter()
            wait_until(lambda done=done: updates() > done)
            time.sleep(rng.uniform(0, 2) * (time.perf_counter() - began))
            assert job.poll() is None
            kill(job)
    run(folder, *command)
    run(folder, *command, "run.dir=unbroken", "run.checkpoint_every=5")
    assert weights(folder / "run") == weights(folder / "unbroken")
    assert metrics(folder / "run") == metrics(folder / "unbroken")
