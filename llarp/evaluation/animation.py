"""Played episodes as pictures: their frames again, and a captioned GIF or MP4."""

import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as iio
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from language_rearrangement.worlds import Frames
from llarp.common.markup import one_line
from llarp.envs.protocol import Env, Expert, interface_of
from llarp.evaluation.agents import as_batch, is_the_benchmarks, name_of, skill_names
from llarp.evaluation.runner import Case, Played
from llarp.storage import numbered
from llarp_base import storage
from llarp_base.errors import InputError

SIZE = 336
_TOP = 60
_BOTTOM = 32
_CANVAS = SIZE, _TOP + SIZE + _BOTTOM
MOST_STEPS = 200
"""Of an episode that is drawn. A longer one shows its start."""
_STEP_MS = 600
_QUICK_STEP_MS = 60
_MOST_SLOW_STEPS = 64
"""Of an episode. A longer one is watched, and not read."""
_PAUSE_MS = 1800
_FONT_SIZE = 14
_WHITE = "#f0f0f0"
_GREEN = "#70e080"
_RED = "#ff8878"

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
MakeEnv = Callable[[Sequence[Case], int, int], Env]
"""From episodes, a number of rows and an image size."""


class View(NamedTuple):
    frames: list[Frames]
    """The first, and the one after each skill. Several cameras stand side by side."""
    planner: list[str]
    """Privileged: its choice before each skill."""


class Shot(NamedTuple):
    frame: Frames
    instruction: str
    status: str
    colour: str = _WHITE
    lingers: bool = False


def check_format(suffix: str) -> None:
    if suffix not in ("gif", "mp4"):
        raise InputError(f"a video is a gif or an mp4, not {suffix!r}.")
    if suffix == "mp4" and find_spec("imageio_ffmpeg") is None:
        raise InputError("MP4 needs an encoder. Run: pip install imageio-ffmpeg")


def showcase(results: Sequence[Played], count: int) -> list[Played]:
    """One episode of each family: its first success if it has one. Solved families come first."""
    chosen: dict[str, Played] = {}
    for played in sorted(results, key=lambda played: not played.success):
        chosen.setdefault(played.episode.family, played)
    return list(chosen.values())[:count]


def replay(
    shown: Sequence[Played], make_env: MakeEnv, size: int, rows: int = 1, with_planner: bool = False
) -> Iterator[View]:
    """Each episode again, at any size. `rows` are drawn together. One that comes out otherwise ends there."""
    for first in range(0, len(shown), rows):
        batch = shown[first : first + rows]
        views = [View([], []) for _ in batch]
        with closing(make_env([played.episode for played in batch], len(batch), size)) as env:
            observation, info = env.reset()
            for step in range(min(max(len(played.skills) for played in batch), MOST_STEPS) + 1):
                skills = {row: p.skills[step] for row, p in enumerate(batch) if step < len(p.skills)}
                for row in (row for row, played in enumerate(batch) if step <= len(played.skills)):
                    then = batch[row].frame_checksums[step - 1 : step] if step else []
                    if len(views[row].frames) < step or (then and then[0] != info["frame_checksum"][row]):
                        continue
                    others = observation["more_images"][row] if "more_images" in observation else ()
                    views[row].frames.append(np.hstack([observation["image"][row], *others]))
                if with_planner and isinstance(env, Expert) and is_the_benchmarks(env):
                    for row, skill in zip(skills, env.expert_skills(list(skills)), strict=True):
                        views[row].planner.append(name_of(skill, skill_names(env)))
                if skills:
                    # A row whose episode is over repeats one skill, which draws next to nothing.
                    observation, *_, info = env.step(as_batch(skills, len(batch), interface_of(env)))
        yield from views


def step_shot(frame: Frames, instruction: str, number: int, skill: str, valid: bool) -> Shot:
    return Shot(
        frame, instruction, f"{number}. {skill}" + " (invalid)" * (not valid), _WHITE if valid else _RED
    )


def shots(shown: Sequence[Played], make_env: MakeEnv, rows: int = 1) -> Iterator[Shot]:
    for (frames, _), played in zip(replay(shown, make_env, SIZE, rows), shown, strict=True):
        yield from shots_of(played, frames)


def shots_of(played: Played, frames: Sequence[Frames]) -> Iterator[Shot]:
    """`frames` are those of its start and of its first steps."""
    texts = accumulate(
        (played.instructions.get(str(step)) for step in range(len(frames))),
        lambda before, text: before if text is None else text,
        initial=played.episode.instruction,
    )
    _, first, *later = map(str, texts)
    if len(frames) == 1:
        yield with_outcome(Shot(frames[0], first, "start" if played.skills else "no plan"), played.success)
        return
    yield Shot(frames[0], first, "start", lingers=True)
    steps = enumerate(zip(frames[1:], later, played.names, played.valid, strict=False), start=1)
    *earlier, last = (step_shot(f, text, n, skill, valid) for n, (f, text, skill, valid) in steps)
    yield from earlier
    if len(played.skills) >= len(frames):
        last = last._replace(status=f"... {len(played.skills)}. {played.names[-1]}")
    if played.success or played.cause:
        yield with_outcome(last, played.success)
    else:
        yield last._replace(status=f"{last.status}: return {sum(played.rewards):.4g}", lingers=True)


def with_outcome(last: Shot, success: bool) -> Shot:
    outcome, colour = ("success", _GREEN) if success else ("failed", _RED)
    return last._replace(status=f"{last.status}: {outcome}", colour=colour, lingers=True)


class VideoFile:
    """The file that the user has named, or else a new one that is numbered after `default`."""

    def __init__(self, named: str | None, default: str) -> None:
        self._is_named = bool(named)
        self._path = storage.user_path(named or default)
        self._format = self._path.suffix.removeprefix(".")
        check_format(self._format)
        if named:
            storage.check_replaceable(self._path, "a video", is_ours)

    def make_folder(self) -> None:
        storage.make_folder(self._path.parent)

    def write(self, film: Sequence[Shot]) -> Path:
        content = encoded(film, self._format)
        if not self._is_named:
            return numbered.new_file(self._path, content)
        self.make_folder()
        storage.write_atomically(self._path, content)
        return self._path


def is_ours(video: Path) -> bool:
    """No one else's video has the size of ours, with its captions."""
    try:
        plugin: Any = "pillow" if video.suffix == ".gif" else "FFMPEG"
        height, width = iio.improps(video, index=0, plugin=plugin).shape[:2]
    except Exception:  # Each decoder fails in its own way.
        return False
    return (width, height) == _CANVAS


def encoded(film: Sequence[Shot], suffix: str) -> bytes:
    frames = map(_captioned, film)
    longest = max(len(list(run)) for _, run in groupby(shot.lingers for shot in film))
    step_ms = _STEP_MS if longest <= _MOST_SLOW_STEPS else _QUICK_STEP_MS
    steps = [_PAUSE_MS // step_ms if shot.lingers else 1 for shot in film]
    if suffix == "gif":
        # Pillow's default choice of palette takes several times longer than drawing the frames.
        first, *later = (Image.fromarray(f).quantize(method=Image.Quantize.FASTOCTREE) for f in frames)
        file = io.BytesIO()
        durations = [count * step_ms for count in steps]
        first.save(
            file, "GIF", append_images=later, duration=durations, loop=0, optimize=False, save_all=True
        )
        content = file.getvalue()
    else:
        options: dict[str, Any] = {"plugin": "FFMPEG", "fps": 1000 / step_ms, "macro_block_size": 2}
        content = iio.imwrite("<bytes>", np.repeat(list(frames), steps, axis=0), extension=".mp4", **options)
    return content


def _captioned(shot: Shot) -> Frames:
    canvas = Image.new("RGB", _CANVAS, "#202428")
    canvas.paste(Image.fromarray(shot.frame).resize((SIZE, SIZE)), (0, _TOP))
    draw = ImageDraw.Draw(canvas)
    instruction, font = _legible(shot.instruction)
    draw.text((6, 3), _wrapped(instruction, font), _WHITE, font)
    status, font = _legible(shot.status)
    draw.text((6, _TOP + SIZE + 6), status, shot.colour, font)
    return np.asarray(canvas)


def _legible(text: str) -> tuple[str, _Font]:
    """The text with a font that shows it. If none is installed, other scripts are written as escapes."""
    if text.isascii():
        return text, ImageFont.load_default(_FONT_SIZE)
    from llarp.evaluation.fonts import font_for  # Slow to import.

    text = one_line(text)
    if font := font_for(text):
        return text, ImageFont.truetype(font.fname, _FONT_SIZE)
    return _legible(text.encode("ascii", "backslashreplace").decode())


def _wrapped(text: str, font: _Font) -> str:
    """Some scripts are twice as wide as Latin."""
    character_pixels = max(font.getlength(text) / max(len(text), 1), 1)
    return textwrap.fill(text, min(48, int((SIZE - 12) / character_pixels)), max_lines=3)
