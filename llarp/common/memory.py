"""Sizes that cannot fit are refused before the system would kill the process for them."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from llarp_base.errors import InputError, RunError


def bytes_from_environment(variable: str, default: int) -> int:
    """The variable is in megabytes."""
    given = os.environ.get(variable)
    if not given:
        return default
    if not given.isdecimal():
        raise InputError(f"{variable} must be a whole number of megabytes, not {given!r}.")
    return int(given) << 20


def check_fits(size: float, what: str, remedy: str, gpu_bytes: int | None = None) -> None:
    """`size` is the least that `what` takes, in bytes: on the host, or on a GPU that has `gpu_bytes`."""
    # A container or a job may have less than the machine.
    host_bytes = bytes_from_environment(
        "LLARP_MEMORY_MB", psutil.virtual_memory().total + psutil.swap_memory().total
    )
    place, total = ("the GPU", gpu_bytes) if gpu_bytes else ("this machine", host_bytes)
    if size > total:
        raise InputError(
            f"{what} would take at least {size / 2**30:,.1f} GiB of memory, and {place} has "
            f"{total / 2**30:,.1f}. {remedy}"
        )


@contextmanager
def sparing_what_is_loaded() -> Iterator[None]:
    """The garbage collector skips the libraries and models meanwhile, which are nearly all objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def explaining_shortage() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_a_gpu = re.search("CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED", str(error))
        on_the_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (on_a_gpu or on_the_host):
            raise
        raise RunError(
            f"{'the GPU' if on_a_gpu else 'this machine'} ran out of memory. What was saved is intact. Lower "
            "ppo.micro_batch_tokens, ppo.num_envs (num_envs in an evaluation) or ppo.rollout_steps, or set "
            "ppo.checkpoint_activations=true. A new run can also have fewer policy.layers or a smaller "
            f"policy.image_size. ({error!s:.200})"
        ) from error
