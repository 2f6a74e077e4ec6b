"""Fills the page's template. All data travels as JSON, and the page's script only ever sets it as text."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

import imageio.v3 as iio

from language_rearrangement import storage
from language_rearrangement.worlds import Frames
from llarp.evaluation.report.comparison import Method, compare
from llarp.evaluation.report.published import PAPER
from llarp.evaluation.runner import Played

FRAME_SIZE = 224


def illustrated(results: Sequence[Played], count: int) -> list[int]:
    """Which episodes get frames: in turn from each split, and each of its outcomes."""
    kinds: dict[str, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, played in enumerate(results):
        kinds[played.episode.split][played.cause].append(index)
    return sorted(_in_turns(_in_turns(by_cause.values()) for by_cause in kinds.values())[:count])


def _in_turns(queues: Iterable[list[int]]) -> list[int]:
    return [index for turn in zip_longest(*queues) for index in turn if index is not None]


def check_replaceable(path: Path) -> None:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return b"<title>llarp report</title>" in file.read(1000)

    storage.check_replaceable(path, "a report", is_ours)


def write_page(path: Path, methods: Sequence[Method]) -> None:
    check_replaceable(path)
    storage.write_atomically(path, filled(methods))


def filled(
    methods: Sequence[Method],
    episodes: Sequence[Mapping[str, Any]] = (),
    frames: Iterable[tuple[int, Sequence[Frames]]] = (),
) -> str:
    """`frames` has the index of an episode, and its frames."""
    images: dict[bytes, int] = {}
    shown = {
        index: [
            images.setdefault(iio.imwrite("<bytes>", f, extension=".jpeg", quality=75), len(images))
            for f in its
        ]
        for index, its in frames
    }
    data = {
        "methods": compare(methods),
        "paper": PAPER["LLaRP"],
        "episodes": [{**episode, "frames": shown.get(index)} for index, episode in enumerate(episodes)],
        "images": [base64.b64encode(image).decode() for image in images],
    }
    html, script = (
        files("llarp.evaluation.report").joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.js")
    )
    as_text = storage.as_json(data, separators=(",", ":")).replace("<", "\\u003c")
    return html.replace("SCRIPT", script, 1).replace("{DATA}", as_text, 1)
