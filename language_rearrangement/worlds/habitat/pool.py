"""Worker processes in another interpreter, with their frames in shared memory."""

import errno
import json
import logging
import mmap
import os
import signal
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llarp_base.errors import InputError, RunError

Call = tuple[str, dict[str, Any]]
"""A method of the worker's simulator, and its arguments."""

_SERVE = Path(__file__).parent / "worker" / "serve.py"
_LAST_WORDS_BYTES = 2000
_GRACE_SECONDS = 0.1
_log = logging.getLogger(__name__)


class WorkerError(RunError):
    """A worker raised an exception, whose traceback is the message, or kept crashing."""

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        """The name of the worker's exception."""


class _WorkerLost(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Launch:
    python: str
    backend: Path
    """A file that defines `Simulator`."""
    arguments: Mapping[str, Any]
    directory: Path
    timeout: float
    gpus: Sequence[int]

    def gpu_of(self, worker: int) -> int:
        """Dealt to each rank's first worker, then to each one's second: even, however many of them start."""
        rank = int(os.environ.get("LOCAL_RANK") or 0)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return self.gpus[(worker * ranks + rank) % len(self.gpus)]


class _Worker:
    def __init__(self, launch: Launch, index: int, frames_descriptor: int) -> None:
        self._socket, theirs = socket.socketpair()
        self._timeout = launch.timeout
        self._replies = self._socket.makefile("rb")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = theirs.fileno(), frames_descriptor
        with theirs:
            self.process = subprocess.Popen(
                [launch.python, _SERVE, *map(str, descriptors), launch.backend],
                cwd=launch.directory,
                env={"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet", **os.environ},
                pass_fds=descriptors,
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                # Ctrl-C is for the trainer, which closes its workers when it is done with them.
                start_new_session=True,
            )
        files = self._replies, self._socket, self._output, self.process.stdin
        self.stop = weakref.finalize(self, _stop, self.process, files)
        self._awaited = 0
        self.send({**launch.arguments, "gpu": launch.gpu_of(index)})

    def send(self, request: object) -> None:
        self._awaited += 1
        self._socket.settimeout(self._timeout)
        # A worker that is gone is found out in `receive`.
        with suppress(OSError):
            self._socket.sendall(json.dumps(request).encode() + b"\n")

    def receive(self, deadline: float) -> list[Any]:
        """The results of the latest request."""
        while self._awaited:
            self._socket.settimeout(max(deadline - time.monotonic(), _GRACE_SECONDS))
            try:
                line = self._replies.readline()
            except TimeoutError:
                raise _WorkerLost(f"gave no answer for {self._timeout:g} s") from None
            except OSError:
                line = b""
            if not line.endswith(b"\n"):
                raise _WorkerLost(self._cause_of_death())
            self._awaited -= 1
            reply = json.loads(line)
            if "error" in reply:
                raise WorkerError(f"a simulator worker failed:\n{reply['traceback']}", reply["error"])
        return list(reply["results"])

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        printed = self._output.read().decode(errors="replace").strip()
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"{ending}, after printing:\n{printed}\n" if printed else ending


def _stop(process: subprocess.Popen[bytes], files: Iterable[Any]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for file in files:
        file.close()


class WorkerPool:
    """A worker starts when it is first needed. One that is lost is replaced, at most `restarts` times."""

    def __init__(self, launch: Launch, workers: int, frame_bytes: int, restarts: int) -> None:
        self._launch = launch
        self._restarts = restarts
        # The file has no name, so the kernel frees it with its last process, however that ends.
        self._file = tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)  # noqa: SIM115
        self._file.truncate(frame_bytes)
        self.frames = mmap.mmap(self._file.fileno(), frame_bytes)
        self._workers: dict[int, _Worker] = {}
        self.restarted = [0] * workers

    def send(self, index: int, calls: list[Call]) -> None:
        """Have a worker make calls whose results nobody waits for. A later `run` reports any failure."""
        self._started(index).send(calls)

    def run(self, shares: Mapping[int, list[Call]]) -> dict[int, list[Any]]:
        """Have workers make their calls at the same time. One that had to be replaced makes them anew."""
        results: dict[int, list[Any]] = {}
        lost: dict[int, _WorkerLost] = {}
        while waiting := [index for index in shares if index not in results]:
            for index, cause in lost.items():
                self._count_restart(index, cause)
            # All are started, and all time out, together: a node's workers often fail for one reason.
            started = [self._started(index) for index in waiting]
            for index, worker in zip(waiting, started, strict=True):
                worker.send(shares[index])
            deadline = time.monotonic() + self._launch.timeout
            lost = {}
            for index in waiting:
                try:
                    results[index] = self._workers[index].receive(deadline)
                except _WorkerLost as cause:
                    self.retire(index)
                    lost[index] = cause
        return {index: results[index] for index in shares}

    def retire(self, index: int) -> None:
        """End a worker. The next call starts another, which by itself does not count as a restart."""
        self._workers.pop(index).stop()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()
        self._file.close()

    def _started(self, index: int) -> _Worker:
        if index not in self._workers:
            try:
                self._workers[index] = _Worker(self._launch, index, self._file.fileno())
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                raise InputError(
                    f"simulator worker {index} needs more open files than `ulimit -n` allows. Raise that, or "
                    "lower habitat.workers."
                ) from error
        return self._workers[index]

    def _count_restart(self, index: int, cause: _WorkerLost) -> None:
        if self.restarted[index] == self._restarts:
            raise WorkerError(
                f"simulator worker {index} was restarted {self._restarts} times, and then {cause}\n"
                "`llarp doctor world=habitat` checks the set-up."
            )
        self.restarted[index] += 1
        _log.warning(
            "Restarting simulator worker %d (%d of %d). It %s",
            *(index, self.restarted[index], self._restarts, cause),
        )
