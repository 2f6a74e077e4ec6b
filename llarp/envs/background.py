"""Lets an environment work while the policy does."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llarp.envs.protocol import Env

_Result = TypeVar("_Result")


class Background(ThreadPoolExecutor):
    """On leaving its block, no environment is at work any more."""

    def start(self, env: Env, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """The function returned gives the result.

        An environment in this process does the work only then, and in the caller's thread: it would gain
        nothing under the interpreter's lock, and someone else's may not bear another thread.
        """
        return self.submit(work).result if getattr(env, "works_elsewhere", False) else work
