"""How much of the machine is this process's."""

import os


def own_cores() -> int:
    """The cores that this process may use, shared out among the ranks of its node."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, allowed // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
