"""Through the real client. Offline runs are read back from the files that it writes."""

import json
import struct
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import loopback
from processes import SMOKE, TRAIN, metrics, run, torchrun, weights
from wandb.proto.wandb_internal_pb2 import Record

WATCHED = *SMOKE, "wandb.mode=auto", "run.validate_every=300", "run.validation_episodes=1", "ppo.anneal=false"
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def logged_out(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def history(folder):
    """The rows of the folder's one offline run, whose file is a LevelDB log of records."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, at, payload, rows = path.read_bytes(), _HEADER, b"", []
    while at + _HEADER <= len(content):
        _, size, part = struct.unpack_from("<IHB", content, at)
        payload, at = payload + content[at + _HEADER : at + _HEADER + size], at + _HEADER + size
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
        if part in (1, 4):
            record, payload = Record.FromString(payload), b""
            if items := record.history.item:
                rows.append({i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items})
    return path.parent, rows


def test_two_ranks_and_a_restart_make_one_offline_run_with_everything_in_it(llarp, tmp_path):
    printed = run(tmp_path, *torchrun(2), TRAIN, *WATCHED, "run.total_steps=400")
    assert printed.count("wandb sync run/wandb/offline-run-") == 1
    first, _ = history(tmp_path / "run")
    assert llarp("train", *WATCHED, "run.total_steps=700", "run.eval_episodes=1")[0] == 0
    folder, (*rows, final) = history(tmp_path / "run")
    assert folder.name.rpartition("-")[2] == first.name.rpartition("-")[2]

    lines = metrics(tmp_path / "run")
    assert [{key: row[key] for key in line} for row, line in zip(rows, lines, strict=True)] == lines
    assert [row["_step"] for row in rows] == [line["steps"] for line in lines]
    assert {"kl", "clip_fraction", "explained_variance", "invalid_rate", "collect_seconds"} <= set(rows[0])
    validated = [row for row in rows if "validation/context" in row]
    assert [row["steps"] // 300 for row in validated] == [1, 2]
    results = json.loads((tmp_path / "run/eval/results.json").read_text())
    assert (final["steps"], final["eval/total"]) == (lines[-1]["steps"], results["total"])
    for row, prefix in ((validated[0], "validation"), (final, "eval")):
        assert (folder / "files" / row[f"{prefix}/video.path"]).read_bytes().startswith(b"GIF")
        assert len(json.loads((folder / "files" / row[f"{prefix}/episodes.path"]).read_text())["data"]) == 11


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
