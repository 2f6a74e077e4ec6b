"""Methods side by side: each is one or more seeds, and is compared with the first on the same episodes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from language_rearrangement import AGGREGATES, SPLITS, InputError
from language_rearrangement.storage import user_path
from llarp import saved_policy
from llarp.evaluation import results
from llarp.evaluation.statistics import mean_interval, wilson_interval

_RESAMPLES = 4000
_CONDITIONS = "world", "protocol", "require_stop", "env_kwargs"
Key = tuple[str, str, str]
"""An episode's split, id and instruction."""


class Method(NamedTuple):
    name: str
    summaries: list[dict[str, Any]]
    """One for each seed."""
    success: dict[Key, float]
    """The share of its seeds that solved each episode."""


def method_of(name: str, evaluations: Iterable[tuple[dict[str, Any], list[dict[str, Any]]]]) -> Method:
    summaries, episodes = zip(*evaluations, strict=True)
    seeds = [{(e["split"], e["id"], e["instruction"]): e["success"] for e in theirs} for theirs in episodes]
    if any(seed.keys() != seeds[0].keys() for seed in seeds) or len({_conditions(s) for s in summaries}) > 1:
        raise InputError(
            f"{name} joins evaluations of different episodes or worlds, so they are not its seeds."
        )
    return Method(
        name, list(summaries), {key: sum(seed[key] for seed in seeds) / len(seeds) for key in seeds[0]}
    )


def read_method(word: str) -> Method:
    """An evaluation's or a run's folder, or several joined by commas."""
    folders, pending = [], word.split(",")
    while pending:
        # A folder's own name may hold commas.
        parts = next(
            (n for n in range(len(pending), 0, -1) if os.path.isdir(user_path(",".join(pending[:n])))), 1
        )
        name, pending = ",".join(pending[:parts]), pending[parts:]
        folders += [user_path(name)] * bool(name)
    return method_of(word, map(_read_evaluation, folders or [user_path(word)]))


def _read_evaluation(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if (folder / "results.json").exists():
        return results.read_summary(folder), results.read_records(folder)
    summary = results.read_summary(folder / "eval")
    with suppress(InputError, LookupError):
        if (steps := saved_policy.read(folder).history[-1]["steps"]) != summary["training"][-1]["steps"]:
            summary["policy_steps_now"] = steps
    return summary, results.read_records(folder / "eval")


def compare(methods: Sequence[Method]) -> list[dict[str, Any]]:
    """For each method: its scores by split and aggregate, and its paired differences from the first."""
    first = methods[0]
    return [
        {
            "name": method.name,
            "notes": list(dict.fromkeys([*_notes(method, first)])),
            "curves": [summary["curve"] for summary in method.summaries if summary["curve"]],
            "seed_totals": [s["total"] for s in method.summaries if s["total"] is not None],
            "scores": _scores(method),
            "differences": {} if method is first else paired_differences(method.success, first.success),
        }
        for method in methods
    ]


def paired_differences(one: Mapping[Key, float], other: Mapping[Key, float]) -> dict[str, dict[str, Any]]:
    """Over the episodes that both played, with a bootstrap that resamples episodes within each split."""
    rng, by_split = np.random.default_rng(0), _by_split({k: one[k] - other[k] for k in one if k in other})
    draws = {}
    for split, gaps in by_split.items():
        values, counts = np.unique(gaps, return_counts=True)
        draws[split] = rng.multinomial(len(gaps), counts / len(gaps), _RESAMPLES) @ values / len(gaps)
    return {
        name: {
            "episodes": sum(len(by_split[split]) for split in members),
            "success": float(np.mean([by_split[split].mean() for split in members])),
            "ci95": np.percentile(np.mean([draws[split] for split in members], axis=0), [2.5, 97.5]).tolist(),
        }
        for name, members in _groups(by_split).items()
    }


def _scores(method: Method) -> dict[str, dict[str, Any]]:
    """Seeds play the same episodes, so more seeds do not count as more episodes."""
    by_split, scores = _by_split(method.success), {}
    for name, members in _groups(by_split).items():
        counts = [(float(by_split[split].sum()), len(by_split[split])) for split in members]
        scores[name] = {
            "episodes": sum(trials for _, trials in counts),
            "success": float(np.mean([successes / trials for successes, trials in counts])),
            "ci95": wilson_interval(*counts[0]) if len(counts) == 1 else mean_interval(counts),
        }
    return scores


def _by_split(values: Mapping[Key, float]) -> dict[str, NDArray[np.float64]]:
    present = dict.fromkeys(split for split, _, _ in values)
    ordered = [split for split in SPLITS | present if split in present]
    return {split: np.array([v for key, v in values.items() if key[0] == split], float) for split in ordered}


def _groups(splits: Mapping[str, object]) -> dict[str, Sequence[str]]:
    whole = {name: members for name, members in AGGREGATES.items() if set(members) <= set(splits)}
    return {**{split: [split] for split in splits}, **whole}


def _conditions(summary: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(repr(summary.get(key)) for key in _CONDITIONS)


def _notes(method: Method, first: Method) -> Iterable[str]:
    summary = method.summaries[0]
    yield results.conditions(summary)
    if _conditions(summary) != _conditions(first.summaries[0]):
        yield "Its world or protocol differs from the first method's."
    if not method.success.keys() & first.success.keys():
        yield "It shares no episode with the first method, so nothing is paired."
    for summary in method.summaries:
        yield from results.caveats(summary)
