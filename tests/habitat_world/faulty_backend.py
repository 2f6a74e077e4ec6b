"""Stands where Habitat does in a worker, and misbehaves on request."""

import os
import time
from pathlib import Path


class Simulator:
    def __init__(self, frames, greeting):
        self.frames, self.greeting = frames, greeting
        print("chatter on standard output")

    def echo(self, text):
        return [self.greeting, text, os.getpid()]

    def paint(self, at, value):
        self.frames[at] = value

    def fail(self):
        raise KeyError("no such receptacle")

    def crash(self):
        os.write(2, b"last words")
        os._exit(7)

    def meet(self, folder, count):
        """Returns only once so many workers are in this call."""
        Path(folder, str(os.getpid())).touch()
        while len(os.listdir(folder)) < count:
            time.sleep(0.01)

    def hang(self, sign):
        Path(sign).write_text(str(os.getpid()))
        time.sleep(600)
