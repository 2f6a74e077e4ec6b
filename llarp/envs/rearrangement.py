"""The world and the episodes that a command's settings ask for."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from language_rearrangement import SPLITS, Episode, evaluation_episodes, read_episodes, training_episodes
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.episodes.scenes import BUILTIN_SCENES
from language_rearrangement.episodes.task_file import TaskFile
from language_rearrangement.errors import InputError, unknown
from language_rearrangement.solvability import trouble_with
from language_rearrangement.worlds import World
from language_rearrangement.worlds.builtin import BuiltinWorld
from language_rearrangement.worlds.habitat import HabitatWorld
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.protocol import Env
from llarp.envs.wrapped_benchmark import WrappedBenchmark, wrapped_world
from llarp.settings import EpisodeChoice, MachineSettings, TrainSettings

_CHECKED_EPISODES = 50


def make_world(settings: MachineSettings, cache: Path | None = None) -> World:
    if settings.world == "builtin":
        return BuiltinWorld()
    habitat = settings.habitat
    return HabitatWorld(
        habitat.data,
        python=habitat.python,
        config=habitat.config,
        workers=habitat.workers,
        gpu=habitat_gpu(settings),
        timeout=habitat.timeout,
        restarts=habitat.restarts,
        recorded_reach=habitat.recorded_reach,
        cache=cache,
    )


def training_envs(
    settings: TrainSettings, episodes: Sequence[Episode], world: World | None = None
) -> Iterator[Env]:
    """One rank's environments, in `ppo.env_groups` batches. The first borrows the simulators of `world`."""
    rows, groups = settings.ppo.num_envs, settings.ppo.env_groups
    if groups > rows:
        raise InputError(f"ppo.env_groups is {groups}, but there are only ppo.num_envs={rows}.")
    for group in range(groups):
        count = len(range(group, rows, groups))
        if settings.env:
            kind = WrappedBenchmark if wrapped_world(settings.env) else GymnasiumBatch
            yield kind(settings.env, count, image_size=settings.policy.image_size)
            continue
        yield RearrangementVectorEnv(
            count,
            episodes=episodes,
            world=world.borrowed() if world and not group else make_world(settings),
            image_size=settings.policy.image_size,
            reward=settings.task.reward,
            require_stop=settings.task.require_stop,
            forgiven=settings.task.forgiven,
            patience=settings.task.patience,
            draw="none" if settings.policy.blind else "needed",
        )


def check_alone_with_env(**benchmark_settings: object) -> None:
    if given := [key for key, is_set in benchmark_settings.items() if is_set]:
        raise InputError(f"{given[0]} is for Language Rearrangement. Leave it out, or leave out env.")


def habitat_gpu(settings: MachineSettings) -> int:
    if settings.habitat.gpu is not None:
        return settings.habitat.gpu
    from llarp.devices import choose_device  # Slow to import.

    device = choose_device(settings.device)
    return device.index if device.type == "cuda" else -1


def task_file(settings: EpisodeChoice | TrainSettings) -> TaskFile:
    """Its training families are checked on a sample."""
    if settings.episodes is not None:
        raise InputError("tasks is for generated episodes. Leave it out, or leave out episodes.")
    tasks = TaskFile(str(settings.tasks))
    check_solvable(tasks.own_training_samples(_CHECKED_EPISODES, BUILTIN_SCENES), tasks)
    return tasks


def check_solvable(episodes: Iterable[Episode], tasks: TaskFile) -> None:
    for episode in episodes:
        if trouble := trouble_with(episode):
            where = tasks.where(episode.family)
            raise InputError(f"{where}: family {episode.family}: {trouble}, in {episode.instruction!r}")


def chosen_episodes(settings: EpisodeChoice, world: World) -> Iterator[Episode]:
    if settings.splits == []:
        raise InputError("splits is empty. Name at least one, or leave it out for all.")
    if settings.episodes is None or settings.tasks is not None:
        tasks, scenes = task_file(settings) if settings.tasks else None, world.scenes()
        for split in dict.fromkeys(settings.splits or (tasks and tasks.splits) or SPLITS):
            if split == "training":
                yield from (tasks.training_episodes if tasks else training_episodes)(
                    settings.count, scenes=scenes
                )
                continue
            generate = tasks.evaluation_episodes if tasks else evaluation_episodes
            if tasks and split in tasks.splits:
                check_solvable(generate(split, settings.count, settings.seed, BUILTIN_SCENES), tasks)
            yield from generate(split, settings.count, settings.seed, scenes)
        return
    present = {}
    for episode in read_episodes(settings.episodes):
        present[episode.split] = True
        if settings.splits is None or episode.split in settings.splits:
            yield episode
    for split in settings.splits or ():
        if split not in present:
            raise InputError(f"{settings.episodes}: {unknown('split', split, present)}")
