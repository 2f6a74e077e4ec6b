"""Through the real client. Offline runs are read back from the files that it writes."""

import itertools
import json
import os
import re
import struct
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb_server
import yaml
from helpers import loopback
from processes import SMOKE, TRAIN, metrics, run, torchrun, weights
from wandb.proto.wandb_internal_pb2 import Record

from llarp.training import wandb_mirror

WATCHED = *SMOKE, "wandb.mode=auto", "run.validate_every=300", "run.validation_episodes=1", "ppo.anneal=false"
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def logged_out(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def offline_records(folder):
    """Of the folder's one offline run, whose file is a LevelDB log."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, at, payload, records = path.read_bytes(), _HEADER, b"", []
    while at + _HEADER <= len(content):
        _, size, part = struct.unpack_from("<IHB", content, at)
        payload, at = payload + content[at + _HEADER : at + _HEADER + size], at + _HEADER + size
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
        if part in (1, 4):
            records, payload = [*records, Record.FromString(payload)], b""
    return path.parent, records


def history(folder):
    its_folder, records = offline_records(folder)
    rows = (
        {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in r.history.item} for r in records
    )
    return its_folder, list(filter(None, rows))


@pytest.mark.slow
def test_two_ranks_and_a_restart_make_one_offline_run_with_everything_in_it(llarp, tmp_path):
    printed = run(tmp_path, *torchrun(2), TRAIN, *WATCHED, "run.total_steps=400")
    assert printed.count("wandb sync run/wandb/offline-run-") == 1
    first, _ = history(tmp_path / "run")
    assert llarp("train", *WATCHED, "run.total_steps=700", "run.eval_episodes=1")[0] == 0
    folder, (*rows, final) = history(tmp_path / "run")
    assert folder.name.rpartition("-")[2] == first.name.rpartition("-")[2]

    lines = metrics(tmp_path / "run")
    ended = list(itertools.accumulate(line["episodes"] for line in lines))
    # Each of the two ranks had 8 environments.
    warm = next(n for n, episodes in enumerate(ended) if episodes >= 16)
    assert (lines[0]["envs"], lines[-1]["envs"]) == (16, 8)
    for n, (row, line) in enumerate(zip(rows, lines, strict=True)):
        by_family = {key for key in line if key.startswith("success/")}
        assert line.keys() - row.keys() == (by_family if n < warm else set())
        assert all(row[key] == line[key] for key in line.keys() & row.keys())
        assert ("train/success" in row) == (n >= warm and "success" in line)
    assert [row["_step"] for row in rows] == [line["steps"] for line in lines]
    assert {"kl", "clip_fraction", "explained_variance", "invalid_rate", "collect_seconds"} <= set(rows[0])
    assert (rows[0]["losses/loss"], rows[0]["speed/seconds"]) == (lines[0]["loss"], rows[0]["seconds"])
    hidden = {r.metric.name for r in offline_records(tmp_path / "run")[1] if r.metric.options.hidden}
    assert {key for row in rows for key in row if not re.search("/|^_", key)} - hidden == {"steps"}
    validated = [row for row in rows if "validation/context" in row]
    assert [row["steps"] // 300 for row in validated] == [1, 2]
    results = json.loads((tmp_path / "run/eval/results.json").read_text())
    assert (final["steps"], final["eval/total"]) == (lines[-1]["steps"], results["total"])
    assert final["eval_efficiency/train"] == results["splits"]["train"]["efficiency"]
    for row, prefix in ((validated[0], "validation"), (final, "eval")):
        assert (folder / "files" / row[f"{prefix}/video.path"]).read_bytes().startswith(b"GIF")
        assert len(json.loads((folder / "files" / row[f"{prefix}/episodes.path"]).read_text())["data"]) == 11


def test_no_panel_shows_success_until_an_episode_has_ended_for_each_environment_of_all_ranks(
    tmp_path, monkeypatch
):
    lines = [{"steps": n, "envs": 4, "episodes": 1, "success": 1, "success/move": 1} for n in range(1, 6)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    its_run = Mock(config={"ppo": {"num_envs": 2}}, resumed=False)
    monkeypatch.setattr(wandb_mirror, "_open_run", lambda _: its_run)
    monkeypatch.setattr(wandb_mirror, "os", Mock())  # Its input ends at once.
    wandb_mirror.mirror(tmp_path)
    rows = [call.args[0] for call in its_run.log.call_args_list]
    for key, steps in {"success/move": [4, 5], "train/success": [4, 5], "success": [1, 2, 3, 4, 5]}.items():
        assert [row["steps"] for row in rows if key in row] == steps


@pytest.mark.slow
def test_a_refusing_server_means_offline_and_validation_leaves_training_alone(llarp, tmp_path, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(401)

    asked = []
    with loopback(Refusing, monkeypatch) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        assert llarp("train", *WATCHED)[0] == 0
    assert "/graphql" in asked
    assert len(history(tmp_path / "run")[1]) == len(metrics(tmp_path / "run"))
    assert llarp("train", *SMOKE, "ppo.anneal=false", "run.dir=unwatched")[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "unwatched")


@pytest.mark.parametrize("client", ["raise SystemExit(1)", "import time; time.sleep(600)"])
def test_a_client_that_crashes_or_hangs_costs_a_warning(llarp, tmp_path, monkeypatch, caplog, client):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=";" if sys.platform == "win32" else ":")
    assert llarp("train", *SMOKE, "wandb.mode=auto", "wandb.timeout=0.5")[0] == 0
    assert (metrics(tmp_path / "run")[-1]["steps"] >= 512, "W&B failed" in caplog.text) == (True, True)


@pytest.fixture
def online(monkeypatch):
    with loopback(wandb_server.Handler, monkeypatch) as server:
        server.runs, server.trials = {}, []
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


@pytest.mark.slow
def test_online_a_restart_goes_on_in_one_run_that_has_its_group_name_tags_and_notes(
    llarp, online, monkeypatch
):
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    monkeypatch.setenv("WANDB_RUN_GROUP", "overruled")
    monkeypatch.setenv("WANDB_NAME", "first try")
    words = "train", *SMOKE, "wandb.mode=auto", "--wandb.group=mine", "wandb.notes=${no} #1"
    for steps in (200, 500):
        assert llarp(*words, f"run.total_steps={steps}")[0] == 0
    (run,) = online.runs.values()
    assert [run[key] for key in ("groupName", "displayName", "tags", "notes")] == [
        "mine",
        "first try",
        ["a", "b"],
        "${no} #1",
    ]
    assert [(row["_step"], row["loss"]) for row in run["history"]] == [
        (line["steps"], line["loss"]) for line in metrics(Path("run"))
    ]
    assert not list(Path("run/wandb").glob("offline-*"))


@pytest.mark.slow
def test_the_real_agent_runs_the_documented_sweep_and_each_trial_has_a_folder(online, tmp_path, monkeypatch):
    online.sweep = yaml.safe_load((TRAIN.parent / "examples/sweep.yaml").read_text())
    tiny = {"preset": "smoke", "wandb.mode": "auto", "policy.step_layers": 1}
    tiny |= {"run.total_steps": 1, "run.eval_episodes": 0}
    for seed in (0, 1):
        chosen = {key: its.get("values", [None] * 2)[seed] for key, its in online.sweep["parameters"].items()}
        online.trials.append((f"trial{seed}", chosen | tiny))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    agent = sys.executable, "-m", "wandb", "agent", "--count=2", "me/llarp/s1"
    subprocess.run(agent, cwd=tmp_path, check=True, timeout=300)
    for seed in (0, 1):
        config = yaml.safe_load(
            (folder := tmp_path / f"runs/sweep-s1/trial{seed}").joinpath("config.yaml").read_text()
        )
        assert (config["run"]["seed"], config["policy"]["validity"]) == (seed, seed == 0)
        assert [row["loss"] for row in online.runs[f"trial{seed}"]["history"]] == [metrics(folder)[0]["loss"]]
