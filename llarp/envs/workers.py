"""Steps environments in other processes, which draw into shared memory.

Workers are forked, so that they have the episodes, and whatever a program has registered, without a copy.
"""

import contextlib
import mmap
import multiprocessing
import os
import select
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from llarp.envs.generators import after_fork
from llarp.envs.protocol import Action, Array, Env, Expert, Info, Normalising, Observation
from llarp.envs.restarting import Stepped, joined, step_on
from llarp_base.errors import InputError, RunError

_SECONDS_TO_LEAVE = 5
_FILES_OF_A_WORKER = 3
_SPARE_FILES = 128
"""For models, checkpoints and logs."""
_ARRAYS = "more_images", "vector"
_RESUME = "The same command resumes from the last checkpoint."


class Workers:
    """One batch, whose rows are shared out. An observation's frames hold only until the next step."""

    works_elsewhere = True

    def __init__(
        self,
        make: Callable[[int], Env],
        rows: int,
        image_size: int,
        count: int,
        timeout: float,
        group_size: int = 1,
    ) -> None:
        """`make` is given a number of rows. A worker that is silent for `timeout` seconds counts as dead.

        Each gets whole groups of rows, so there may be fewer than `count`.
        """
        if "fork" not in multiprocessing.get_all_start_methods():
            raise InputError("this system cannot fork worker processes. Set ppo.env_workers=0.")
        self.num_envs = rows
        self._timeout = timeout
        shape = (rows, image_size, image_size, 3)
        self._frames = np.frombuffer(mmap.mmap(-1, int(np.prod(shape))), np.uint8).reshape(shape)
        self.rows_by_worker = share_out(rows, count, group_size)
        self._shares = [slice(*ends) for ends in pairwise(accumulate(self.rows_by_worker, initial=0))]
        _allow_open_files(len(self._shares))
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        context = multiprocessing.get_context("fork")
        try:
            for share in self._shares:
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                arguments = make, self._frames[share], theirs, self._pipes
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                self._processes.append(process)
                theirs.close()
            self.metadata, self.declares_skills = self._replies()[0]
        except OSError as error:
            self.close()
            raise InputError(
                f"cannot start {len(self._shares)} workers: {error}. Lower ppo.env_workers."
            ) from error
        except BaseException:
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        size = (options or {}).get("group_size", 1)
        if any(rows % size for rows in self.rows_by_worker):
            raise InputError(
                f"each worker needs whole groups of {size} environments. Set ppo.env_workers to a divisor of "
                f"{self.num_envs // size}, or give the objective's class its group_size."
            )
        seeds = np.random.default_rng(seed).integers(1 << 63, size=len(self._pipes)).tolist()
        observations, infos = zip(
            *self._ask("reset", [{"seed": s, "options": options} for s in seeds]), strict=True
        )
        return joined(observations) | {"image": self._frames}, joined(infos)

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        return self._stepped("step", actions)[:5]

    def step_on(self, actions: Array) -> Stepped:
        """The step and the restarts in one exchange."""
        return self._stepped("step_on", actions)

    def restart(self) -> Observation:
        return joined(self._ask("restart", [None] * len(self._pipes))) | {"image": self._frames}

    def look_ahead(self, episodes: int) -> list[str]:
        return [
            text for part in self._ask("look_ahead", [episodes] * len(self._pipes)) for text in part or ()
        ]

    def expert_skills(self, rows: Sequence[int]) -> list[Action]:
        own = [[row - s.start for row in sorted(rows) if s.start <= row < s.stop] for s in self._shares]
        skills = (skill for part in self._ask("expert_skills", own) for skill in part)
        by_row = dict(zip(sorted(rows), skills, strict=True))
        return [by_row[row] for row in rows]

    def set_progress(self, share: float) -> None:
        self._ask("set_progress", [share] * len(self._pipes))

    def statistics(self) -> dict[str, Any]:
        """The first worker's. All of them measure the same distribution."""
        return dict(self._ask("statistics", [None] * len(self._pipes))[0])

    def use_statistics(self, by_task: Mapping[str, Any]) -> None:
        self._ask("use_statistics", [by_task] * len(self._pipes))

    def hold_statistics(self, by_task: Mapping[str, Any]) -> None:
        self._ask("hold_statistics", [by_task] * len(self._pipes))

    def snapshot(self) -> dict[str, Any]:
        return {"workers": self._ask("snapshot", [None] * len(self._pipes))}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._ask("restore", snapshot["workers"])

    def close(self) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
            pipe.close()
        for process in self._processes:
            process.join(_SECONDS_TO_LEAVE)
            process.kill()
            process.join()

    def _stepped(self, request: str, actions: Array) -> Stepped:
        replies = self._ask(request, [actions[share].tolist() for share in self._shares])
        observations, *outcomes, infos, lasts = zip(*replies, strict=True)
        rewards, terminated, truncated = (np.array([*chain(*parts)]) for parts in outcomes)
        observation = joined(observations) | {"image": self._frames}
        return Stepped(observation, rewards, terminated, truncated, joined(infos), joined(lasts))

    def _ask(self, request: str, arguments: Sequence[Any]) -> list[Any]:
        for pipe, argument in zip(self._pipes, arguments, strict=True):
            # A worker that is gone is reported when its reply is due.
            with contextlib.suppress(OSError):
                pipe.send((request, argument))
        return self._replies()

    def _replies(self) -> list[Any]:
        replies = []
        for number, (pipe, process) in enumerate(zip(self._pipes, self._processes, strict=True)):
            (waiting := select.poll()).register(pipe, select.POLLIN)
            if not waiting.poll(1000 * self._timeout):
                raise RunError(f"environment worker {number} was silent for {self._timeout:g} s. {_RESUME}")
            try:
                replies.append(pipe.recv())
            except (EOFError, OSError):
                process.join(_SECONDS_TO_LEAVE)
                raise RunError(
                    f"environment worker {number} has died, with exit code {process.exitcode}. {_RESUME}"
                ) from None
            if isinstance(replies[-1], Exception):
                raise replies[-1]
        return replies


def share_out(rows: int, parts: int, group_size: int = 1) -> list[int]:
    """Into at most `parts`, as evenly as whole groups allow: 64 rows in groups of 8 make 24, 24 and 16."""
    groups = rows // group_size
    return [group_size * len(range(part, groups, parts)) for part in range(min(parts, groups))]


def _allow_open_files(workers: int) -> None:
    """Raises this process's soft limit, if the workers' pipes need that."""
    import resource  # Like fork, it is not on every system.

    needed = len(os.listdir("/dev/fd")) + _FILES_OF_A_WORKER * workers + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"{workers} workers need {needed} open files, and `ulimit -n` allows {hard}. Raise that, or "
            "lower ppo.env_workers."
        )
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _serve(make: Callable[[int], Env], frames: Array, pipe: Connection, others: list[Connection]) -> None:
    # A launcher signals the whole job, and the trainer still needs its workers to save a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # With these open, it would not notice that the trainer is gone.
    for other in others:
        other.close()
    after_fork()
    # The processes are the parallelism, so no world starts threads of its own.
    os.environ["LOCAL_WORLD_SIZE"] = str(os.cpu_count() or 1)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            with contextlib.closing(make(len(frames))) as env:
                pipe.send((env.metadata, getattr(env, "declares_skills", False)))
                while (message := pipe.recv())[0] != "close":
                    pipe.send(_answer(env, frames, *message))
        except (InputError, RunError) as error:
            pipe.send(error)
        except Exception:
            pipe.send(RunError(f"an environment failed in its worker:\n{traceback.format_exc()}"))


def _answer(env: Env, frames: Array, request: str, argument: Any) -> Any:
    if request == "reset":
        observation, info = env.reset(**argument)
        return _sent(observation, frames), _as_lists(info)
    if request == "restart":
        return _sent(env.restart(), frames)
    if request in ("step", "step_on"):
        actions = np.array(argument)
        stepped = step_on(env, actions) if request == "step_on" else Stepped(*env.step(actions), {})
        outcomes = (column.tolist() for column in (stepped.rewards, stepped.terminated, stepped.truncated))
        return _sent(stepped.observation, frames), *outcomes, _as_lists(stepped.info), stepped.last
    if request == "snapshot":
        return env.snapshot()
    if request == "statistics":
        return env.statistics() if isinstance(env, Normalising) else {}
    if request == "expert_skills" and not isinstance(env, Expert):
        raise InputError("run.imitation_steps needs an environment with an expert.")
    return getattr(env, request, lambda _: None)(argument)


def _sent(observation: Observation, frames: Array) -> dict[str, list[Any]]:
    frames[:] = observation.pop("image")
    return _as_lists(observation)


def _as_lists(columns: dict[str, Any]) -> dict[str, list[Any]]:
    """They travel several times as fast as small arrays do."""
    return {
        key: list(column) if isinstance(column, tuple) or key in _ARRAYS else column.tolist()
        for key, column in columns.items()
        if key[0] != "_"
    }
