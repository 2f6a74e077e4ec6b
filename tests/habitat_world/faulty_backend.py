"""Stands where Habitat does in a worker, and misbehaves on request."""

import ctypes
import os
import time
from pathlib import Path


class Simulator:
    def __init__(self, frames, greeting, gpu):
        self.frames, self.greeting, self.gpu, self.loaded = frames, greeting, gpu, []
        print("chatter on standard output")

    def status(self):
        return self.loaded[-1], len(self.loaded)

    def card(self):
        return self.gpu

    def echo(self, text):
        return [self.greeting, text, os.getpid()]

    def paint(self, at, value):
        self.frames[at] = value

    def draw(self, scene, size, at):
        """Paints a pixel with how many scenes this process has loaded, and the scene's number."""
        if self.loaded[-1:] != [scene]:
            self.loaded.append(scene)
        if len(self.frames) < at + 3:
            self.frames.resize(self.frames.size())
        self.frames[at : at + 3] = bytes([*divmod(len(self.loaded), 256), int(scene)])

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
        """Only the first to be asked does, and no Python code of its process runs meanwhile."""
        if not Path(sign).exists():
            Path(sign).write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(600)
