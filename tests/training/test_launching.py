"""Launchers and machines that are not as expected get a message, and no traceback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

import pytest
from processes import SMOKE

import language_rearrangement

JOB = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
PLANNER = "eval", "policy=planner", "splits=[train]", "count=1", "out=out", "gif_episodes=0"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"RANK": "", "MASTER_PORT": ""}, "no RANK and no MASTER_PORT"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a number"),
        ({"RANK": "2"}, "RANK must be a number from 0 to 1"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT must be"),
    ],
)
def test_partial_or_wrong_rank_variables_are_named(llarp, changed, message):
    with patch.dict(os.environ, JOB | changed):
        code, printed = llarp("train", *SMOKE)
    assert (code, message in printed) == (2, True)


def test_a_taken_port_is_named(llarp):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with patch.dict(os.environ, JOB | {"MASTER_PORT": port}):
            code, printed = llarp("train", *SMOKE, "rank_timeout=3")
    assert (code, f"{port} is taken" in printed) == (2, True)


@pytest.mark.slow
def test_it_runs_where_neither_the_installation_nor_home_can_be_written(tmp_path):
    """Files stand where the folders would be made, so that this holds for root too."""
    source, skipped = Path(language_rearrangement.__file__).parent, shutil.ignore_patterns("__pycache__")
    for module in shutil.copytree(source, tmp_path / source.name, ignore=skipped).rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    variables = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-m", "llarp", *PLANNER], cwd=tmp_path, env=variables, check=True)
    assert json.loads((tmp_path / "out/results.json").read_text())["splits"]["train"]["success"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("module", ["language_rearrangement", "yaml", "numpy", "torch"])
def test_ctrl_c_during_any_import_is_one_line_even_if_the_library_raises_something_else(tmp_path, module):
    script = f"""
import signal, sys
class Interrupts:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialisation failed") from None
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupts())
from llarp.cli import main
sys.exit(main(["train", "preset=smoke"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (
        130,
        "llarp train: interrupted.\n",
        [],
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", *SMOKE, "ppo.num_envs=1e6"], "at most 16,384"),
        (["train", *SMOKE, "policy.head_width=1e7"], "at most 16,384"),
        (["train", *SMOKE, "ppo.num_envs=1e4", "policy.image_size=2048"], "GiB of memory"),
        (["train", *SMOKE, "policy.language=random:99x99968x99999x4x4"], "GiB of memory"),
        (["train", *SMOKE, "run.eval_episodes=1e6"], "limit is 250,000"),
        ([*PLANNER, "count=1000000"], "limit is 250,000"),
        (["eval", "policy=random", "env=BabyAI-GoToObj-v0", "count=1000000"], "limit is 250,000"),
        (["episodes", "count=1000000"], "limit is 250,000"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_under_a_stated_limit(llarp, words, message):
    with patch("psutil.virtual_memory") as memory, patch("psutil.swap_memory") as swap:
        memory().total, swap().total = 64 << 30, 0
        code, printed = llarp(*words)
    assert (code, message in printed, list(Path().iterdir())) == (2, True, [])


def test_results_record_the_software_the_device_and_the_precision(llarp):
    _, printed = llarp("train", *SMOKE, "run.total_steps=1", "precision=bf16")
    assert re.search(r"Running on cpu \(.+\), in\s+bf16", printed, re.DOTALL)
    for precision in ("fp32", "bf16"):
        _, printed = llarp(*PLANNER, "policy=run", f"precision={precision}", "device=cpu")
        assert re.search(rf"Played on cpu \(.+\), in\s+{precision}", printed, re.DOTALL)
        results = json.loads(Path("out/results.json").read_text())
        assert (results["precision"], results["device"][:3]) == (precision, "cpu")
        assert results["versions"]["torch"] == metadata.version("torch")


@pytest.mark.parametrize("preset", ["paper", "paper_fast"])
def test_a_preset_for_gpus_is_refused_where_the_driver_fails(llarp, tmp_path, monkeypatch, preset):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    code, printed = llarp("train", f"preset={preset}")
    assert (code, "give device=cpu" in printed, list(tmp_path.glob("runs/*/*"))) == (2, True, [])
