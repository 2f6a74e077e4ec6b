"""One evaluation, from the choice of episodes to the files that it writes."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv
from rich.console import Console
from rich.progress import track

from language_rearrangement import Episode
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.storage import user_path
from language_rearrangement.worlds import World
from llarp import gymnasium_envs
from llarp.environments import check_alone_with_env, chosen_episodes, make_world
from llarp.evaluation import animation, results, runner, statistics
from llarp.evaluation.agents import skill_names
from llarp.evaluation.entrants import Entrant
from llarp.evaluation.runner import Case, Played
from llarp.ranks import Ranks
from llarp.report import comparison, page
from llarp.settings import EvalSettings


def evaluate(settings: EvalSettings, ranks: Ranks, console: Console, entrant: Entrant) -> dict[str, Any]:
    """Returns what `results.json` holds."""
    began = time.perf_counter()
    settings = dataclasses.replace(settings, env=entrant.env, require_stop=entrant.require_stop)
    world = make_world(settings)
    episodes = _episodes(settings, world)
    out = user_path(settings.out) if settings.out else _default_out(str(settings.policy))

    def make_env(cases: Sequence[Case], rows: int, image_size: int) -> VectorEnv[Any, Any, Any]:
        if settings.env:
            seeds = [case.seed for case in cases]
            return gymnasium_envs.GymnasiumBatch(settings.env, rows, image_size=image_size, seeds=seeds)
        return RearrangementVectorEnv(
            rows,
            episodes=[case for case in cases if isinstance(case, Episode)],
            shuffle=False,
            world=world,
            image_size=image_size,
            require_stop=entrant.require_stop,
            **entrant.limits,
        )

    # Sorted, so that a simulator seldom has to change scene.
    share = sorted(range(len(episodes)), key=lambda index: episodes[index].scene)[ranks.rank :: ranks.size]
    ordered = [episodes[index] for index in share]
    rows = min(settings.num_envs, world.most_rows or settings.num_envs, len(ordered) or 1)
    # A rank with no episodes to play still needs an environment, to know its skills.
    with closing(make_env(ordered or episodes[:1], rows, entrant.image_size)) as env:
        agent = entrant.make_agent(env, [episode.instruction for episode in ordered], console)
        ranks.on_first(lambda: results.claim_folder(out))
        ending = runner.play(agent, env, ordered)
        shown = track(ending, "Evaluating", len(ordered), console=console, disable=not console.is_terminal)
        played = _gathered({share[number]: result for number, result in shown}, episodes, ranks)
    counts: Counter[str] = Counter()
    for theirs in ranks.gather(getattr(agent, "counts", {})):
        counts.update(theirs)

    summary = {
        "protocol": settings.protocol,
        **entrant.describe(),
        "world": settings.env or world.name,
        "source": settings.episodes or f"generated with seed {settings.seed}",
        "require_stop": settings.require_stop,
        "seconds": time.perf_counter() - began,
        "chat": dict(counts) or None,
        **statistics.summarise(played),
    }
    if ranks.rank == 0:
        records = [results.record(result, skill_names(env)) for result in played]
        results.write_results(out, records, summary)
        console.print(results.results_table(summary))
        pictured = page.illustrated(played, settings.report_frames)
        frames = animation.replay([played[index] for index in pictured], make_env, page.FRAME_SIZE)
        method = comparison.method_of(summary["agent"], [(summary, records)])
        page.write_page(out / "report.html", [method], records, zip(pictured, frames, strict=True))
        if film := list(
            animation.shots(animation.showcase(played, settings.gif_episodes), make_env, skill_names(env))
        ):
            animation.write_video(out / f"episodes.{settings.video}", film)
        console.print(f"Wrote the results to {out}. Open {out / 'report.html'}.")
    return summary


def _episodes(settings: EvalSettings, world: World) -> Sequence[Case]:
    if not settings.env:
        return list(chosen_episodes(settings, world))
    check_alone_with_env(
        world=settings.world != "builtin",
        protocol=settings.protocol != "paper",
        **{key: getattr(settings, key) for key in ("episodes", "tasks", "splits", "require_stop")},
    )
    return gymnasium_envs.trials(settings.env, settings.count, settings.seed)


def _default_out(name: str) -> Path:
    folder = Path(name).resolve()
    return Path("runs/eval", folder.parent.name if folder.name == "policy" else folder.name)


def _gathered(mine: dict[int, Played], episodes: Sequence[Case], ranks: Ranks) -> list[Played]:
    """Every rank's results, in the order of `episodes`."""
    records = [(index, vars(played) | {"episode": None}) for index, played in mine.items()]
    everyones = {index: fields for part in ranks.gather(records) for index, fields in part}
    return [Played(**everyones[index] | {"episode": episode}) for index, episode in enumerate(episodes)]
