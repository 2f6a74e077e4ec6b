"""Evaluations are one method's seeds if they differ in their seeds, and in nothing else."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

from llarp.evaluation import results
from llarp_base.errors import InputError

Summary = Mapping[str, Any]
Evaluation = tuple[dict[str, Any], list[dict[str, Any]]]
"""What its `results.json` and its `episodes.jsonl` hold."""
Run = Mapping[str, Any]
"""An entry of a policy's history."""
Difference = tuple[str, Any, Any]
"""What differs, and its two values."""

_RULES = "world", "protocol", "require_stop", "env_kwargs", "greedy"
_OF_AN_AGENT = "privileged", "learned_from", "wider_reach"
_OF_A_RUN = "algorithm", "world", "env_kwargs", "families", "evaluation_splits", "pool"
_STEPS_TOLERANCE = 0.05


def check(name: str, evaluations: Sequence[Evaluation]) -> None:
    for (one, ones_records), (other, others_records) in combinations(evaluations, 2):
        for what, ones, others in _differences(one, other):
            raise InputError(
                f"{name} joins evaluations that differ in {what} ({ones!r:.80} and {others!r:.80}), so they "
                "are not its seeds. To compare them, put a space between them, and not a comma."
            )
        is_repeat = one["agent"] == other["agent"] and ones_records == others_records
        if _seeds(one) == _seeds(other) and (_seeds(one) or is_repeat):
            raise InputError(
                f"{name} has the same seed twice, in {one['agent']} and {other['agent']}, which would narrow "
                "its intervals. Leave one out, or train it with another run.seed."
            )


def rules_of(summary: Summary) -> dict[str, Any]:
    return {key: summary.get(key) or None for key in _RULES}


def _seeds(summary: Summary) -> list[int]:
    return [run["seed"] for run in summary["training"] if "seed" in run]


def _differences(one: Summary, other: Summary) -> Iterator[Difference]:
    yield from _unequal(_traits(one), _traits(other))
    update_steps = max(summary.get("update_steps") or 0 for summary in (one, other))
    runs = zip(one["training"], other["training"], strict=True)
    for number, (ones_run, others_run) in enumerate(runs, start=1):
        # Each seed is at its best at another step.
        is_best = all(run.get("chosen_by_validation") for run in (ones_run, others_run))
        for what, ones, others in _differences_of_runs(ones_run, others_run, update_steps, is_best):
            yield f"the {what} of training run {number}", ones, others


def _differences_of_runs(one: Run, other: Run, update_steps: int, is_best: bool) -> Iterator[Difference]:
    def are_apart(fewer: int, more: int) -> bool:
        """A run stops on a whole update, so its seeds do not stop on the same step."""
        return more - fewer > max(update_steps - 1, _STEPS_TOLERANCE * more)

    yield from _unequal({key: one[key] for key in _OF_A_RUN if key in one}, other)
    yield from _unequal(
        *({"demonstrations": (run.get("demonstrations") or {}).get("digest")} for run in (one, other))
    )
    yield from _unequal(*({"reward_file": run.get("reward_digest")} for run in (one, other)))
    for key in ("episodes", "tasks"):
        if one.get(f"{key}_digest") and other.get(f"{key}_digest"):
            yield from _unequal({f"{key}_digest": one[f"{key}_digest"]}, other)
        else:
            yield from _unequal(_file_name(one, key), _file_name(other, key))

    if one.get("settings") and other.get("settings"):
        yield from _unequal(one["settings"][0], other["settings"][0])
        shortest = min(one["steps"], other["steps"])
        no_change: dict[str, Any] = {}
        for ones, others in zip_longest(one["settings"][1:], other["settings"][1:], fillvalue=no_change):
            steps = sorted(stage["step"] for stage in (ones, others) if stage)
            if is_best and not are_apart(steps[0], shortest):
                break  # One of them was at its best before this change.
            if ones | {"step": None} != others | {"step": None} or are_apart(steps[0], steps[-1]):
                yield "settings that changed in the course", ones, others

    if not is_best:
        for what, ones, others in _unequal(_steps(one), _steps(other)):
            if are_apart(min(ones, others), max(ones, others)):
                yield what, ones, others


def _unequal(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[Difference]:
    """An earlier release recorded less, so only what both record is compared."""
    for what, value in one.items():
        if other.get(what, value) != value:
            yield what, value, other[what]


def _file_name(run: Run, key: str) -> dict[str, str]:
    return {key: Path(run[key] or "").name} if key in run else {}


def _steps(run: Run) -> dict[str, int]:
    by_algorithm = {f"steps of {name}": steps for name, steps in run.get("algorithms", {}).items()}
    return {key: run.get(key, 0) for key in ("steps", "imitation_steps")} | by_algorithm


def _traits(summary: Summary) -> dict[str, Any]:
    traits = rules_of(summary) | {key: summary[key] or None for key in _OF_AN_AGENT}
    traits["measure"] = {name: score["measure"] for name, score in summary["splits"].items()}
    traits["the number of training runs"] = len(summary["training"])
    traits["being the best of a run"] = results.is_best(summary)
    # The folder that holds a local model may be anywhere.
    traits["model"] = Path(summary.get("model") or "").name
    if not _seeds(summary):
        # Of an agent that was not trained here, little is known but its name, which may hold its seed.
        traits["agent"] = re.sub(r"\d+", "N", summary["agent"])
    elif stages := summary["training"][-1].get("settings"):
        # To compare with the `settings` of a policy whose history has none.
        traits |= stages[0]
    return traits | dict(summary.get("settings") or {})
