import hashlib
import re
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import loopback

from language_rearrangement.episodes import download

FILES = {name: name.encode() * 9000 for name in ("context.pickle", "train.pickle")}

pytestmark = pytest.mark.slow


@pytest.fixture
def mirror(monkeypatch):
    """Redirects as GitHub does. `faults` says how to spoil the next answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = served.faults.pop(0) if served.faults and "moved" in self.path else None
            content, asked = (
                FILES[self.path.rpartition("/")[2]],
                re.findall(r"\d+", self.headers["Range"] or ""),
            )
            start = int(asked[0]) if asked and fault != "no ranges" else 0
            status = 416 if start >= len(content) else 206 if start else 200
            self.send_response(302 if "moved" not in self.path else 500 if fault == "down" else status)
            self.send_header("Location", f"/moved{self.path}")
            body = (content.upper() if fault == "corrupt" else content)[start:] * ("moved" in self.path)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            sent = {"cut": body[:10_000], "down": b""}.get(fault, body)
            # Before it is written, since the command may end as soon as it is.
            served.sent += len(sent)
            self.wfile.write(sent)

    monkeypatch.setattr(
        download, "SHA256", {name: hashlib.sha256(c).hexdigest() for name, c in FILES.items()}
    )
    with loopback(Handler, monkeypatch) as served:
        served.faults, served.sent = [], 0
        served.command = "download", "out=mes données", f"source=http://127.0.0.1:{served.server_port}/x/"
        yield served


def held(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "mes données").glob("*.pickle")}


def test_a_broken_download_goes_on_where_it_stopped_and_no_byte_comes_twice(llarp, tmp_path, mirror):
    mirror.faults = ["cut", "cut", "down", "cut"]
    code, printed = llarp(*mirror.command)
    assert (code, "The same command goes on" in printed, held(tmp_path)) == (1, True, {})
    assert llarp(*mirror.command)[0] == 0
    assert list(held(tmp_path)) == ["context.pickle"]
    assert llarp(*mirror.command, "train=true")[0] == 0
    assert (held(tmp_path), mirror.sent) == (FILES, sum(map(len, FILES.values())))


def test_wrong_bytes_are_never_kept(llarp, tmp_path, mirror):
    mirror.faults = ["corrupt"] * 4
    code, printed = llarp(*mirror.command)
    assert (code, "SHA-256" in printed, held(tmp_path)) == (1, True, {})
    mirror.faults = ["cut", "no ranges"]
    assert llarp(*mirror.command)[0] == 0
    assert held(tmp_path) == {"context.pickle": FILES["context.pickle"]}


def test_someone_elses_file_is_left_alone(llarp, tmp_path, mirror):
    (tmp_path / "mes données").mkdir()
    (tmp_path / "mes données/context.pickle").write_text("mine")
    assert (llarp(*mirror.command)[0], held(tmp_path)) == (2, {"context.pickle": b"mine"})


def test_the_sums_are_those_of_the_published_files(official_folder):
    sums = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in official_folder.glob("*.pickle")
    }
    assert sums
    assert sums.items() <= download.SHA256.items()
