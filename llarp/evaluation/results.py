"""An evaluation's files, and its table in the terminal."""

import math
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Table

from language_rearrangement import AGGREGATES
from language_rearrangement.episodes.families import FAMILIES
from language_rearrangement.episodes.splits import TRAINING_FAMILIES
from llarp.common.keywords import WITHHELD, shareable
from llarp.common.terminal import cell
from llarp.evaluation.runner import Played
from llarp.evaluation.seen import had_a_prior, named_held_out
from llarp.evaluation.statistics import efficiency, groups_of, shown_name
from llarp.storage import upgrade
from llarp_base import storage, textfiles
from llarp_base.errors import InputError, blame

FORMAT_VERSION = 1
_MOST_BYTES = 4 << 30
_OFTEN = 0.1
_PACKAGES = "llarp", "torch", "transformers", "timm", "numpy", "gymnasium"


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: d.version for name, d in installed.items() if d}


def folder_of(path: Path) -> Path:
    """That of an evaluation, given it or its run's."""
    return path if (path / "results.json").exists() else path / "eval"


def read_summary(folder: Path) -> dict[str, Any]:
    if not (path := folder / "results.json").is_file():
        raise InputError(f"there is no {path}. Give the folder of an evaluation, or of an evaluated run.")
    text = "".join(line for _, line in textfiles.lines(path, _MOST_BYTES))
    stored = storage.parse_versioned(text, path, FORMAT_VERSION)
    with blame(str(path)):
        summary = upgrade.summary(stored, folder)
        list(caveats(summary))
        itemgetter("agent", "world", "source", "require_stop", "total")(summary)
        for score in summary["splits"].values():
            fmean(itemgetter("episodes", "success", "efficiency")(score))
    return summary


def read_records(folder: Path) -> list[dict[str, Any]]:
    path = folder / "episodes.jsonl"
    records = []
    for number, line in textfiles.lines(path, _MOST_BYTES):
        if line.strip():
            records.append(found := storage.parse_versioned(line, f"{path}, line {number}", FORMAT_VERSION))
            if [type(found.get(key)) for key in ("id", "split", "instruction", "success")] != [
                str,
                str,
                str,
                bool,
            ]:
                raise InputError(f"{path}, line {number}: it lacks its id, split, instruction or success.")
    if not records:
        raise InputError(f"{path} holds no episodes.")
    return records


def scores(summary: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Success and efficiency by split and aggregate, or else the return, as metrics."""
    splits = summary["splits"]
    found = {f"{prefix}_return/{name}": splits[name]["return"] for name in scored_by(summary, "return")}
    groups = groups_of(scored_by(summary, "success"))
    for key, section in (("success", prefix), ("efficiency", f"{prefix}_efficiency")):
        found |= {f"{section}/{name}": fmean(splits[s][key] for s in its) for name, its in groups.items()}
    return found


def scored_by(summary: Mapping[str, Any], measure: str) -> list[str]:
    """The splits that have this measure."""
    return [name for name, score in summary["splits"].items() if score["measure"] == measure]


def brief(summary: Mapping[str, Any]) -> dict[str, Any]:
    """What a policy keeps of an evaluation, for its card."""
    kept = {"success": ("episodes", "success", "efficiency", "return"), "return": ("episodes", "return")}
    source = summary["source"] if summary["source_kind"] == "generated" else Path(summary["source"]).name
    return {
        "notes": [conditions({**summary, "source": source}), *caveats(summary)],
        "splits": {
            name: {key: score[key] for key in kept[score["measure"]]}
            for name, score in summary["splits"].items()
        },
        "total": summary["total"],
    } | ({} if summary["measure"] == "success" else {"measure": "return"})


def results_table(summary: Mapping[str, Any]) -> Table:
    table = Table("split", box=box.SIMPLE, title=cell(f"{summary['agent']}\n{conditions(summary)}"))
    table.caption = cell("\n".join(caveats(summary)))
    has_success = bool(scored_by(summary, "success"))
    headings = ["episodes", *["success", "95% interval", "efficiency"] * has_success, "return"]
    for heading in headings + ["95% interval"] * bool(scored_by(summary, "return")):
        table.add_column(heading, justify="right", no_wrap=True)

    def add_row(label: str, score: Mapping[str, Any], measure: str) -> None:
        mean = f"{score['return']:.4g}"
        if measure == "success":
            interval = "{:.0%} to {:.0%}".format(*score["ci95"])
            figures = [f"{score['success']:.0%}", interval, f"{score['efficiency']:.2f}", mean]
        else:
            figures = [*["", "", ""] * has_success, mean, "{:.4g} to {:.4g}".format(*score["return_ci95"])]
        table.add_row(cell(label), str(score["episodes"]), *figures)

    for name, score in summary["splits"].items():
        add_row(shown_name(name) + "*" * bool(score["flawed"]), score, score["measure"])
        if at_random := (summary.get("random_play") or {}).get(name):
            add_row("  random play", at_random, score["measure"])
    table.add_section()
    for name in AGGREGATES:
        if summary[name] is not None:
            table.add_row(name, "", f"{summary[name]:.1%}")
    return table


def conditions(summary: Mapping[str, Any]) -> str:
    official = "official, from " * (summary.get("source_kind") == "official")
    return f"World: {summary['world']}. Episodes: {official}{summary['source']}."


def caveats(summary: Mapping[str, Any]) -> Iterator[str]:
    if flawed := sum(score["flawed"] for score in summary["splits"].values()):
        yield f"* {flawed} episodes have a goal that differs from their sentence."
    for name, score in summary["splits"].items():
        if forbidden := score.get("forbidden"):
            yield (
                f"In {name}, the mask forbade {100 * forbidden:.3g}% of the actions, and allowed ones were "
                "played for them at random."
            )
        if "wrapped_return" in score and not math.isclose(
            score["wrapped_return"], score["return"], rel_tol=1e-4, abs_tol=1e-6
        ):
            yield f"The return of {name} is the task's own. Its wrappers paid {score['wrapped_return']:.4g}."
    if _is_often_without_sight(summary):
        yield f"Played {summary['without_sight']:.0%} of its steps without sight."
    if wider := summary.get("wider_reach"):
        yield f"{wider} episodes have an object that is picked from as far as in their recorded solution."
    if keywords := shareable(summary):
        yield f"With {_as_words(keywords)}."
    for run in summary["training"][-1:]:
        if run.get("env") and summary.get("env") and _had_other_keywords(run, summary):
            yield f"Trained with {_as_words(shareable(run)) or 'no keywords'}."
    if later := summary.get("policy_steps_now"):
        yield f"Outdated: the run has since been trained on, to {later:,} steps. Evaluate it again."
    if summary["protocol"] != "paper":
        yield f"Protocol: {summary['protocol']}."
    if summary["require_stop"]:
        yield "The harder setting: success needs stop, and a mistake ends the episode."
    if "greedy" in summary or summary["training"]:
        yield "Greedy: the likeliest skill is taken." if summary.get("greedy") else "Skills are sampled."
    if summary["privileged"]:
        yield "Privileged: this agent reads the simulator's state."
    if summary.get("feedback"):
        yield "Given feedback: it is told whether each skill worked, why not, and what it holds."
    worlds = {run.get("world") or summary["world"] for run in summary["training"]}
    if others := sorted(
        world for world in worlds if not set(summary["world"].split(",")) <= set(world.split(","))
    ):
        yield f"Trained in another world: {', '.join(others)}."
    if "imitation" in (summary["learned_from"] or ""):
        yield f"Learned from {summary['learned_from']}."
    for shown in filter(None, (run.get("demonstrations") for run in summary["training"])):
        kind = {True: "were privileged", False: "were not privileged"}.get(
            shown["privileged"], "may be privileged"
        )
        yield f"Its {shown['episodes']:,} demonstrations were by {shown['agent']}, and {kind}."
    if any(run.get("reward_file") for run in summary["training"]):
        yield "It learned from a designed reward. The scores are the task's own."
    if had_a_prior(summary["training"]):
        yield "Early training was pulled towards the skills whose names are like the instruction's words."
    if named_held_out(summary["training"]):
        yield "Three training families named the novel objects, as those of the official training file do."
    if held_out := _held_out_in_training(summary):
        yield f"Trained on {', '.join(held_out)}: no longer a test of generalisation."
    if seen := summary.get("seen_episodes"):
        yield f"Trained on {seen:,} of these very episodes: no longer a test of generalisation."
    for name in summary.get("missing_training_files") or ():
        yield f"Its training file {name} is missing or has changed, so it may have seen these episodes."
    if is_best(summary):
        yield "The best of its run in validation, which has the evaluation's families and wordings."
    if summary["chat"]:
        yield ", ".join(f"{event.replace('_', ' ')}: {count}" for event, count in summary["chat"].items())


def marks(summary: Mapping[str, Any]) -> list[str]:
    """The caveats that change what a score means, in a few words each."""
    holds = {
        "privileged": summary["privileged"],
        "given feedback": summary.get("feedback"),
        "imitation": "imitation" in (summary["learned_from"] or ""),
        "prior": had_a_prior(summary["training"]),
        "novel objects named in training": named_held_out(summary["training"]),
        "trained on test tasks": _held_out_in_training(summary) or summary.get("seen_episodes"),
        "chosen on test tasks": is_best(summary),
        "without sight": _is_often_without_sight(summary),
        "outdated": summary.get("policy_steps_now"),
    }
    return [mark for mark, is_so in holds.items() if is_so]


def is_best(summary: Mapping[str, Any]) -> bool:
    """Whether validation chose the policy."""
    return any(run.get("chosen_by_validation") for run in summary["training"][-1:])


def _is_often_without_sight(summary: Mapping[str, Any]) -> bool:
    return bool((summary.get("without_sight") or 0) >= _OFTEN)


def _held_out_in_training(summary: Mapping[str, Any]) -> list[str]:
    """The benchmark's evaluation splits and families that it has been trained on."""
    families = {family for run in summary["training"] for family in run.get("families") or ()}
    splits = {split for run in summary["training"] for split in run.get("evaluation_splits", ())}
    return sorted(splits | (families & set(FAMILIES) - set(TRAINING_FAMILIES)))


def _had_other_keywords(run: Mapping[str, Any], summary: Mapping[str, Any]) -> bool:
    then = run.get("env_kwargs") or {}
    now = summary.get("env_kwargs") or {}
    return then.keys() != now.keys() or any(then[key] not in (now[key], WITHHELD) for key in then)


def _as_words(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in keywords.items())


def record(played: Played) -> dict[str, Any]:
    episode = played.episode
    return {
        "format_version": FORMAT_VERSION,
        "id": episode.id,
        "split": episode.split,
        "family": episode.family,
        "scene": episode.scene,
        "instruction": played.instructions.get("0", episode.instruction),
        "later_instructions": {step: text for step, text in played.instructions.items() if step != "0"},
        "flaw": episode.flaw,
        "wider_reach": played.wider_reach,
        "success": played.success,
        "steps": len(played.skills),
        "success_step": played.success_step,
        "efficiency": efficiency(played),
        "skills": played.names,
        "valid": played.valid,
        "rewards": played.rewards,
        "cause": played.cause,
        "goal": played.goal,
        "subgoals": played.subgoals,
        "plan": played.plan,
        "choices": played.choices if any(played.choices) else None,
        "remarks": played.remarks or None,
        "texts": played.texts or None,
        "progress": played.progress,
        "info": played.info,
    }


def story(record: Mapping[str, Any]) -> Iterator[str]:
    """What a record says of its episode's goal and outcome, as lines."""
    if goal := record.get("goal"):
        yield f"Goal: {goal}."
    if plan := record.get("plan"):
        yield f"The agent's plan: {'; '.join(plan)}."
    for words, steps in record.get("subgoals") or ():
        yield f"  {'not reached' if steps is None else f'after step {steps}'}: {words}"
    verdict = "Success" if record["success"] else f"Failed: {record.get('cause')}"
    if not (record["success"] or record.get("cause")):
        verdict = f"Return {sum(record['rewards']):.4g}"
    yield f"{verdict}, after {record['steps']} steps."
