"""The `llarp` command. It imports next to nothing, so that Ctrl-C is handled from its first moment."""

import gc
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from llarp.common.kernel_caches import limit_kernel_caches

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    limit_kernel_caches()
    if arguments is None:
        # The process is the command's own. Its libraries are nearly all of its objects, and no garbage, yet
        # the collector would search them for a second as they load.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with _interruptible():
            return _run(words)
    except KeyboardInterrupt:
        print(f"llarp {' '.join(words[:1])}: interrupted.", file=sys.stderr)
        return 130


def _run(words: Sequence[str]) -> int:
    from llarp.cli.dispatch import dispatch
    from llarp.common.memory import explaining_shortage
    from llarp.common.terminal import printable
    from llarp_base.errors import InputError, RunError

    try:
        with explaining_shortage(), _interruptible():
            return dispatch(words)
    except (InputError, RunError) as error:
        print(f"llarp {words[0]}: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


@contextmanager
def _interruptible() -> Iterator[None]:
    """A library that is interrupted as it loads raises some other error in place of `KeyboardInterrupt`."""
    before = signal.getsignal(signal.SIGINT)
    received = []
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        before(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    except Exception:
        if received:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, before)
