"""Where an evaluation's files go. Only in a folder that the user names does it replace another."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from llarp.config.settings import EvalSettings
from llarp.evaluation import animation, results
from llarp.evaluation.report import page
from llarp.storage import numbered
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.storage import check_replaceable, has_keys, user_path

EVALUATIONS = Path("runs/eval")
_VIDEOS = "episodes.gif", "episodes.mp4"


def digest_of(
    settings: EvalSettings, summary: Mapping[str, Any], records: Sequence[Mapping[str, Any]]
) -> str:
    """Two evaluations have the same one only if either can stand for the other."""
    agent = str(_identity(str(settings.policy)))
    asked = dataclasses.asdict(settings) | {"policy": agent, "out": None}
    found = {**summary, "agent": agent, "seconds": None}
    digest = hashlib.sha256()
    # An environment's info may hold a clock.
    for part in (asked, found, *({**record, "info": None} for record in records)):
        digest.update(json.dumps(part, default=str).encode())
    return digest.hexdigest()


def take_default(agent: str) -> Path:
    """A new folder, named after the agent."""
    return numbered.new_folder(EVALUATIONS / (_identity(agent).name.replace(":", ".") or "agent"))


def set_aside(folder: Path, digest: str) -> None:
    """The evaluation in `folder`, unless it is this very result."""
    if (folder / "results.json").exists() and _summary(folder).get("digest") != digest:
        numbered.set_aside(folder)
        storage.make_folder(folder)


def claim(folder: Path, video: str | None) -> None:
    """`video` is the name of the one that will be written."""
    storage.make_folder(folder)
    what = "from an evaluation"
    check_replaceable(folder / "results.json", what, lambda path: has_keys(path.read_bytes(), "splits"))
    check_replaceable(folder / "episodes.jsonl", what, _is_of_played_episodes)
    page.check_replaceable(folder / "report.html")
    if video:
        check_replaceable(folder / video, what, lambda path: path == _earlier_video(folder))


def write(
    folder: Path,
    records: Sequence[Mapping[str, Any]],
    summary: Mapping[str, Any],
    pictures: Mapping[str, bytes | str],
) -> None:
    video = next((name for name in _VIDEOS if name in pictures), None)
    content = {"format_version": results.FORMAT_VERSION, **summary, "video": video}
    # Two evaluations that end together take turns, so that the files are all of one.
    with storage.writing(folder), FileLock(folder / ".evaluation.lock"):
        earlier = _earlier_video(folder)
        claim(folder, video)
        storage.write_together(
            {
                folder / "episodes.jsonl": (storage.as_json(record) + "\n" for record in records),
                folder / "results.json": storage.as_json(content, indent=1) + "\n",
                **{folder / name: picture for name, picture in pictures.items()},
            }
        )
        if earlier and earlier.name != video:
            earlier.unlink()


def _identity(agent: str) -> Path:
    path = user_path(agent).resolve()
    return path.parent if path.name == "policy" else path


def _summary(folder: Path) -> dict[str, Any]:
    with suppress(InputError):
        return results.read_summary(folder)
    return {}


def _earlier_video(folder: Path) -> Path | None:
    name = _summary(folder).get("video")
    return folder / name if name in _VIDEOS and animation.is_ours(folder / name) else None


def _is_of_played_episodes(path: Path) -> bool:
    with path.open("rb") as file:
        return has_keys(file.readline(), "efficiency")
