"""Joins the job that torchrun has started this process in, if there is one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from llarp.common.ranks import Ranks
from llarp_base.errors import InputError

_log = logging.getLogger(__name__)


@contextmanager
def joined(device: str, timeout: float) -> Iterator[Ranks]:
    # Under torchrun even a lone rank joins, so that one card can try all that a job of many does.
    if _checked_size() == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks()
        return
    from llarp.training.torch_ranks import TorchRanks  # Slow to import.

    ranks = TorchRanks(device, timeout)
    # After an error it does not leave: under NCCL that waits for the other ranks, with the cause unprinted.
    # They learn of it when this process ends, or joins again.
    yield ranks
    ranks.wait_for_all()
    ranks.leave()


def _checked_size() -> int:
    """From torchrun's variables, of which another launcher may have set only some."""
    given = {name: os.environ.get(name, "").strip() for name in ("WORLD_SIZE", "RANK", "MASTER_PORT")}
    if not given["WORLD_SIZE"]:
        if given["RANK"] not in ("", "0"):
            _log.warning("Warning: RANK is set and WORLD_SIZE is not, so this process works alone.")
        return 1
    if given["WORLD_SIZE"] == "1":
        return 1
    size = _number("WORLD_SIZE", range(1, 1 << 20))
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"WORLD_SIZE is {size}, but there is no {' and no '.join(missing)}. Start the job with torchrun, "
            "or unset WORLD_SIZE."
        )
    _number("RANK", range(size))
    _number("MASTER_PORT", range(1 << 16))
    return size


def _number(name: str, allowed: range) -> int:
    if not ((text := os.environ[name].strip()).isdecimal() and int(text) in allowed):
        raise InputError(f"{name} must be a number from {allowed[0]} to {allowed[-1]:,}, not {text!r}.")
    return int(text)
