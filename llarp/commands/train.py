"""`llarp train`."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import TYPE_CHECKING

from rich.console import Console

from language_rearrangement import SPLITS, Episode, InputError, training_episodes
from language_rearrangement.episodes.generator import TRAINING_EPISODES
from language_rearrangement.episodes.reading import read_training_episodes
from language_rearrangement.episodes.record import Subset
from language_rearrangement.episodes.task_file import TaskFile
from language_rearrangement.worlds.builtin import BuiltinWorld
from llarp.environments import (
    check_alone_with_env,
    chosen_episodes,
    make_world,
    task_file,
    training_envs,
)
from llarp.evaluation import results
from llarp.evaluation.entrants import entrant_for
from llarp.evaluation.evaluate import evaluate
from llarp.ranks import joined
from llarp.settings import EvalSettings, MachineSettings, TrainSettings
from llarp.training.run_folder import RunFolder
from llarp.training.wandb_process import Watcher

if TYPE_CHECKING:
    from llarp.policy.policy import Policy


def run(settings: TrainSettings, console: Console) -> int:
    with (
        joined(settings.device, settings.rank_timeout) as ranks,
        closing(RunFolder(settings)) as folder,
        closing(Watcher(folder.path, settings.wandb)) as watcher,
    ):
        console.quiet = ranks.rank > 0
        ranks.on_first(folder.check)
        episodes = _episodes(settings, console)
        from llarp.training.trainer import Hooks, train  # Slow to import, so the checks above come first.

        final = EvalSettings(
            **{field.name: getattr(settings, field.name) for field in dataclasses.fields(MachineSettings)},
            tasks=settings.tasks,
            splits=[*SPLITS, *TaskFile(settings.tasks).splits] if settings.tasks else None,
            policy=str(folder.path),
            out=str(folder.path / "eval"),
            count=settings.run.eval_episodes,
            num_envs=settings.ppo.num_envs,
        )

        brief = dataclasses.replace(
            final, count=settings.run.validation_episodes, seed=1, gif_episodes=3, report_frames=0
        )
        if settings.tasks:
            # A split that cannot be played is refused now, and not after training.
            list(chain(*(chosen_episodes(s, BuiltinWorld()) for s in (brief, final) if s.count)))

        def validate(policy: "Policy", steps: int) -> dict[str, float]:
            here = dataclasses.replace(brief, out=str(folder.path / "validation" / str(steps)))
            try:
                summary = evaluate(here, ranks, Console(quiet=True), entrant_for(here, policy))
                return results.scores(summary, "validation")
            except InputError as error:
                console.print(f"Warning: training goes on without this validation: {error}")
                return {}

        if seen := _evaluation_splits(episodes) if settings.episodes else []:
            console.print(
                f"Warning: these are evaluation episodes of {', '.join(seen)}. The results will say so."
            )
        # Read now, or else the reader would be loaded again beside all that training holds.
        validated = 0 < settings.run.validate_every <= settings.run.total_steps and not settings.env
        later = chosen_episodes(brief, BuiltinWorld()) if validated and settings.world == "builtin" else ()
        hooks = Hooks(
            instructions=(e.instruction for e in chain(episodes, later)),
            evaluation_splits=seen,
            begun=watcher.start,
            validate=validate,
        )
        with ExitStack() as stack:
            envs = [stack.enter_context(closing(env)) for env in training_envs(settings, episodes)]
            policy, stop_signal = train(settings, envs, hooks, folder, ranks, console)
        if stop_signal:
            console.print(f"Saved on signal {stop_signal}. The same command resumes.")
            return 128 + stop_signal
        console.print(f"The policy is in {folder.policy}.")
        if settings.run.eval_episodes:
            evaluate(final, ranks, console, entrant_for(final, policy))
    return 0


def _episodes(settings: TrainSettings, console: Console) -> Sequence[Episode]:
    task = settings.task
    if settings.env:
        check_alone_with_env(
            world=settings.world != "builtin",
            episodes=settings.episodes,
            tasks=settings.tasks,
            **{"task.families": task.families, "task.require_stop": task.require_stop},
            **{"run.imitation_steps": settings.run.imitation_steps},
        )
        return ()
    world = make_world(settings)
    if task.families is not None and (settings.episodes or settings.tasks):
        raise InputError(
            "task.families chooses among the built-in ones. Leave it out with episodes or tasks."
        )
    if settings.tasks:
        return task_file(settings).training_episodes(task.pool or TRAINING_EPISODES, world.scenes())
    if not settings.episodes:
        return training_episodes(
            task.pool or TRAINING_EPISODES, scenes=world.scenes(), families=task.families
        )
    episodes = read_training_episodes(settings.episodes)
    if not task.pool or len(episodes) <= task.pool:
        return episodes
    console.print(
        f"Training on {task.pool:,} of the {len(episodes):,} episodes. task.pool=null takes them all."
    )
    return Subset(episodes, task.pool)


def _evaluation_splits(episodes: Sequence[Episode]) -> list[str]:
    """The benchmark's splits that a sample of stored training episodes comes from."""
    sample = list(Subset(episodes, 1000))
    return [
        s
        for s in SPLITS
        if any(e.split == s and (s != "train" or e.id.startswith("train/0/")) for e in sample)
    ]
