"""One call of someone else's code in a process of its own, which has all that this one has registered."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from llarp.envs.generators import after_fork
from llarp.envs.making import with_traceback
from llarp_base.errors import InputError

_Result = TypeVar("_Result")


def in_a_fork(work: Callable[[], _Result], timeout: float) -> _Result:
    """If it fails, crashes or hangs, that is an `InputError` here."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("this system cannot fork a process")
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(work, theirs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise InputError(f"it gave no answer for {timeout:g} s in a forked process")
        answer: _Result | InputError = ours.recv()
    except EOFError:
        raise InputError("it has crashed in a forked process") from None
    finally:
        ours.close()
        process.kill()
        process.join()
    if isinstance(answer, InputError):
        raise answer
    return answer


def _send(work: Callable[[], object], pipe: Connection) -> None:
    after_fork()
    try:
        pipe.send(work())
    except Exception as error:  # Someone else's code can fail in any way.
        pipe.send(error if isinstance(error, InputError) else InputError(with_traceback(error)))
