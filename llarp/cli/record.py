"""`llarp record`."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from language_rearrangement import Episode
from language_rearrangement.worlds import World
from llarp.config.settings import RecordSettings
from llarp.demonstrations.dataset import import_minari
from llarp.demonstrations.recording import Recorder
from llarp.envs.contract import Findings
from llarp.envs.gymnasium_batch import TRAINING_SEEDS, Trial, split_of
from llarp.envs.making import names_in
from llarp.envs.rearrangement import check_count, examined, make_world
from llarp.envs.seeds import stream
from llarp.envs.wrapped_benchmark import wrapped_world
from llarp.evaluation import runner, seen
from llarp.evaluation.agent_specs import spec_for
from llarp.evaluation.evaluate import environment
from llarp.evaluation.runner import Case
from llarp.evaluation.sources import source_for
from llarp.evaluation.spec import AgentSpec
from llarp_base import storage
from llarp_base.errors import InputError


def run(settings: RecordSettings, console: Console) -> None:
    if not settings.out:
        raise InputError(
            "say where the dataset goes, such as: llarp record policy=planner out=data/planner-v0"
        )
    out = storage.user_path(settings.out).resolve()
    if os.path.lexists(out / "data"):
        raise InputError(f"{out / 'data'} is taken. Give a new folder for the dataset.")
    import_minari()
    spec = spec_for(settings)
    settings = spec.completing(settings)
    storage.make_folder(out)
    # A recording that is cut short leaves nothing that could pass for a dataset.
    partial = storage.partial_of(out / "data")
    try:
        with closing(make_world(settings)) as world, storage.writing(out):
            episodes, steps = _record(settings, spec, world, partial, console)
            partial.replace(out / "data")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    spec.finish()
    console.print(f"Wrote {episodes:,} episodes with {steps:,} steps to {out}.")


def _record(
    settings: RecordSettings, spec: AgentSpec, world: World, data: Path, console: Console
) -> tuple[int, int]:
    findings = examined(settings, console)
    if settings.only_successes and settings.env and not findings.has_success:
        raise InputError(
            f"{settings.env} has a return and no success. Leave out only_successes, or set measure=success."
        )
    cases = sorted(_cases(settings, world, findings), key=lambda case: case.scene)
    size = spec.image_size if spec.sees else settings.image_size
    rows = findings.rows_to_evaluate(min(settings.num_envs, world.most_rows or settings.num_envs, len(cases)))
    rules = {"require_stop": spec.require_stop, **spec.limits}
    lengths = []
    kept: list[Case] = []
    with closing(environment(settings, world, rules, cases, rows, size, "all", findings)) as env:
        agent = spec.make_agent(env, [case.instruction for case in cases], console)
        recorder = Recorder(env, data, size, settings.jpeg)
        ending = runner.play(agent, recorder, cases)
        for number, played in track(
            ending, "Recording", len(cases), console=console, disable=not console.is_terminal
        ):
            if played.success or not settings.only_successes:
                lengths.append(recorder.keep(number, played.episode.seed))
                kept.append(played.episode)
        if not any(lengths):
            raise InputError("no episode was left to keep, so there is no dataset.")
        about = spec.describe("success" if findings.has_success else "return")
        recorder.finish(data.parent.name, Path(about["agent"]).name, _provenance(about, kept))
    return sum(map(bool, lengths)), sum(lengths)


def _cases(settings: RecordSettings, world: World, findings: Findings) -> Sequence[Case]:
    """Those of training by default, so that a policy which learns from them is not tested on them."""
    if not settings.env or wrapped_world(settings.env, settings.env_kwargs):
        splits = settings.splits or (None if settings.episodes else ["training"])
        return source_for(dataclasses.replace(settings, splits=splits), world, findings).episodes
    # The same refusals as for an evaluation.
    source_for(dataclasses.replace(settings, count=1), world, findings)
    check_count(settings.count)
    offset = 0 if findings.takes_wide_seeds else TRAINING_SEEDS[0]
    seeds = (stream(settings.seed, "recording").integers(*TRAINING_SEEDS, settings.count) - offset).tolist()
    splits = list(map(split_of, names_in(settings.env)))
    return [Trial(f"{split}/{seed}", split, seed, ".", split) for split in splits for seed in seeds]


def _provenance(about: Mapping[str, Any], cases: Sequence[Case]) -> dict[str, Any]:
    """What the agent has learned from is passed on with its episodes."""
    history = about["training"]
    episodes = [case for case in cases if isinstance(case, Episode)]
    tested = set(seen.evaluation_splits(episodes))
    helped = [bool(about["privileged"] or about.get("feedback")), *map(_had_privileged_help, history)]
    return {
        "privileged": True if any(helped) else None if None in helped else False,
        "sources": seen.sources_of(episodes, history),
        "families": sorted(
            {e.family for e in episodes}.union(*(run.get("families") or () for run in history))
        ),
        "evaluation_splits": sorted(tested.union(*(run.get("evaluation_splits", ()) for run in history))),
    }


def _had_privileged_help(run: Mapping[str, Any]) -> bool | None:
    """None if that is not known."""
    shown = run.get("demonstrations")
    return shown["privileged"] if shown else bool(run["imitation_steps"])
