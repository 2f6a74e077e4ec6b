"""An evaluation's files, and its table in the terminal."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from language_rearrangement import AGGREGATES, storage
from language_rearrangement.episodes.splits import TRAINING_FAMILIES
from llarp.evaluation.runner import Played
from llarp.evaluation.statistics import efficiency

FORMAT_VERSION = 1


def write_results(
    folder: Path, results: Sequence[Played], summary: Mapping[str, Any], skills: Sequence[tuple[str, str]]
) -> None:
    names = [" ".join(skill).strip() for skill in skills]
    lines = "".join(json.dumps(_record(played, names)) + "\n" for played in results)
    storage.write_atomically(folder / "episodes.jsonl", lines)
    content = {"format_version": FORMAT_VERSION, **summary}
    storage.write_atomically(folder / "results.json", json.dumps(content, indent=1) + "\n")


def results_table(summary: Mapping[str, Any]) -> Table:
    table = Table("split", box=box.SIMPLE, title=Text(f"{summary['agent']}, world: {summary['world']}"))
    for heading in ("episodes", "success", "95% interval", "efficiency"):
        table.add_column(heading, justify="right")
    for name, score in summary["splits"].items():
        low, high = score["ci95"]
        figures = f"{score['success']:.0%}", f"{low:.0%} to {high:.0%}", f"{score['efficiency']:.2f}"
        table.add_row(Text(name + "*" * bool(score["flawed"])), str(score["episodes"]), *figures)
    table.add_section()
    for name in AGGREGATES:
        if summary[name] is not None:
            table.add_row(name, "", f"{summary[name]:.1%}")
    table.caption = Text("\n".join(_caveats(summary)))
    return table


def _caveats(summary: Mapping[str, Any]) -> Iterator[str]:
    if flawed := sum(score["flawed"] for score in summary["splits"].values()):
        yield f"* {flawed} episodes have a goal that differs from their sentence."
    if summary["privileged"]:
        yield "Privileged: this agent reads the simulator's state."
    if "imitation" in (summary["learned_from"] or ""):
        yield f"Learned from {summary['learned_from']}."
    trained_on = {family for run in summary["training"] for family in run.get("families") or ()}
    if seen := sorted(trained_on - set(TRAINING_FAMILIES)):
        yield f"Trained on {', '.join(seen)}: no longer a test of generalisation."
    if summary["chat"]:
        yield ", ".join(f"{event.replace('_', ' ')}: {count}" for event, count in summary["chat"].items())


def _record(played: Played, skill_names: Sequence[str]) -> dict[str, Any]:
    episode = played.episode
    return {
        "format_version": FORMAT_VERSION,
        "id": episode.id,
        "split": episode.split,
        "family": episode.family,
        "scene": episode.scene,
        "instruction": episode.instruction,
        "flaw": episode.flaw,
        "success": played.success,
        "steps": len(played.skills),
        "efficiency": efficiency(played),
        "skills": [skill_names[skill] for skill in played.skills],
        "valid": played.valid,
        "rewards": played.rewards,
    }
