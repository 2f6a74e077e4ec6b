"""A result is replaced only in a place that the user names."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imageio.v3 as iio
import pytest

import llarp as package
from llarp.storage import numbered

BRIEF = "splits=[train]", "count=1", "gif_episodes=0", "report_frames=0"


def records(folder):
    return [json.loads(line) for line in Path(folder, "episodes.jsonl").read_text().splitlines()]


def test_each_evaluation_gets_its_own_folder(llarp):
    for count in (3, 1):
        assert llarp("eval", "policy=planner", *BRIEF, f"count={count}")[0] == 0
    assert {f.name: len(records(f)) for f in Path("runs/eval").iterdir()} == {"planner": 3, "planner-2": 1}


def test_an_agent_that_has_changed_or_is_being_scored_meanwhile_keeps_both_results(llarp):
    class Mine:
        def __init__(self, skill, meanwhile=None):
            self.skill = skill
            self.meanwhile = [meanwhile] if meanwhile else []

        def act(self, turn):
            if self.meanwhile:
                package.evaluate(self.meanwhile.pop(), BRIEF)
            return [self.skill]

    package.evaluate(Mine(0, meanwhile=Mine(1)), BRIEF)
    package.evaluate(Mine(2), BRIEF)
    played = [records(f"runs/eval/Mine{number}")[0]["skills"][0] for number in ("", "-2", "-3")]
    assert len(set(played)) == 3


def test_writers_at_one_moment_get_a_file_each(tmp_path):
    contents = [bytes([number]) for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        files = list(pool.map(lambda content: numbered.new_file(tmp_path / "a.gif", content), contents))
    assert [file.read_bytes() for file in files] == contents


def test_what_is_set_aside_never_replaces_what_was_before(tmp_path):
    for text in "ab":
        (tmp_path / "t.md").write_text(text)
        (tmp_path / "best").mkdir()
        (tmp_path / "best/x").write_text(text)
        numbered.set_aside(tmp_path / "t.md")
        numbered.set_aside(tmp_path / "best")
    kept = {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    assert kept == {
        "t-earlier.md": "a",
        "t-earlier-2.md": "b",
        "best-earlier/x": "a",
        "best-earlier-2/x": "b",
    }


def test_reports_and_replays_are_numbered(llarp):
    for agent in ("planner", "random"):
        llarp("eval", f"policy={agent}", *BRIEF, f"out={agent}")
        assert (llarp("report", agent)[0], llarp("replay", agent, "train/0/0")[0]) == (0, 0)
    for number, agent in (("", "planner"), ("-2", "random")):
        assert f'"name":"{agent}"' in Path(f"runs/report{number}.html").read_text("utf-8")
        assert len(iio.imread(f"runs/replay{number}.gif")) == records(agent)[0]["steps"] + 1


@pytest.mark.parametrize(
    ("words", "frames"), [([], {"play": 2, "play-2": 3}), (["out=runs/a.gif"], {"a": 3})]
)
def test_a_session_of_play_replaces_only_a_named_video(llarp, monkeypatch, words, frames):
    typed = iter(["nav sofa", "q", "nav sofa", "nav sink", "q"])
    monkeypatch.setattr("builtins.input", lambda *_: next(typed))
    assert [llarp("play", *words)[0] for _ in range(2)] == [0, 0]
    assert {file.stem: len(iio.imread(file)) for file in Path("runs").iterdir()} == frames
