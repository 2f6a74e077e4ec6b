"""Ranks over torch.distributed: gradients by NCCL on GPUs, everything else by Gloo."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from llarp.common.devices import choose_device
from llarp.common.ranks import Ranks
from llarp_base.errors import InputError, RunError

_JOINS = itertools.count()
_Meeting = tuple[Any, int, int]
"""The job's store, this rank, and the number of ranks."""
_MET: dict[tuple[str, str], _Meeting] = {}


class TorchRanks(Ranks):
    _is_joined = False
    """Whether the process group of this process is one of ours."""

    def __init__(self, device: str, timeout: float) -> None:
        self._timeout = timeout
        patience = timedelta(seconds=timeout)
        self.rank = int(os.environ.get("RANK", 0))
        backend = "gloo"
        if (chosen := choose_device(device)).type == "cuda":
            torch.cuda.set_device(chosen)
            backend = "cpu:gloo,cuda:nccl"
        if TorchRanks._is_joined:
            # A program has caught the error that ended its last job.
            self.leave()
        with self._joining():
            store, self.rank, self.size = _rendezvous(
                os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], patience
            )
            # torchrun's store outlives the workers that it restarts, and each of a program's calls.
            self._store = dist.PrefixStore(  # type: ignore[attr-defined]
                f"llarp/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_JOINS)}", store
            )
            dist.init_process_group(
                backend, store=self._store, rank=self.rank, world_size=self.size, timeout=patience
            )
        TorchRanks._is_joined = True

    def gather_numbers(self, number: int) -> list[int]:
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        with self._exchange():
            dist.all_reduce(numbers)
        return list(numbers.tolist())

    def gather_bytes(self, content: bytes) -> list[bytes]:
        self._meet()
        lengths = self.gather_numbers(len(content))
        parts = []
        with self._exchange():
            for rank, length in enumerate(lengths):
                part = (
                    np.frombuffer(content, np.uint8).copy()
                    if rank == self.rank
                    else np.empty(length, np.uint8)
                )
                if length:
                    dist.broadcast(torch.from_numpy(part), rank)
                parts.append(part.tobytes())
        return parts

    def all_reduce(self, tensor: Tensor) -> None:
        self._meet()
        with self._exchange():
            if tensor.is_cuda:
                # NCCL returns at once and then waits in silence, while Gloo reports a rank that is gone.
                dist.all_reduce(torch.zeros(1))
            dist.all_reduce(tensor)

    def count(self, amount: int) -> int:
        with self._exchange():
            return self._store.add("counter", amount)

    def wait_for_all(self) -> None:
        """Rank 0's node may host the store, so it must not go first."""
        self.gather(None)

    def leave(self) -> None:
        TorchRanks._is_joined = False
        dist.destroy_process_group()

    def _meet(self) -> None:
        if self.before_exchange:
            self.before_exchange()

    @contextmanager
    def _joining(self) -> Iterator[None]:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            if "EADDRINUSE" in cause or "already in use" in cause:
                raise InputError(f"the port of {address} is taken. Choose another MASTER_PORT.") from error
            raise RunError(
                f"rank {self.rank} could not join its job at {address} within rank_timeout="
                f"{self._timeout:g} s. Check that every rank is started, and can reach it. ({cause})"
            ) from error

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError(
                f"rank {self.rank} lost contact with another rank, which has died or was silent for "
                f"rank_timeout={self._timeout:g} s. The same command resumes from the last checkpoint. "
                f"({str(error).splitlines()[0]})"
            ) from error


def _rendezvous(host: str, port: str, timeout: timedelta) -> _Meeting:
    """Once for a process. Were rank 0 to close its store, another's next join could miss it."""
    if (host, port) not in _MET:
        _MET[host, port] = next(rendezvous("env://", timeout=timeout))
    return _MET[host, port]
