import gc
import json
import os
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from helpers import loopback
from hypothesis import settings

pytest.register_assert_rewrite("meta_device", "pairings", "processes", "references", "tiny")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# As in sitecustomize.py, which only the jobs that the tests start import.
gc.set_threshold(100_000)

_DELETED = [
    name for name in ("recipes", "methods") if not (Path(__file__).parents[1] / "llarp" / name).is_dir()
]
# The releases' files and the manuals need every package.
collect_ignore = [*_DELETED, "released"] if _DELETED else []


@pytest.fixture(scope="session")
def official_folder():
    if not (folder := os.environ.get("LLARP_OFFICIAL_EPISODES")):
        pytest.skip("set LLARP_OFFICIAL_EPISODES to a folder of the published episode files")
    return Path(folder)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLARP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """It matters only when the power fails. The jobs that the tests start and kill still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def llarp(capsys, tmp_path, monkeypatch):
    """Runs the command in a scratch folder, and returns its exit code and all that it printed."""
    from llarp.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main([str(word) for word in words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def server(monkeypatch):
    """Answers from `script`: a reply, a status, a raw body, both, or None to hang. The last entry repeats."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            served.headers = self.headers
            answer = served.script[min(len(served.requests), len(served.script)) - 1]
            if answer is None:
                ended.wait()
                return
            status, answer = answer if isinstance(answer, tuple) else (200, answer)
            self.send_response(answer if isinstance(answer, int) else status)
            self.end_headers()
            reply = json.dumps({"choices": [{"message": {"content": str(answer)}}]}).encode()
            self.wfile.write(answer if isinstance(answer, bytes) else reply)

    monkeypatch.setattr("llarp.evaluation.chat.endpoint._FIRST_PAUSE", 0)
    with loopback(Handler, monkeypatch) as served:
        served.requests, served.setting = [], f"agent.endpoint=http://127.0.0.1:{served.server_port}/v1/"
        yield served
        ended.set()
