"""`llarp replay`."""

from contextlib import closing
from functools import partial

from rich.console import Console

from llarp.common.terminal import cell
from llarp.config.settings import ReplaySettings
from llarp.envs.protocol import interface_of
from llarp.envs.rearrangement import make_world
from llarp.evaluation import animation, results
from llarp.evaluation.filming import rendered
from llarp.evaluation.runner import Played
from llarp.evaluation.stored_evaluation import StoredEvaluation
from llarp_base.errors import InputError, blame


def run(settings: ReplaySettings, console: Console) -> None:
    if not (settings.evaluation and settings.episode):
        raise InputError(
            "give an evaluation and an episode's id, such as: llarp replay runs/llarp context/0/3"
        )
    video = animation.VideoFile(settings.out, "runs/replay.gif")
    stored = StoredEvaluation(settings)
    record = stored.record(settings.episode)

    with closing(make_world(stored.settings)) as world, blame(str(stored.folder)):
        make_env = partial(stored.environment, world)
        case = stored.case(record, world)
        with closing(make_env([case], 1, 16, "none")) as checking:
            skills, _ = stored.play_again(checking, record)
        texts = {"0": record["instruction"], **record.get("later_instructions", {})}
        played = Played(
            case, skills, record["valid"], record["rewards"], success=record["success"], instructions=texts
        )
        played.names = record["skills"]
        played.cause = record.get("cause")
        film = animation.shots([played], make_env)
        if not interface_of(checking).cameras and all(findings.renders for findings in stored.findings):
            try:
                film = animation.shots_of(played, rendered(played, stored.settings))
            except InputError as error:
                console.print(cell(f"Warning: the frames are black, since it cannot render: {error}"))
        shots = list(film)
    out = video.write(shots)
    console.print(*map(cell, results.story(record)), f"Wrote {out}.", sep="\n")
