"""Methods side by side: each is one or more seeds, and is compared with the first on the same episodes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from language_rearrangement import SPLITS
from llarp.evaluation import results
from llarp.evaluation.report import seeds
from llarp.evaluation.statistics import (
    groups_of,
    interval_of_mean,
    mean_interval,
    paired_interval,
    student_interval,
    wilson_interval,
    with_seeds,
)
from llarp.evaluation.training_run import run_around
from llarp.storage import saved_policy
from llarp_base.errors import InputError
from llarp_base.storage import user_path

Key = tuple[str, str, str]
"""An episode's split, id and instruction."""


class Method(NamedTuple):
    name: str
    summaries: list[dict[str, Any]]
    """One for each seed."""
    success: dict[Key, float]
    """The share of its seeds that solved each episode, or where there is no success, their mean return."""

    @property
    def measure(self) -> str:
        """The one that all of its splits have, and its curve shows."""
        return str(self.summaries[0]["measure"])

    def scored_by(self, measure: str) -> list[str]:
        return results.scored_by(self.summaries[0], measure)


def method_of(name: str, evaluations: Iterable[seeds.Evaluation]) -> Method:
    evaluations = list(evaluations)
    outcomes = [
        {
            (record["split"], record["id"], record["instruction"]): _outcome(summary, record)
            for record in records
        }
        for summary, records in evaluations
    ]
    if any(outcome.keys() != outcomes[0].keys() for outcome in outcomes):
        raise InputError(f"{name} joins evaluations of different episodes, so they are not its seeds.")
    seeds.check(name, evaluations)
    success = {key: fmean(outcome[key] for outcome in outcomes) for key in outcomes[0]}
    return Method(name, [summary for summary, _ in evaluations], success)


def _outcome(summary: Mapping[str, Any], record: Mapping[str, Any]) -> float:
    has_success = summary["splits"].get(record["split"], summary)["measure"] == "success"
    return float(record["success"] if has_success else sum(record["rewards"]))


def read_method(word: str) -> Method:
    """An evaluation's or a run's folder, or several joined by commas."""
    folders = []
    pending = word.split(",")
    while pending:
        # A folder's own name may hold commas.
        parts = next(
            (n for n in range(len(pending), 0, -1) if os.path.isdir(user_path(",".join(pending[:n])))), 1
        )
        name = ",".join(pending[:parts])
        pending = pending[parts:]
        folders += [user_path(name)] * bool(name)
    return method_of(word, map(_read_evaluation, folders or [user_path(word)]))


def _read_evaluation(folder: Path) -> seeds.Evaluation:
    summary = results.read_summary(its := results.folder_of(folder))
    if its != folder:
        with suppress(InputError, LookupError):
            policy = saved_policy.read(folder)
            steps = sum(run["steps"] for run in policy.history)
            if steps != sum(run["steps"] for run in summary["training"]):
                summary["policy_steps_now"] = steps
            # Earlier releases left these to the run's folder.
            around = run_around(folder)
            settings = around.method_settings(
                policy.settings, policy.digests, policy.revisions, summary["training"]
            )
            summary.setdefault("settings", settings)
            summary.setdefault("update_steps", around.update_steps())
    return summary, results.read_records(its)


def named(methods: Sequence[Method], names: Sequence[str] | None) -> list[Method]:
    """By default `runs/a-0,runs/a-1` is `a`, unless that would give two methods one name."""

    def shared(word: str) -> str:
        folders = [Path(part).name for part in word.split(",")]
        if len(folders) == 1 or os.path.isdir(user_path(word)):
            return word
        stems = {re.sub(r"[-_. ]*(seed[-_=]?)?\d+$", "", folder) for folder in folders}
        return (len(stems) == 1 and stems.pop()) or word

    short = [shared(method.name) for method in methods]
    names = names or (short if len(set(short)) == len(short) else [method.name for method in methods])
    return [method._replace(name=name) for method, name in zip(methods, names, strict=True)]


def compare(methods: Sequence[Method]) -> list[dict[str, Any]]:
    """For each method: its scores by split and aggregate, and its paired differences from the first."""
    first = methods[0]
    for method in methods:
        for split in method.scored_by("return"):
            if other := next((other for other in methods if split in other.scored_by("success")), None):
                raise InputError(
                    f"in {split}, {other.name} is scored by its success, and {method.name} by its return. "
                    "Evaluate them with one `measure`, or report them apart."
                )
    measure = "success" if all(method.measure == "success" for method in methods) else "return"
    return [
        {
            "name": method.name,
            "notes": list(dict.fromkeys([*_notes(method, first)])),
            "marks": _marks(method, first),
            "world": method.summaries[0]["world"],
            "seeds": len(method.summaries),
            "curve": mean_curve([s["curve"] for s in method.summaries]) if method.measure == measure else [],
            "seed_totals": [s["total"] for s in method.summaries if s["total"] is not None],
            "measure": measure,
            "scores": _scores(method) | _returns(method),
            "differences": {} if method is first else _differences(method, first) | _gains(method, first),
            "progress": {
                name: split.get("progress") for name, split in method.summaries[0]["splits"].items()
            },
        }
        for method in methods
    ]


def mean_curve(curves: Sequence[Sequence[Sequence[float]] | None]) -> list[list[float]]:
    """Steps, with the mean, the lowest and the highest of the seeds, where all of them have a curve."""
    present = [np.array(curve) for curve in curves if curve]
    if len(present) < len(curves):
        return []
    steps = min(present, key=lambda curve: curve[-1, 0])[:, 0]
    steps = steps[steps >= max(curve[0, 0] for curve in present)]
    shares = np.array([np.interp(steps, *curve.T) for curve in present])
    return list(
        np.stack([steps, shares.mean(axis=0), shares.min(axis=0), shares.max(axis=0)], axis=1).tolist()
    )


def _differences(method: Method, first: Method) -> dict[str, dict[str, Any]]:
    splits = method.scored_by("success")
    solved = {key: share for key, share in method.success.items() if key[0] in splits}
    gaps = paired_differences(solved, first.success)
    groups = groups_of(splits)
    for name, gap in gaps.items():
        gap["measure"] = "success"
        by_seed = (_by_seed(one, groups[name], "success") for one in (method, first))
        gap["ci95"] = with_seeds(gap["success"], gap["ci95"], *by_seed, bounds=(-1, 1))
    return gaps


def paired_differences(one: Mapping[Key, float], other: Mapping[Key, float]) -> dict[str, dict[str, Any]]:
    """By split and aggregate, over the episodes that both played."""
    gaps: dict[str, list[float]] = defaultdict(list)
    for key, share in one.items():
        if key in other:
            gaps[key[0]].append(share - other[key])
    differences = {}
    for name, members in groups_of([split for split in SPLITS | gaps if split in gaps]).items():
        means = [fmean(gaps[split]) for split in members]
        differences[name] = {
            "episodes": sum(len(gaps[split]) for split in members),
            "success": fmean(means),
            "ci95": interval_of_mean(means, [_interval_of_gaps(gaps[split]) for split in members]),
        }
    return differences


def _interval_of_gaps(gaps: Sequence[float]) -> tuple[float, float]:
    """With several seeds a gap is a share, and counts as that share of a win or a loss."""
    wins = sum(gap for gap in gaps if gap > 0)
    losses = -sum(gap for gap in gaps if gap < 0)
    return paired_interval(wins, losses, len(gaps))


def _scores(method: Method) -> dict[str, dict[str, Any]]:
    """Seeds play the same episodes, so more seeds do not count as more episodes."""
    splits = method.summaries[0]["splits"]
    scores = {}
    for name, members in groups_of(method.scored_by("success")).items():
        sizes = [splits[split]["episodes"] for split in members]
        counts = [
            (n * fmean(_by_seed(method, [split], "success")), n)
            for split, n in zip(members, sizes, strict=True)
        ]
        interval = wilson_interval(*counts[0]) if len(counts) == 1 else mean_interval(counts)
        by_seed = _by_seed(method, members, "success")
        scores[name] = {
            "measure": "success",
            "episodes": sum(sizes),
            "success": fmean(by_seed),
            "seed_sd": stdev(by_seed) if len(by_seed) > 1 else None,
            "ci95": with_seeds(fmean(by_seed), interval, by_seed),
            "efficiency": fmean(_by_seed(method, members, "efficiency")),
        }
    return scores


def _returns(method: Method) -> dict[str, dict[str, Any]]:
    """As `_scores`, with Student's interval over the episodes."""
    scores = {}
    for split in method.scored_by("return"):
        returns = [value for key, value in method.success.items() if key[0] == split]
        by_seed = _by_seed(method, [split], "return")
        scores[split] = _mean_return(returns, by_seed) | {
            "seed_sd": stdev(by_seed) if len(by_seed) > 1 else None
        }
    return scores


def _gains(method: Method, first: Method) -> dict[str, dict[str, Any]]:
    """As `_differences`, of returns."""
    gaps: dict[str, list[float]] = defaultdict(list)
    splits = method.scored_by("return")
    for key, value in method.success.items():
        if key in first.success and key[0] in splits:
            gaps[key[0]].append(value - first.success[key])
    return {
        split: _mean_return(its, *(_by_seed(one, [split], "return") for one in (method, first)))
        for split, its in gaps.items()
    }


def _mean_return(values: Sequence[float], *by_seed: Sequence[float]) -> dict[str, Any]:
    interval = with_seeds(fmean(values), student_interval(values), *by_seed, bounds=(-np.inf, np.inf))
    return {"measure": "return", "episodes": len(values), "return": fmean(values), "ci95": interval}


def _by_seed(method: Method, splits: Sequence[str], key: str) -> list[float]:
    return [fmean(summary["splits"][split][key] for split in splits) for summary in method.summaries]


def _plays_otherwise(method: Method, first: Method) -> bool:
    return seeds.rules_of(method.summaries[0]) != seeds.rules_of(first.summaries[0])


def _marks(method: Method, first: Method) -> list[str]:
    """What no table or figure may leave out, in a few words each."""
    marks = [mark for summary in method.summaries for mark in results.marks(summary)]
    if _plays_otherwise(method, first):
        marks.append("other world or protocol")
    return list(dict.fromkeys(marks))


def _notes(method: Method, first: Method) -> Iterable[str]:
    yield results.conditions(method.summaries[0])
    if _plays_otherwise(method, first):
        yield "Its world or protocol differs from the first method's."
    if method is not first and not method.success.keys() & first.success.keys():
        yield "It shares no episode with the first method, so nothing is paired."
    for summary in method.summaries:
        yield from results.caveats(summary)
