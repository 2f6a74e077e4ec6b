"""Fills the page's template. All data travels as JSON, and the page's script only ever sets it as text."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from llarp.common.interface import Interface
from llarp.evaluation import animation
from llarp.evaluation.report import run_settings
from llarp.evaluation.report.comparison import Method, compare, mean_curve
from llarp.evaluation.report.published import PAPER
from llarp.evaluation.runner import Played
from llarp.evaluation.spec import AgentSpec
from llarp_base import storage

_USUAL_SIZE = 224
_SHARP_UP_TO = 128
"""A smaller frame is kept without loss, since every pixel shows."""


def illustrated(results: Sequence[Played], count: int) -> list[int]:
    """Which episodes get frames: in turn from each split, and each of its outcomes."""
    kinds: dict[str, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, played in enumerate(results):
        kinds[played.episode.split][played.cause].append(index)
    return sorted(_in_turns(_in_turns(by_cause.values()) for by_cause in kinds.values())[:count])


def _in_turns(queues: Iterable[list[int]]) -> list[int]:
    return [index for turn in zip_longest(*queues) for index in turn if index is not None]


def views(
    shown: Sequence[Played], make_env: animation.MakeEnv, spec: AgentSpec, interface: Interface, rows: int
) -> Iterator[animation.View]:
    """With the frames that the agent got. For one that gets none, they show the world."""
    drawn = spec.image_size if spec.frame_size else _USUAL_SIZE
    side = spec.frame_size or drawn
    for view in animation.replay(shown, make_env, drawn, rows, with_planner=True):
        frames = (
            np.asarray(Image.fromarray(f).resize((side * interface.cameras, side))) for f in view.frames
        )
        yield view._replace(frames=[0 * frame if spec.is_blind else frame for frame in frames])


def caption(is_blind: bool, was_shown: bool) -> str:
    if is_blind:
        return "This policy is blind: every frame that it gets is black."
    return "The frame as the agent got it." if was_shown else "The agent was not shown this frame."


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
    pictured: Iterable[tuple[int, animation.View]] = (),
    about_frames: str = "",
    reliance: Mapping[str, Any] | None = None,
) -> str:
    """`pictured` has the index of an episode, and its view. `reliance` is from `llarp explain`."""
    images: dict[str, int] = {}
    shown = {
        index: {
            "frames": [images.setdefault(_as_url(f), len(images)) for f in view.frames],
            "planner": view.planner,
        }
        for index, view in pictured
    }
    is_the_benchmark = any(split in PAPER["LLaRP"] for m in methods for split in m.summaries[0]["splits"])
    data = {
        "methods": [its | _of_the_run(method) for its, method in zip(compare(methods), methods, strict=True)],
        "paper": PAPER["LLaRP"] if is_the_benchmark else None,
        "caption": about_frames,
        "reliance": reliance,
        # An environment's info may hold anything, so it stays in episodes.jsonl.
        "episodes": [
            {**episode, "info": None, "frames": None, **shown.get(index, {})}
            for index, episode in enumerate(episodes)
        ],
        "images": list(images),
    }
    html, script = (
        files("llarp.evaluation.report").joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.js")
    )
    as_text = storage.as_json(data, separators=(",", ":")).replace("<", "\\u003c")
    return html.replace("SCRIPT", script, 1).replace("{DATA}", as_text, 1)


def _of_the_run(method: Method) -> dict[str, Any]:
    """Of several seeds: their mean losses, and each one's value of a setting in which they differ."""
    summaries = method.summaries
    settings = list(map(run_settings.shown, summaries))
    losses = [summary.get("losses") or {} for summary in summaries]
    return {
        "settings": {
            key: " | ".join(dict.fromkeys(its.get(key, "") for its in settings)) for key in settings[0]
        },
        "losses": {name: mean_curve([its.get(name) for its in losses]) for name in losses[0]},
        "random_play": summaries[0].get("random_play") or {},
    }


def _as_url(frame: np.ndarray) -> str:
    kind = "png" if len(frame) <= _SHARP_UP_TO else "jpeg"
    Image.fromarray(frame).save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
