"""What is recorded after each update, and the progress shown in the terminal."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from llarp.common.ranks import Ranks
from llarp.rl.rollout import Finished, Rollout

Metrics = dict[str, float]

_SMOOTHED_UPDATES = 20
"""Of the speed."""
_LATEST_EPISODES = 10
_OF_LEARNING = (
    ("entropy", "entropy", ".3g"),
    ("kl", "KL", ".2g"),
    ("explained_variance", "explained variance", ".2f"),
)
_PLAIN_LINES = 40


def episode_metrics(rollout: Rollout, ranks: Ranks, imitating: bool) -> tuple[int, Metrics]:
    """The steps that all ranks took, and what came of them. What the expert played is under `expert/`."""
    own = [rollout.steps, rollout.invalid, resident_mb(), rollout.finished, rollout.numbers]
    steps, invalid, memory, ended, numbers = zip(*ranks.gather(own), strict=True)
    finished = [Finished(*episode) for part in ended for episode in part]
    metrics: Metrics = {"memory_mb": max(memory)}
    metrics["expert/invalid_rate" if imitating else "invalid_rate"] = sum(invalid) / max(sum(steps), 1)
    metrics |= _means([episode for episode in finished if not episode.was_demonstrated])
    demonstrations = [episode for episode in finished if episode.was_demonstrated]
    if demonstrations:
        metrics |= {f"expert/{name}": mean for name, mean in _means(demonstrations).items()}
    for name in sorted({name for theirs in numbers for name in theirs}):
        total, count = map(sum, zip(*(theirs[name] for theirs in numbers if name in theirs), strict=True))
        metrics[f"info/{name}"] = total / count
    return sum(steps), metrics


def _means(episodes: Sequence[Finished]) -> Metrics:
    means: Metrics = {"episodes": len(episodes)}
    with_success = {episode.family for episode in episodes if episode.success is not None}
    if judged := [episode for episode in episodes if episode.family in with_success]:
        means["success"] = fmean(bool(episode.success) for episode in judged)
        means["efficiency"] = fmean(episode.efficiency for episode in judged)
    if episodes:
        means["episode_reward"] = fmean(episode.reward for episode in episodes)
        means["episode_steps"] = fmean(episode.steps for episode in episodes)
    for family in sorted({episode.family for episode in episodes}):
        own = [episode for episode in episodes if episode.family == family]
        if family in with_success:
            means[f"success/{family}"] = fmean(bool(episode.success) for episode in own)
        else:
            means[f"episode_reward/{family}"] = fmean(episode.reward for episode in own)
    return means


def resident_mb() -> int:
    return int(psutil.Process().memory_info().rss >> 20)


@contextmanager
def progress_display(console: Console, total_steps: int, envs: int) -> Iterator[Callable[[Metrics], None]]:
    """Yields a function to call after each update: a bar in a terminal, occasional lines in a log.

    `envs` counts those of all ranks.
    """
    recent: deque[Metrics] = deque(maxlen=_SMOOTHED_UPDATES)
    with_episodes: deque[Metrics] = deque(maxlen=max(envs, _LATEST_EPISODES))
    columns = BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=1) as bar:
        task = bar.add_task("starting", total=total_steps)

        def show(metrics: Metrics) -> None:
            earlier = recent[-1]["steps"] if recent else -total_steps
            recent.append(metrics)
            if metrics["episodes"]:
                with_episodes.append(metrics)
            steps = int(metrics["steps"])
            speed = fmean(m["steps_per_second"] for m in recent)
            left = timedelta(seconds=round(max(total_steps - steps, 0) / speed))
            learning = (f"{name} {metrics[key]:{form}}" for key, name, form in _OF_LEARNING if key in metrics)
            parts = (
                f"{steps:,}/{total_steps:,} steps  {speed:.0f} steps/s  ETA {left}",
                _latest_score(with_episodes, envs),
                "  ".join(learning),
            )
            lines = list(filter(None, parts))
            bar.update(task, completed=steps, description="\n".join(lines))
            if bar.disable and steps * _PLAIN_LINES // total_steps > earlier * _PLAIN_LINES // total_steps:
                console.print("  ".join(lines))

        yield show


def _latest_score(updates: Sequence[Metrics], envs: int) -> str:
    """Of the fewest latest `updates` that have enough episodes."""
    has_success = all("success" in update for update in updates)
    # The first episodes to end are those that succeed, so a few say nothing.
    least = max(envs, _LATEST_EPISODES) if has_success else _LATEST_EPISODES
    latest: list[Metrics] = []
    episodes = 0
    for update in reversed(updates):
        if episodes < least:
            latest.append(update)
            episodes += int(update["episodes"])
    if episodes < (envs if has_success else 1):
        return ""

    def mean(key: str) -> float:
        return fmean([update[key] for update in latest], [update["episodes"] for update in latest])

    success = f"success {mean('success'):.0%}  " if has_success else ""
    return f"{success}return {mean('episode_reward'):.4g} (last {episodes} episode{'s' * (episodes > 1)})"
