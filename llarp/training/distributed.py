"""Joins the job that torchrun has started this process in, if there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from llarp.ranks import Ranks


@contextmanager
def joined(device: str, timeout: float) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    from llarp.training.torch_ranks import TorchRanks  # Slow to import.

    ranks = TorchRanks(device, timeout)
    yield ranks
    ranks.leave()
