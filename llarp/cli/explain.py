"""`llarp explain`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from llarp.common.terminal import cell
from llarp.config.settings import ExplainSettings
from llarp.envs.rearrangement import make_world
from llarp.evaluation import explanation
from llarp.evaluation.animation import View
from llarp.evaluation.explainer import Explainer
from llarp.evaluation.explanation import Cause
from llarp.evaluation.report import comparison, page
from llarp.evaluation.statistics import student_interval
from llarp.evaluation.stored_evaluation import StoredEvaluation
from llarp.storage import numbered
from llarp_base import storage
from llarp_base.errors import InputError


def run(settings: ExplainSettings, console: Console) -> None:
    if not settings.evaluation:
        raise InputError(
            "give an evaluation, and maybe an episode's id: llarp explain runs/llarp context/0/3"
        )
    out = storage.user_path(settings.out or "runs/explained.html")
    if out.suffix.lower() != ".html":
        raise InputError(f"out must name an .html file, and {out} does not.")
    if settings.out:
        page.check_replaceable(out)
    stored = StoredEvaluation(settings)
    records = stored.records
    if settings.episode:
        measured = explained = [records.index(stored.record(settings.episode))]
    else:
        explained = stored.first_of_each_split(settings.explained)
        measured = stored.first_of_each_split(max(settings.count, settings.explained))

    shown = list(records)
    views = {}
    by_episode: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with closing(make_world(stored.settings)) as world:
        explainer = Explainer(stored, settings, world)
        is_blind = explainer.policy.settings.blind
        storage.make_folder(out.parent)
        for index in track(measured, "Explaining", console=console, disable=not console.is_terminal):
            by_sense = explainer.sense_effects(index)
            for sense, effect_T in by_sense.items():
                by_episode[records[index]["split"]][sense].append(fmean(effect_T))
            if index in explained:
                why = list(map(_as_shown, explainer.causes(index, by_sense)))
                shown[index] = records[index] | {"why": why}
                if explainer.policy.interface.cameras:
                    frames = explainer.replayed(index).frames
                    views[index] = View([0 * frame if is_blind else frame for frame in frames], [])

    if settings.episode:
        # One episode says little of its split.
        reliance = {}
        _print_steps(shown[explained[0]], console)
    else:
        reliance = {split: _means(senses) for split, senses in by_episode.items()}
        console.print(_table(reliance, settings.steps))
    method = comparison.method_of(stored.summary["agent"], [(stored.summary, records)])
    about = {"splits": reliance, "steps": settings.steps}
    content = page.filled([method], shown, views.items(), page.caption(is_blind, was_shown=True), about)
    if settings.out:
        storage.write_atomically(out, content)
    else:
        out = numbered.new_file(out, content.encode())
    console.print(f"Wrote {out}.")


def _as_shown(causes: Sequence[Cause]) -> dict[str, Any]:
    words = [(cause.name, round(cause.effect, 2)) for cause in causes if cause.kind == "word"]
    return {"sentence": explanation.sentence(causes), "words": words}


def _means(by_sense: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """An episode's steps are not independent, so the intervals are over episodes."""
    means = {}
    for sense, shares in by_sense.items():
        low, high = student_interval(shares) if len(shares) > 1 else (0, 1)
        means[sense] = {"episodes": len(shares), "share": fmean(shares), "ci95": [max(low, 0), min(high, 1)]}
    return means


def _print_steps(record: Mapping[str, Any], console: Console) -> None:
    texts = {"0": record["instruction"], **record.get("later_instructions", {})}
    for step, (name, why) in enumerate(zip(record["skills"], record["why"], strict=False)):
        if str(step) in texts:
            console.print(cell(texts[str(step)]))
        console.print(cell(f"  {step + 1}. {name}. {why['sentence']}"))
    if len(record["why"]) < len(record["skills"]):
        console.print(f"For the later ones, give steps={len(record['skills'])}.")


def _table(reliance: Mapping[str, Mapping[str, Mapping[str, Any]]], steps: int) -> Table:
    table = Table(
        "split", "episodes", "with another episode's", "less likely by", "95% interval", box=box.SIMPLE
    )
    table.caption = f"Of its actions, in the first {steps} steps of each episode."
    for split, senses in reliance.items():
        for sense, its in senses.items():
            interval = "{:.0%} to {:.0%}".format(*its["ci95"])
            table.add_row(cell(split), str(its["episodes"]), sense, f"{its['share']:.0%}", interval)
    return table
