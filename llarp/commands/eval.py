"""`llarp eval`."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium.vector import VectorEnv
from rich.console import Console
from rich.progress import track

from language_rearrangement import Episode, storage
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.worlds import World
from llarp import gymnasium_envs
from llarp.commands.environments import check_alone_with_env, chosen_episodes, make_world
from llarp.evaluation import animation, results, runner, statistics
from llarp.evaluation.entrants import Entrant, entrant_for
from llarp.evaluation.runner import Case, Played
from llarp.ranks import Ranks, joined
from llarp.settings import EvalSettings

if TYPE_CHECKING:
    from llarp.policy.policy import Policy


def run(settings: EvalSettings, console: Console) -> None:
    with joined(settings.device, settings.rank_timeout) as ranks:
        console.quiet = ranks.rank > 0
        evaluate(settings, ranks, console)


def evaluate(settings: EvalSettings, ranks: Ranks, console: Console, policy: "Policy | None" = None) -> None:
    """`policy` stands in for `settings.policy` if that is loaded already."""
    began = time.perf_counter()
    entrant = entrant_for(settings, policy)
    settings = dataclasses.replace(settings, env=entrant.env, require_stop=entrant.require_stop)
    world = make_world(settings)
    episodes = _episodes(settings, world)
    out = Path(settings.out).expanduser() if settings.out else _default_out(str(settings.policy))

    # Sorted, so that a simulator seldom has to change scene.
    share = sorted(range(len(episodes)), key=lambda index: episodes[index].scene)[ranks.rank :: ranks.size]
    ordered = [episodes[index] for index in share]
    # A rank with no episodes to play still needs an environment, to know its skills.
    with closing(_environment(settings, world, ordered or episodes[:1], entrant)) as env:
        agent = entrant.make_agent(env, [episode.instruction for episode in ordered], console)
        ranks.on_first(lambda: storage.make_folder(out))
        ending = runner.play(agent, env, ordered)
        shown = track(ending, "Evaluating", len(ordered), console=console, disable=not console.is_terminal)
        played = _gathered({share[number]: result for number, result in shown}, episodes, ranks)
    counts: Counter[str] = Counter()
    for theirs in ranks.gather(getattr(agent, "counts", {})):
        counts.update(theirs)
    if ranks.rank > 0:
        return

    summary = {
        **entrant.describe(),
        "world": settings.env or world.name,
        "source": settings.episodes or f"generated with seed {settings.seed}",
        "require_stop": settings.require_stop,
        "seconds": time.perf_counter() - began,
        "chat": dict(counts) or None,
        **statistics.summarise(played),
    }
    results.write_results(out, played, summary, env.metadata["skills"])
    console.print(results.results_table(summary))
    if showcase := animation.showcase(played, 0 if settings.env else settings.gif_episodes):
        animation.write_gif(out / "episodes.gif", showcase, world, bool(settings.require_stop))
    console.print(f"Wrote results.json, episodes.jsonl{' and episodes.gif' * bool(showcase)} to {out}.")


def _episodes(settings: EvalSettings, world: World) -> Sequence[Case]:
    if not settings.env:
        return list(chosen_episodes(settings, world))
    check_alone_with_env(
        world=settings.world != "builtin",
        episodes=settings.episodes,
        splits=settings.splits,
        require_stop=settings.require_stop,
    )
    return gymnasium_envs.trials(settings.env, settings.count, settings.seed)


def _environment(
    settings: EvalSettings, world: World, episodes: Sequence[Case], entrant: Entrant
) -> VectorEnv[Any, Any, Any]:
    rows = min(settings.num_envs, world.most_rows or settings.num_envs, len(episodes))
    if settings.env:
        seeds = [episode.seed for episode in episodes]
        return gymnasium_envs.GymnasiumBatch(settings.env, rows, image_size=entrant.image_size, seeds=seeds)
    return RearrangementVectorEnv(
        rows,
        episodes=[episode for episode in episodes if isinstance(episode, Episode)],
        shuffle=False,
        world=world,
        image_size=entrant.image_size,
        require_stop=bool(settings.require_stop),
    )


def _default_out(name: str) -> Path:
    folder = Path(name).resolve()
    return Path("runs/eval", folder.parent.name if folder.name == "policy" else folder.name)


def _gathered(mine: dict[int, Played], episodes: Sequence[Case], ranks: Ranks) -> list[Played]:
    """Every rank's results, in the order of `episodes`."""
    records = [(index, p.skills, p.valid, p.rewards, p.success, p.most_steps) for index, p in mine.items()]
    everyones = sorted(record for part in ranks.gather(records) for record in part)
    return [Played(episodes[index], *outcome) for index, *outcome in everyones]
