"""A captioned GIF of played episodes."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import imageio.v3 as iio
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from language_rearrangement import Episode, storage
from language_rearrangement.catalogue import SKILLS_WITH_STOP
from language_rearrangement.envs import RearrangementEnv
from language_rearrangement.worlds import Frames, World
from llarp.evaluation.runner import Played

_SIZE, _TOP, _BOTTOM = 336, 60, 26
_STEP_MS, _PAUSE_MS = 700, 1800
_WHITE, _GREEN, _RED = "#f0f0f0", "#70e080", "#ff8878"


def showcase(results: Sequence[Played], count: int) -> list[Played]:
    """One episode of each family: its first success if it has one. Solved families come first."""
    chosen: dict[str, Played] = {}
    for played in sorted(results, key=lambda played: not played.success):
        chosen.setdefault(played.episode.family, played)
    return list(chosen.values())[:count]


def write_gif(path: Path, shown: Sequence[Played], world: World, require_stop: bool) -> None:
    """Plays the recorded skills again, to draw larger frames than the agent may have seen."""
    episodes = [played.episode for played in shown if isinstance(played.episode, Episode)]
    env = RearrangementEnv(
        episodes=episodes, shuffle=False, world=world, image_size=_SIZE, require_stop=require_stop
    )
    with closing(env):
        frames, durations = zip(*(frame for played in shown for frame in _frames(env, played)), strict=True)
    content = iio.imwrite("<bytes>", np.stack(frames), extension=".gif", duration=list(durations), loop=0)
    storage.write_atomically(path, content)


def _frames(env: RearrangementEnv, played: Played) -> Iterator[tuple[Frames, int]]:
    instruction = played.episode.instruction
    yield _captioned(env.reset()[0]["image"], instruction, "start", _WHITE), _PAUSE_MS
    for step, (skill, valid) in enumerate(zip(played.skills, played.valid, strict=True), start=1):
        status = f"{step}. {SKILLS_WITH_STOP[skill]}" + ("" if valid else " (invalid)")
        colour, last = _WHITE if valid else _RED, step == len(played.skills)
        if last:
            status, colour = (f"{status}: success", _GREEN) if played.success else (f"{status}: failed", _RED)
        yield (
            _captioned(env.step(skill)[0]["image"], instruction, status, colour),
            _PAUSE_MS if last else _STEP_MS,
        )


def _captioned(frame: Frames, instruction: str, status: str, colour: str) -> Frames:
    canvas = Image.new("RGB", (_SIZE, _TOP + _SIZE + _BOTTOM), "#202428")
    canvas.paste(Image.fromarray(frame), (0, _TOP))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(14)
    draw.text((6, 3), textwrap.fill(instruction, 48, max_lines=3), _WHITE, font)
    draw.text((6, _TOP + _SIZE + 4), status, colour, font)
    return np.asarray(canvas)
