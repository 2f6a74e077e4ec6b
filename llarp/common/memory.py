"""Sizes that cannot fit are refused before the system would kill the process for them."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from llarp_base.errors import InputError, RunError


def machine_bytes() -> int:
    return given_bytes() or int(psutil.virtual_memory().total + psutil.swap_memory().total)


def given_bytes() -> int:
    """What the user says that there is, as for a container or a job, or else 0."""
    return bytes_from_environment("LLARP_MEMORY_MB", 0)


def bytes_from_environment(variable: str, default: int) -> int:
    """The variable is in megabytes."""
    given = os.environ.get(variable)
    if not given:
        return default
    if not given.isdecimal():
        raise InputError(f"{variable} must be a whole number of megabytes, not {given!r}.")
    return int(given) << 20


def check_fits(size: float, what: str, remedy: str) -> None:
    """`size` is the least that `what` takes, in bytes."""
    total = machine_bytes()
    if size > total:
        raise InputError(
            f"{what} would take at least {size / 2**30:,.0f} GiB of memory, and this machine has "
            f"{total / 2**30:,.0f}. {remedy}"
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
        # torch has a class for a GPU's shortage, but only a message for the host's.
        is_short = "OutOfMemory" in type(error).__name__ or "can't allocate memory" in str(error)
        if not (is_short or isinstance(error, MemoryError)):
            raise
        raise RunError(
            "out of memory. What was saved is intact. Choose fewer environments, a lower "
            f"ppo.micro_batch_tokens or a smaller model. ({error!s:.200})"
        ) from error
