"""One evaluation, from the choice of episodes to the files that it writes."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import track

from language_rearrangement import Episode
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.worlds import World
from llarp.common.keywords import without_secrets
from llarp.common.ranks import Ranks
from llarp.common.terminal import cell
from llarp.config.settings import EvalSettings, MachineSettings
from llarp.envs.contract import Findings
from llarp.envs.gymnasium_batch import GymnasiumBatch, Trial
from llarp.envs.protocol import Array, Env, interface_of
from llarp.envs.rearrangement import examined, make_world
from llarp.envs.wrapped_benchmark import WrappedBenchmark
from llarp.evaluation import animation, folder, random_play, results, runner, statistics
from llarp.evaluation.causes import NO_PLAN
from llarp.evaluation.filming import Filming, rendered
from llarp.evaluation.report import comparison, page
from llarp.evaluation.runner import Case, Played
from llarp.evaluation.seen import overlap
from llarp.evaluation.sources import Source, source_for
from llarp.evaluation.spec import AgentSpec
from llarp_base.errors import InputError
from llarp_base.storage import make_folder, user_path

_WORTH_WAITING = 4
"""Episodes in a scene for each simulator. With fewer, too many would idle while the last one ends."""
_FILMED = 2
"""Episodes that are shown in an environment's own frames, which may be slow to draw."""


def evaluate(
    settings: EvalSettings,
    ranks: Ranks,
    console: Console,
    spec: AgentSpec,
    world: World | None = None,
    source: Source | None = None,
    keeps_earlier: bool = False,
    is_thorough: bool = True,
) -> dict[str, Any]:
    """Returns what `results.json` holds. By default the world and the episodes are those of `settings`.

    `keeps_earlier` is for an `out` that the user has not named: another evaluation there is set aside.
    Unless it `is_thorough`, it spends no time on random play, or on an environment's own frames.
    """
    settings = spec.completing(settings)
    with closing(world.borrowed() if world else make_world(settings)) as world:
        source = source or source_for(settings, world, examined(settings, console))
        return _evaluate(settings, ranks, console, spec, world, source, keeps_earlier, is_thorough)


def environment(
    settings: MachineSettings,
    world: World,
    rules: Mapping[str, Any],
    cases: Sequence[Case],
    rows: int,
    image_size: int,
    draw: str = "all",
    findings: Findings | None = None,
) -> Env:
    """It plays `cases` in order. `rules` and `draw` are for the benchmark."""
    benchmarks = [case for case in cases if isinstance(case, Episode)]
    options: dict[str, Any] = {"kwargs": settings.env_kwargs, "findings": findings}
    if settings.env and benchmarks:
        return WrappedBenchmark(settings.env, rows, image_size=image_size, episodes=benchmarks, **options)
    if settings.env:
        seeds = [case.seed for case in cases]
        return GymnasiumBatch(
            settings.env,
            rows,
            image_size=image_size,
            seeds=seeds,
            splits=[case.split for case in cases],
            **options,
        )
    return RearrangementVectorEnv(
        rows,
        episodes=benchmarks,
        shuffle=False,
        world=world.borrowed(),
        image_size=image_size,
        draw=draw,
        **rules,
    )


def _evaluate(
    settings: EvalSettings,
    ranks: Ranks,
    console: Console,
    spec: AgentSpec,
    world: World,
    source: Source,
    keeps_earlier: bool,
    is_thorough: bool,
) -> dict[str, Any]:
    began = time.perf_counter()
    episodes = source.episodes
    named = user_path(settings.out) if settings.out else None
    video = f"episodes.{settings.video}" if settings.gif_episodes else None

    rules = {"require_stop": spec.require_stop, **spec.limits}
    again = partial(environment, settings, world, rules, findings=source.findings)

    # Sorted, so that a simulator seldom has to change scene.
    share = sorted(range(len(episodes)), key=lambda index: episodes[index].scene)[ranks.rank :: ranks.size]
    ordered = [episodes[index] for index in share]
    most_rows = world.most_rows if spec.sees else None
    # Rows of one scene share a simulator at no cost, and the agent decides for them all at once.
    scenes = {episode.scene for episode in ordered}
    by_scene = most_rows and not settings.env and len(ordered) >= _WORTH_WAITING * most_rows * len(scenes) > 0
    if by_scene:
        most_rows = None
    rows = min(settings.num_envs, most_rows or settings.num_envs, len(ordered) or 1)
    rows = source.findings.rows_to_evaluate(rows)
    draw = "needed" if spec.sees else "none"
    # A rank with no episodes to play still needs an environment, to know its skills.
    with closing(
        environment(
            settings, world, rules, ordered or episodes[:1], rows, spec.image_size, draw, source.findings
        )
    ) as env:
        with ranks.together():
            agent = spec.make_agent(env, [episode.instruction for episode in ordered], console)
        ranks.on_first(lambda: folder.claim(named, video) if named else make_folder(folder.EVALUATIONS))
        has_frames = interface_of(env).cameras > 0
        # What cannot be played again is filmed now.
        is_filmed = is_thorough and has_frames and not source.repeats
        filming = Filming(env, min(_FILMED, len(ordered))) if is_filmed else None
        ending = (runner.play_by_scene if by_scene else runner.play)(agent, filming or env, ordered)
        ending_shown = track(
            ending, "Evaluating", len(ordered), console=console, disable=not console.is_terminal
        )
        with ranks.together():
            mine = {share[number]: result for number, result in ending_shown}
    played = _gathered(mine, episodes, ranks)
    settle_measures(played)
    scores = statistics.summarise(played)
    counts: Counter[str] = Counter()
    for theirs in ranks.gather(getattr(agent, "counts", {})):
        counts.update(theirs)
    at_random = None
    if is_thorough and isinstance(episodes[0], Trial) and spec.name != "random":
        at_random = json.loads(
            ranks.on_first(lambda: json.dumps(random_play.scores(episodes, again)).encode())
        )

    about = spec.describe(scores["measure"])
    seen = overlap(source, about["training"])
    summary = {
        "protocol": settings.protocol,
        **about,
        "world": settings.env or world.name,
        "env": settings.env,
        "env_kwargs": settings.env_kwargs,
        "public_env_kwargs": settings.public_env_kwargs,
        "source": source.name,
        "tasks": settings.tasks,
        "paths": _paths(settings, source),
        "source_kind": source.kind,
        "require_stop": settings.require_stop or (isinstance(env, WrappedBenchmark) and env.requires_stop),
        "seen_episodes": seen.episodes,
        "missing_training_files": seen.missing_files,
        "wider_reach": sum(result.wider_reach for result in played),
        "without_sight": _without_sight(played, spec) if has_frames else None,
        "seconds": time.perf_counter() - began,
        "chat": dict(counts) or None,
        "random_play": at_random,
        "versions": results.versions(),
        **scores,
    }

    def show_and_write() -> None:
        if summary.get("device"):
            console.print(f"Played on {summary['device']}, in {summary['precision']}.")
        console.print(results.results_table(summary))
        at_once = world.most_rows or 1
        records = [results.record(one) | {"info": without_secrets(one.info, summary)} for one in played]
        digest = folder.digest_of(settings, summary, records)
        out = named or folder.take_default(str(settings.policy))
        if keeps_earlier:
            folder.set_aside(out, digest)
        stored = summary | {"digest": digest}
        if not (out / "results.json").exists():
            # Drawing takes a while, and here there is nothing older to keep whole meanwhile.
            folder.write(out, records, stored, {})
        if filming:
            kept = {share[number]: frames for number, frames in filming.frames.items()}
            views, film = _of_frames(kept, played, settings)
            caption = "The environment's own frame."
        elif not has_frames:
            kept = _renderings(played, settings, source, console) if is_thorough else {}
            views, film = _of_frames(kept, played, settings)
            caption = "The environment's own rendering, which the agent was not shown."
        else:
            pictured = page.illustrated(played, settings.report_frames * source.repeats)
            pictured.sort(key=lambda index: episodes[index].scene)
            drawn = page.views([played[index] for index in pictured], again, spec, interface_of(env), at_once)
            views = zip(pictured, drawn, strict=True)
            film = animation.shots(
                animation.showcase(played, settings.gif_episodes * source.repeats), again, at_once
            )
            caption = page.caption(spec.is_blind, was_shown=bool(spec.frame_size))
        method = comparison.method_of(summary["agent"], [(summary, records)])
        pictures: dict[str, bytes | str] = {"report.html": page.filled([method], records, views, caption)}
        if video and (shots := list(film)):
            pictures[video] = animation.encoded(shots, settings.video)
        folder.write(out, records, stored, pictures)
        spec.finish()
        console.print(f"Wrote the results to {out}. Open {out / 'report.html'}.")

    ranks.on_first(show_and_write)
    return summary


def _renderings(
    played: Sequence[Played], settings: EvalSettings, source: Source, console: Console
) -> dict[int, list[Array]]:
    """By index. A machine that cannot draw them, as one without OpenGL, loses the pictures alone."""
    if not (source.findings.renders and source.repeats):
        return {}
    count = min(_FILMED, max(settings.report_frames, settings.gif_episodes))
    try:
        return {index: rendered(played[index], settings) for index in page.illustrated(played, count)}
    except InputError as error:
        console.print(cell(f"Warning: there are no pictures, since the environment cannot render: {error}"))
        return {}


def _of_frames(
    frames: Mapping[int, list[Array]], played: Sequence[Played], settings: EvalSettings
) -> tuple[Iterable[tuple[int, animation.View]], Iterable[animation.Shot]]:
    """The report's views and the video's shots, of the episodes whose `frames` are there."""
    views = [(index, animation.View(its, [])) for index, its in frames.items()]
    shots = (
        shot for index, its in list(frames.items())[:1] for shot in animation.shots_of(played[index], its)
    )
    return views[: settings.report_frames], shots


def settle_measures(played: Sequence[Played]) -> None:
    """A task that reports its success only when it is won has failed in its other episodes."""
    with_success = {one.episode.split for one in played if one.has_success}
    for one in played:
        one.has_success = one.episode.split in with_success
        if not one.has_success and one.cause != NO_PLAN:
            one.cause = None


def _paths(settings: EvalSettings, source: Source) -> dict[str, str]:
    """Of `source` and `tasks` where they are files, so that a replay finds them from any folder."""
    typed = {"source": source.name if source.files else None, "tasks": settings.tasks}
    return {key: str(user_path(name).absolute()) for key, name in typed.items() if name}


def _without_sight(played: Sequence[Played], spec: AgentSpec) -> float | None:
    """The share of steps. None for an agent that has no camera to set aside, such as the planner."""
    if spec.is_blind:
        return 1.0
    return statistics.without_sight(played) if spec.sees else None


def _gathered(mine: dict[int, Played], episodes: Sequence[Case], ranks: Ranks) -> list[Played]:
    """Every rank's results, in the order of `episodes`."""
    records = [(index, vars(played) | {"episode": None}) for index, played in mine.items()]
    everyones = {index: fields for part in ranks.gather(records) for index, fields in part}
    return [Played(**everyones[index] | {"episode": episode}) for index, episode in enumerate(episodes)]
