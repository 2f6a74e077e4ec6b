"""The episodes that an evaluation plays, and where they are from."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from language_rearrangement import Episode, read_episodes
from language_rearrangement.episodes.download import is_published, published_evaluation_files
from language_rearrangement.episodes.reading import evaluation_files, training_file
from language_rearrangement.episodes.record import Subset
from language_rearrangement.worlds import World
from llarp.config.settings import EvalSettings, TrainSettings
from llarp.envs.contract import Findings
from llarp.envs.gymnasium_batch import trials
from llarp.envs.rearrangement import check_alone_with_env, check_count, chosen_episodes
from llarp.envs.wrapped_benchmark import wrapped_world
from llarp.evaluation.runner import Case
from llarp_base.errors import InputError
from llarp_base.storage import user_path


class Source(NamedTuple):
    episodes: Sequence[Case]
    name: str
    kind: str
    """`generated`, `official` for files with the published checksums, or `stored` for any others."""
    repeats: bool = True
    """Whether an episode comes out the same when it is played again."""
    files: Sequence[Path] = ()
    """The files and compact folders that the episodes were read from."""
    findings: Findings = Findings()
    """Those on `env`."""


def source_for(settings: EvalSettings, world: World, findings: Findings | None = None) -> Source:
    """`findings` are those on `env`."""
    generated = f"generated with seed {settings.seed}"
    if settings.env:
        findings = findings or Findings()
        check_alone_with_env(
            world=settings.world != "builtin",
            protocol=settings.protocol != "paper",
            require_stop=settings.require_stop,
        )
        if (inner := wrapped_world(settings.env, settings.env_kwargs)) is None:
            check_alone_with_env(episodes=settings.episodes, tasks=settings.tasks, splits=settings.splits)
            check_count(settings.count)
            drawn = trials(settings.env, settings.count, settings.seed, settings.env_kwargs, findings)
            return Source(drawn, generated, "generated", findings.follows_seed, findings=findings)
        with closing(inner):
            return source_for(dataclasses.replace(settings, env=None), inner)._replace(findings=findings)
    episodes = list(chosen_episodes(settings, world))
    world.survey({episode.scene for episode in episodes})
    if settings.episodes is None:
        return Source(episodes, generated, "generated")
    return _of_files(episodes, settings.episodes, [user_path(settings.episodes)])


def final_source(run: TrainSettings, final: EvalSettings, world: World, findings: Findings) -> Source:
    """What a run is scored on when it ends. One that trains on an official file gets the official ones."""
    given = run.run.evaluate_on
    if given not in (None, "generated"):
        check_alone_with_env(**{"run.evaluate_on": run.env})
        return _stored(str(given), [user_path(str(given))], final.count, world)
    if given is None and run.episodes and _is_official(file := training_file(run.episodes)):
        if files := published_evaluation_files(file.parent):
            return _stored(str(file.parent), files, final.count, world)
        raise InputError(
            f"a run on {file} ends on the official evaluation files, and there are none beside it. Get them "
            f"with: llarp download out={quote(str(file.parent))}. Or choose its episodes, with "
            "run.evaluate_on=FILE or run.evaluate_on=generated."
        )
    return source_for(final, world, findings)


def _is_official(file: Path) -> bool:
    """Converted to another format, official episodes still have the subgoals of their recorded solutions."""
    return file.suffix.lower() == ".pickle" or any(e.recorded_subgoals for e in read_episodes(file)[:1])


def _stored(name: str, paths: Sequence[Path], per_split: int, world: World) -> Source:
    by_split: dict[str, list[Episode]] = defaultdict(list)
    for path in paths:
        for episode in read_episodes(path):
            by_split[episode.split].append(episode)
    episodes = [episode for split in by_split.values() for episode in Subset(split, per_split)]
    world.survey({episode.scene for episode in episodes})
    return _of_files(episodes, name, paths)


def _of_files(episodes: Sequence[Episode], name: str, paths: Sequence[Path]) -> Source:
    # A compact folder has no evaluation files: it is one itself.
    files = [file for path in paths for file in evaluation_files(path) or [path]]
    return Source(episodes, name, "official" if all(map(is_published, files)) else "stored", files=files)
