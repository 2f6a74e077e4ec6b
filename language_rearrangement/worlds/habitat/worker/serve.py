"""A worker's main loop: serve.py SOCKET_FD FRAMES_FD BACKEND_FILE.

Requests and replies are lines of JSON. The first request holds the arguments of the backend's
`Simulator`; each later one lists calls of its methods.
"""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import runpy
import signal
import socket
import sys
import traceback


def main(connection: int, frames: int, backend: str) -> None:
    _die_with_the_trainer()
    simulator = None
    with socket.socket(fileno=connection).makefile("rwb") as stream:
        while line := stream.readline():
            request = json.loads(line)
            reply: dict[str, object]
            try:
                if simulator is None:
                    simulator = runpy.run_path(backend)["Simulator"](mmap.mmap(frames, 0), **request)
                    reply = {"results": []}
                else:
                    reply = {"results": [getattr(simulator, name)(**values) for name, values in request]}
                text = json.dumps(reply)
            except Exception as error:
                text = json.dumps({"error": type(error).__name__, "traceback": traceback.format_exc()})
            stream.write(text.encode() + b"\n")
            stream.flush()


def _die_with_the_trainer() -> None:
    """Standard input is a pipe that the trainer never writes to. When it closes, the kernel kills us.

    That also stops a worker that hangs inside the simulator. PR_SET_PDEATHSIG would do so too early, at the
    end of the thread that started it.
    """
    if sys.platform == "linux":
        fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    # Habitat's destructors can abort when they run in the interpreter's own order.
    os._exit(0)
