"""Success and its differences with their 95% intervals, efficiency, and the paper's aggregates."""

import math
from collections.abc import Collection, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

from language_rearrangement import AGGREGATES, SPLITS
from llarp.evaluation.progress import stages
from llarp.evaluation.runner import Played

_Z95 = NormalDist().inv_cdf(0.975)
_LEAST_TRUST = 0.5


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    centre = (successes + _Z95**2 / 2) / (trials + _Z95**2)
    half = _Z95 * math.sqrt(successes * (trials - successes) / trials + _Z95**2 / 4) / (trials + _Z95**2)
    return (centre - half if successes else 0.0), (centre + half if successes < trials else 1.0)


def mean_interval(counts: Sequence[tuple[float, int]]) -> tuple[float, float]:
    """Of the mean of several (successes, trials). One more of each outcome keeps variances above zero."""
    padded = [((successes + 1) / (trials + 2), trials + 2) for successes, trials in counts]
    half = _Z95 * math.sqrt(sum(share * (1 - share) / trials for share, trials in padded)) / len(counts)
    mean = fmean(successes / trials for successes, trials in counts)
    return max(mean - half, 0.0), min(mean + half, 1.0)


def paired_interval(wins: float, losses: float, pairs: int) -> tuple[float, float]:
    """Bonett and Price's (2012), of a difference of paired proportions. The other pairs are ties.

    p = (wins + 1) / (pairs + 2),  q = (losses + 1) / (pairs + 2)
    p - q ± z sqrt((p + q - (p - q)²) / (pairs + 2)),  cut at ±1
    """
    p = (wins + 1) / (pairs + 2)
    q = (losses + 1) / (pairs + 2)
    half = _Z95 * math.sqrt((p + q - (p - q) ** 2) / (pairs + 2))
    return max(p - q - half, -1.0), min(p - q + half, 1.0)


def student_interval(values: Sequence[float]) -> tuple[float, float]:
    """Of their mean. One value has no spread to go by, and stands for itself."""
    return with_seeds(fmean(values), [fmean(values)] * 2, values, bounds=(-math.inf, math.inf))


def interval_of_mean(estimates: Sequence[float], intervals: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Of the mean of k independent estimates, by recovering their variances from their intervals (MOVER).

    mean - sqrt(Σ (estimate - low)²) / k  to  mean + sqrt(Σ (high - estimate)²) / k
    """
    below = math.dist(estimates, [low for low, _ in intervals])
    above = math.dist(estimates, [high for _, high in intervals])
    total = math.fsum(estimates)
    return (total - below) / len(estimates), (total + above) / len(estimates)


def with_seeds(
    mean: float, interval: Sequence[float], *by_seed: Sequence[float], bounds: tuple[float, float] = (0, 1)
) -> tuple[float, float]:
    """Widens an `interval` over episodes by Student's over each method's seeds. Their arms add in squares."""
    from scipy.special import stdtrit  # Slow to import.

    arms = [stdtrit(len(s) - 1, 0.975) * stdev(s) / math.sqrt(len(s)) for s in by_seed if len(s) > 1]
    below, above = (math.hypot(end - mean, *arms) for end in interval)
    return max(mean - below, bounds[0]), min(mean + above, bounds[1])


def shown_name(split: str) -> str:
    """A stored episode's split may have the name of an aggregate, and is then told apart from it."""
    return f"{split} (split)" if split in AGGREGATES else split


def groups_of(splits: Collection[str]) -> dict[str, Sequence[str]]:
    """What gets a score, with the splits that it is the mean of: each split, and each whole aggregate."""
    whole = {name: members for name, members in AGGREGATES.items() if set(members) <= set(splits)}
    return {**{shown_name(split): [split] for split in splits}, **whole}


def efficiency(played: Played) -> float:
    steps = played.success_step or len(played.skills)
    return max(1 - steps / played.most_steps, 0.0) if played.success else 0.0


def without_sight(results: Sequence[Played]) -> float:
    """The share of steps at which a policy's trust set its camera aside."""
    unseen = sum(remark.get("trust", 1) < _LEAST_TRUST for played in results for remark in played.remarks)
    return unseen / max(sum(len(played.skills) for played in results), 1)


def summarise(results: Sequence[Played]) -> dict[str, Any]:
    """The scores in `results.json`. An aggregate is None unless all of its splits ran, with a success."""
    present = {played.episode.split for played in results}
    splits: dict[str, dict[str, Any]] = {}
    for name in [*(name for name in SPLITS if name in present), *sorted(present - set(SPLITS))]:
        members = [played for played in results if played.episode.split == name]
        families = sorted({played.episode.family for played in members})
        measure = "success" if members[0].has_success else "return"
        steps = max(sum(len(played.skills) for played in members), 1)
        splits[name] = score(members) | {
            "measure": measure,
            "wrapped_return": fmean(played.wrapped_return for played in members),
            "forbidden": sum(played.forbidden for played in members) / steps,
            "flawed": sum(played.episode.flaw is not None for played in members),
            "progress": stages(played.progress for played in members),
            "families": {f: score([p for p in members if p.episode.family == f]) for f in families},
        }
        if measure == "return":
            splits[name]["return_ci95"] = return_interval(members)
    with_success = {name for name, split in splits.items() if split["measure"] == "success"}
    aggregates = {
        aggregate: fmean(splits[name]["success"] for name in names) if with_success >= set(names) else None
        for aggregate, names in AGGREGATES.items()
    }
    # Every task has a return, so that is what several have in common.
    return {"measure": "success" if with_success == present else "return", "splits": splits, **aggregates}


def return_interval(results: Sequence[Played]) -> list[float]:
    return list(student_interval([sum(played.rewards) for played in results]))


def score(results: Sequence[Played]) -> dict[str, Any]:
    successes = sum(played.success for played in results)
    return {
        "episodes": len(results),
        "success": successes / len(results),
        "ci95": list(wilson_interval(successes, len(results))),
        "efficiency": fmean(map(efficiency, results)),
        "return": fmean(sum(played.rewards) for played in results),
    }
