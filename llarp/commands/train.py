"""`llarp train`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from rich.console import Console

from language_rearrangement import Episode, InputError, training_episodes
from language_rearrangement.episodes.generator import TRAINING_EPISODES
from language_rearrangement.episodes.reading import read_training_episodes
from language_rearrangement.episodes.record import Subset
from llarp.commands import eval as evaluation
from llarp.commands.environments import check_alone_with_env, make_world, training_envs
from llarp.ranks import joined
from llarp.settings import EvalSettings, TrainSettings
from llarp.training.run_folder import RunFolder


def run(settings: TrainSettings, console: Console) -> int:
    with joined(settings.device, settings.rank_timeout) as ranks, closing(RunFolder(settings)) as folder:
        console.quiet = ranks.rank > 0
        ranks.on_first(folder.check)
        episodes = _episodes(settings, console)
        from llarp.training.trainer import train  # Slow to import, so the checks above come first.

        with ExitStack() as stack:
            envs = [stack.enter_context(closing(env)) for env in training_envs(settings, episodes)]
            policy, stop_signal = train(
                settings, envs, (e.instruction for e in episodes), folder, ranks, console
            )
        if stop_signal:
            console.print(f"Saved on signal {stop_signal}. The same command resumes.")
            return 128 + stop_signal
        console.print(f"The policy is in {folder.policy}.")

        if settings.run.eval_episodes:
            final = EvalSettings(
                world=settings.world,
                env=settings.env,
                device=settings.device,
                habitat=settings.habitat,
                policy=str(folder.path),
                out=str(folder.path / "eval"),
                count=settings.run.eval_episodes,
                num_envs=settings.ppo.num_envs,
            )
            evaluation.evaluate(final, ranks, console, policy)
    return 0


def _episodes(settings: TrainSettings, console: Console) -> Sequence[Episode]:
    task = settings.task
    if settings.env:
        check_alone_with_env(
            world=settings.world != "builtin",
            episodes=settings.episodes,
            **{"task.families": task.families, "task.require_stop": task.require_stop},
            **{"run.imitation_steps": settings.run.imitation_steps},
        )
        return ()
    world = make_world(settings)
    if not settings.episodes:
        return training_episodes(
            task.pool or TRAINING_EPISODES, scenes=world.scenes(), families=task.families
        )
    if task.families is not None:
        raise InputError("task.families is for generated episodes. Leave it out, or leave out episodes.")
    episodes = read_training_episodes(settings.episodes)
    if not task.pool or len(episodes) <= task.pool:
        return episodes
    console.print(
        f"Training on {task.pool:,} of the {len(episodes):,} episodes. task.pool=null takes them all."
    )
    return Subset(episodes, task.pool)
