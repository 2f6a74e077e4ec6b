"""The world and the episodes that a command's settings ask for."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from language_rearrangement import SPLITS, Episode, evaluation_episodes, read_episodes, training_episodes
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.episodes.scenes import BUILTIN_SCENES
from language_rearrangement.episodes.task_file import TaskFile
from language_rearrangement.solvability import trouble_with
from language_rearrangement.worlds import World
from language_rearrangement.worlds.builtin import BuiltinWorld
from language_rearrangement.worlds.habitat import HabitatWorld
from llarp.common.terminal import cell
from llarp.config.plugins import OBJECTIVES
from llarp.config.settings import EpisodeChoice, MachineSettings, TrainSettings
from llarp.envs import seed_check
from llarp.envs.contract import Findings, blaming, examine, together
from llarp.envs.designed_reward import DesignedReward
from llarp.envs.gymnasium_batch import GymnasiumBatch, split_of
from llarp.envs.making import names_in
from llarp.envs.protocol import Env
from llarp.envs.workers import Workers, share_out
from llarp.envs.wrapped_benchmark import WrappedBenchmark, wrapped_world
from llarp_base.cores import own_cores
from llarp_base.errors import InputError, unknown

MOST_EPISODES = 250_000
"""Of one evaluation, which keeps them all in memory."""
_CHECKED_EPISODES = 50
_LEAST_ROWS_OF_A_WORKER = 16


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
    settings: TrainSettings,
    episodes: Sequence[Episode],
    world: World | None = None,
    findings: Findings | None = None,
) -> Iterator[Env]:
    """One rank's environments, in at most `ppo.env_groups` batches. The first draws in `world`."""
    rows = settings.ppo.num_envs
    groups = min(settings.ppo.env_groups, rows)
    workers = -(-_worker_count(settings, findings or Findings()) // groups)
    group_size = _group_size(settings)
    reward = (
        DesignedReward.read(settings.reward_file, findings or Findings()) if settings.reward_file else None
    )

    def make(count: int, lent: World | None = None) -> Env:
        size = settings.policy.image_size
        if settings.env:
            kind = WrappedBenchmark if wrapped_world(settings.env, settings.env_kwargs) else GymnasiumBatch
            options: dict[str, Any] = {"kwargs": settings.env_kwargs, "weights": settings.env_weights}
            return kind(settings.env, count, image_size=size, findings=findings, reward=reward, **options)
        return RearrangementVectorEnv(
            count,
            episodes=episodes,
            world=lent.borrowed() if lent else make_world(settings),
            image_size=size,
            reward=settings.task.reward,
            require_stop=settings.task.require_stop,
            forgiven=settings.task.forgiven,
            patience=settings.task.patience,
            draw="none" if settings.policy.blind else "needed",
            copy=False,
        )

    for group, count in enumerate(share_out(rows, groups, group_size)):
        if workers:
            yield Workers(make, count, settings.policy.image_size, workers, settings.rank_timeout, group_size)
        else:
            yield make(count, None if group else world)


def _group_size(settings: TrainSettings) -> int:
    """How many neighbouring rows play one episode, and so must be in one batch and one worker."""
    if settings.algorithm == "grpo":
        size = settings.ppo.group_size
    else:
        size = getattr(OBJECTIVES[settings.algorithm], "group_size", 1)
    # The learner refuses rows that make no whole groups.
    return size if isinstance(size, int) and settings.ppo.num_envs % size == 0 else 1


def _worker_count(settings: TrainSettings, findings: Findings) -> int:
    """On a CPU the policy needs every core. Someone else's is forked only if it needs that."""
    given = settings.ppo.env_workers
    if given and settings.world == "habitat":
        raise InputError("Habitat has processes of its own. Set habitat.workers, and not ppo.env_workers.")
    if given is None and findings.needs_isolating:
        return settings.ppo.num_envs
    if given is not None or settings.env or settings.world == "habitat" or sys.platform != "linux":
        return given or 0
    from llarp.common.devices import choose_device  # Slow to import.

    groups = settings.ppo.env_groups
    spare = min(own_cores() - 1, settings.ppo.num_envs // groups // _LEAST_ROWS_OF_A_WORKER)
    # Groups take turns, so each can have all of those cores.
    return spare * groups if spare > 1 and choose_device(settings.device).type == "cuda" else 0


def examined(settings: MachineSettings, console: Console) -> Findings:
    """Refuses an `env` that breaks the contract, and says what a user would not expect of one."""
    if not settings.env:
        if settings.env_kwargs:
            raise InputError("env_kwargs is for an env. Name one, or leave it out.")
        if getattr(settings, "reward_file", None):
            raise InputError("reward_file is for an env. Name one, or choose among ours with task.reward.")
        if settings.measure == "return" or getattr(settings, "env_weights", None):
            raise InputError("measure=return and env_weights are for an env. Name one, or leave them out.")
        return Findings()
    names = names_in(settings.env)
    if len(set(map(split_of, names))) < len(names):
        raise InputError("env names one environment twice. To play it more often, set env_weights.")
    findings = together([_examined(name, settings) for name in names])
    for note in findings.notes:
        console.print(cell(f"Warning: {note}"))
    return findings._replace(measure=settings.measure)


def _examined(name: str, settings: MachineSettings) -> Findings:
    findings = examine(name, settings.env_kwargs)
    maker = seed_check.Maker(name, settings.env_kwargs)
    has_processes = int(os.environ.get("WORLD_SIZE", 1)) > 1
    with blaming(name):
        if isinstance(settings, TrainSettings):
            _check_trainable(settings, findings, maker)
            has_processes |= _worker_count(settings, findings) > 0
        if has_processes:
            _check_processes(findings, maker._replace(timeout=settings.rank_timeout))
    return findings


def _check_trainable(settings: TrainSettings, findings: Findings, maker: seed_check.Maker) -> None:
    if findings.rewinds or (not findings.has_seeded_starts and seed_check.plays_one_list(maker)):
        raise InputError(
            f"{maker.name} takes its episodes from a list, whatever the seed. All instances would repeat "
            f"the same episodes, and so would evaluation. {seed_check.USE_THE_SEED}"
        )
    rows = settings.ppo.num_envs
    validates = 0 < settings.run.validate_every <= settings.run.total_steps
    if workers := _worker_count(settings, findings):
        is_alone = workers >= rows and _group_size(settings) == 1
    else:
        is_alone = rows == 1 and not validates
    if findings.shares_simulator and not is_alone:
        raise InputError(
            f"instances of {maker.name} in one process disturb each other, as if they shared a simulator. "
            "Give each its own, or use algorithm=ppo and leave out ppo.env_workers, for a process each."
        )


def _check_processes(findings: Findings, maker: seed_check.Maker) -> None:
    one_process = "use one process: ppo.env_workers=0, and no torchrun."
    if not findings.has_seeded_starts and seed_check.plays_one_list(maker):
        raise InputError(
            f"every process would repeat the same episodes of {maker.name}, which draws them from a "
            f"generator or a list of its own. {seed_check.USE_THE_SEED} Or, if its instances share no "
            f"simulator, {one_process}"
        )
    if findings.shares_simulator and not seed_check.repeats_beside_another(maker, findings.traces):
        raise InputError(
            f"instances of {maker.name} disturb each other even from other processes. Give each its own "
            f"simulator, or set ppo.num_envs=1 and run.validate_every=0, and {one_process}"
        )


def check_count(episodes: int) -> None:
    if episodes > MOST_EPISODES:
        raise InputError(
            f"that makes {episodes:,} episodes, and the limit is {MOST_EPISODES:,} at once. Ask for fewer."
        )


def check_alone_with_env(**benchmark_settings: object) -> None:
    if given := [key for key, is_set in benchmark_settings.items() if is_set]:
        raise InputError(f"{given[0]} is for Language Rearrangement. Leave it out, or leave out env.")


def habitat_gpu(settings: MachineSettings) -> int | list[int]:
    if settings.habitat.gpu is not None:
        return settings.habitat.gpu
    from llarp.common.devices import choose_device  # Slow to import.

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


def chosen_episodes(settings: EpisodeChoice, world: World, streams: bool = False) -> Iterator[Episode]:
    """Unless the caller `streams` them, their number has a limit."""
    if settings.splits == []:
        raise InputError("splits is empty. Name at least one, or leave it out for all.")
    if settings.episodes is None or settings.tasks is not None:
        tasks = task_file(settings) if settings.tasks else None
        scenes = world.scenes()
        splits = dict.fromkeys(settings.splits or (tasks and tasks.splits) or SPLITS)
        check_count(0 if streams else len(splits) * settings.count)
        for split in splits:
            if split == "training":
                draw = tasks.training_episodes if tasks else training_episodes
                yield from draw(settings.count, scenes=scenes, seed=settings.seed)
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
