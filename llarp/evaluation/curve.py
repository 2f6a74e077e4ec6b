"""A learning curve: the success of the policy's own training episodes, by environment steps.

Where a task has no success, it is their return.

All environments start together, and a success ends sooner than a failure, so the first episodes to end are
mostly successes. After imitation they were begun by the planner, too. The curve therefore starts once as many
episodes have ended as there are environments, and each point pools at least twice as many.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

Update = Mapping[str, Any]
"""A line of `metrics.jsonl`."""
Point = tuple[int, float]

_MOST_POINTS = 40
_LEAST_EPISODES = 10
_BESIDE_LOSSES = "entropy", "kl", "clip_fraction", "explained_variance"


def of_updates(updates: Sequence[Update], envs: int, measure: str = "success") -> list[Point] | None:
    """`envs` counts those of all ranks. None if too few episodes have ended for one point."""
    if measure == "return":
        updates = [{**update, "success": update.get("episode_reward")} for update in updates]
    scored = list(_after_warm_up(updates, envs))
    least_episodes = max(2 * envs, _LEAST_EPISODES)
    pools: list[list[Update]] = []
    pool: list[Update] = []
    for update in scored:
        pool.append(update)
        if len(pool) >= len(scored) / _MOST_POINTS and sum(u["episodes"] for u in pool) >= least_episodes:
            pools.append(pool)
            pool = []
    if not pools:
        return None
    pools[-1] += pool
    return list(map(_pooled, pools))


def losses(updates: Sequence[Update]) -> dict[str, list[Point]]:
    """Each loss by environment steps, and what shows how learning went. A point pools some updates."""
    names = dict.fromkeys(
        n for update in updates for n in update if n.endswith("_loss") or n in _BESIDE_LOSSES
    )
    curves = {}
    for name in names:
        logged = [update for update in updates if isinstance(update.get(name), int | float)]
        size = len(logged) // _MOST_POINTS + 1
        pools = (logged[first : first + size] for first in range(0, len(logged), size))
        curves[name] = [(pool[-1]["steps"], fmean(update[name] for update in pool)) for pool in pools]
    return {name: points for name, points in curves.items() if points}


def _after_warm_up(updates: Sequence[Update], envs: int) -> Iterator[Update]:
    ended = 0
    for update in updates:
        if update.get("success") is not None:
            if ended >= envs:
                yield update
            ended += update["episodes"]


def _pooled(pool: Sequence[Update]) -> Point:
    success = fmean([update["success"] for update in pool], [update["episodes"] for update in pool])
    return pool[-1]["steps"], round(success, 4)
