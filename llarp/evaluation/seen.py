"""Which of an evaluation's episodes a policy was trained on. Files and episodes are told by content."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from language_rearrangement import SPLITS, Episode, read_episodes
from language_rearrangement.episodes.generator import TRAINING_EPISODES
from language_rearrangement.episodes.reading import training_file
from language_rearrangement.episodes.record import Subset
from llarp.evaluation.sources import Source
from llarp.storage import digests
from llarp_base.errors import InputError

Run = Mapping[str, Any]
"""An entry of a policy's history, or of its demonstrations' `sources`."""
_OF_A_SOURCE = "episodes", "episodes_file", "episodes_digest", "pool", "env", "steps", "fingerprints"


class Overlap(NamedTuple):
    episodes: int
    missing_files: list[str]
    """The names of training files that could not be compared."""


def overlap(source: Source, history: Sequence[Run]) -> Overlap:
    episodes = [(case, _fingerprint(case)) for case in source.episodes if isinstance(case, Episode)]
    trained_on = set[str]()
    missing_files = []
    for run in _lineage(history) if episodes else ():
        if "fingerprints" in run:
            trained_on.update(run["fingerprints"].split())
        elif run.get("episodes"):
            try:
                trained_on.update(_stored_pool(run, source))
            except (InputError, OSError):
                missing_files.append(Path(run["episodes_file"]).name)
        elif "steps" in run and not run.get("env"):
            trained_on.update(its for episode, its in episodes if _is_in_generated_pool(episode, run))
    return Overlap(sum(its in trained_on for _, its in episodes), missing_files)


def sources_of(recorded: Iterable[Episode], history: Sequence[Run]) -> list[Run]:
    """What a policy learns from through a recording: its episodes, and all that its agent learned from."""
    inherited = [{key: run[key] for key in _OF_A_SOURCE if key in run} for run in _lineage(history)]
    own = {"fingerprints": " ".join(sorted(set(map(_fingerprint, recorded))))}
    return [
        own | {"named_held_out": named_held_out(history), "had_a_prior": had_a_prior(history)},
        *inherited,
    ]


def evaluation_splits(episodes: Iterable[Episode]) -> list[str]:
    """Those that some of these episodes evaluate: the benchmark's, and a task file's."""

    def evaluates(episode: Episode) -> bool:
        if episode.split == "train":  # Training episodes have that split too.
            return episode.id.startswith("train/0/")
        is_generated = re.fullmatch(rf"{re.escape(episode.split)}/\d+/\d+", episode.id)
        return episode.split in SPLITS or bool(is_generated)

    found = {episode.split for episode in episodes if evaluates(episode)}
    return [split for split in SPLITS if split in found] + sorted(found - SPLITS.keys())


def named_held_out(history: Sequence[Run]) -> bool:
    """Whether generated episodes named the novel objects to this policy, or to one that it has imitated."""
    return any(run.get("named_held_out") for run in _lineage(history))


def had_a_prior(history: Sequence[Run]) -> bool:
    """Likewise."""
    weights = (stage.get("ppo.prior_weight") for run in history for stage in run.get("settings") or ())
    return any(weights) or any(run.get("had_a_prior") for run in _lineage(history))


def _lineage(history: Sequence[Run]) -> list[Run]:
    shown = (run.get("demonstrations") or {} for run in history)
    return [*history, *(source for dataset in shown for source in dataset.get("sources", ()))]


def _fingerprint(episode: Episode) -> str:
    """Of what stays the same under another id, in another split, and in another format."""
    places = [f"{placed.asset} {placed.receptacle}" for placed in episode.objects]
    content = ascii([episode.instruction, episode.scene, *places])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _stored_pool(run: Run, source: Source) -> frozenset[str]:
    """Its file is one of the evaluation's own, or else it must still be where it was."""
    digest = run.get("episodes_digest")
    copies = (file for file in source.files if digest and digests.of_episodes(file) == digest)
    file = next(copies, None) or training_file(Path(run["episodes_file"]))
    status = file.stat()
    return _fingerprints_in(file.resolve(), (status.st_mtime_ns, status.st_size), digest, run.get("pool"))


@lru_cache(maxsize=4)
def _fingerprints_in(file: Path, _version: object, digest: str | None, pool: int | None) -> frozenset[str]:
    """A large file takes too long to read at every validation."""
    if digest and digests.of_episodes(file) != digest:
        raise FileNotFoundError(file)
    episodes = read_episodes(file)
    return frozenset(map(_fingerprint, Subset(episodes, pool or len(episodes))))


def _is_in_generated_pool(episode: Episode, run: Run) -> bool:
    """A generated episode follows from its id."""
    found = re.fullmatch(r"training/0/(\d{1,9})", episode.id)
    return found is not None and int(found[1]) < (run.get("pool") or TRAINING_EPISODES)
