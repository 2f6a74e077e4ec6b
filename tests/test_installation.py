"""The package as pip installs it, used from outside the checkout. The dependencies are this environment's."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_holds_every_file_and_trains_outside_the_checkout(tmp_path):
    packages, junk = (
        ("habitat_configs", "language_rearrangement", "llarp", "llarp_base"),
        shutil.ignore_patterns("__pycache__"),
    )
    for name in packages:
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=junk)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    files = {p.relative_to(tmp_path / "source") for p in (tmp_path / "source").glob("*/**/*") if p.is_file()}

    venv.create(tmp_path / "env")
    python, (installed,) = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("*/site-packages")
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"], cwd=tmp_path, check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    assert [file for file in files if not (installed / file).is_file()] == []

    # A plain path entry leaves out the hook through which this environment finds the checkout.
    (installed / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(tmp_path / "source")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = tmp_path / "env/bin/llarp", "train", "preset=smoke", "run.total_steps=1", "run.eval_episodes=1"
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "runs/smoke/eval/report.html").exists()
