"""Habitat's simulators, and what they have found out about the scenes. Several worlds can share them."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from filelock import FileLock

from language_rearrangement.worlds import Frames
from language_rearrangement.worlds.habitat import installation
from language_rearrangement.worlds.habitat.pool import Call, Launch, WorkerError, WorkerPool
from language_rearrangement.worlds.habitat.survey import START_SPOTS, Survey, parse_survey
from llarp_base import storage
from llarp_base.errors import InputError

_SCENES_PER_CALL = 16
_LOADS_PER_WORKER = 1000
"""habitat-sim never frees a scene that it leaves, so a long run would fill the memory with them."""


class Simulators:
    """No process starts until there is a frame to draw, or a scene that has never been surveyed."""

    def __init__(self, launch: Launch, assets: installation.Assets, count: int, restarts: int) -> None:
        self._launch = launch
        self._assets = assets
        self.count = count
        self._restarts = restarts
        self._pool: WorkerPool | None = None
        self._scenes: dict[int, str] = {}
        """The scene that each worker is in."""
        self._surveys: dict[str, Survey] = {}

    def surveys(self, scenes: Collection[str]) -> dict[str, Survey]:
        """Each scene is surveyed once, for all ranks and later runs, until the assets change."""
        if new := {scene: self._assets.scene_path(scene) for scene in scenes if scene not in self._surveys}:
            answers = self._stored_answers(set(new.values()))
            for scene, path in new.items():
                self._surveys[scene] = parse_survey(answers[path], self._assets.stand_ins)
        return {scene: self._surveys[scene] for scene in scenes}

    def warm_up(self, workers: int, scene: str) -> None:
        """A simulator's first scene takes many seconds, in which the trainer can load its models."""
        for worker in range(workers):
            self._started().send(worker, [("enter", {"scene": scene})])

    def draw(self, views: Mapping[int, dict[str, Any]], workers: int, frames: Frames) -> None:
        """`views` has the arguments of a worker's `draw` for some rows. Row `r` goes to `r % workers`."""
        size = frames.shape[1]
        shares = dict[int, list[Call]]()
        for slot, (row, view) in enumerate(views.items()):
            call = "draw", view | {"size": size, "at": slot * frames[0].size}
            shares.setdefault(row % workers, []).append(call)
        for worker, calls in shares.items():
            # A change of scene costs several frames, so a worker begins with the one that it is in.
            calls.sort(key=lambda call: (call[1]["scene"] != self._scenes.get(worker), call[1]["scene"]))
        pool = self._started()
        needed = len(views) * frames[0].size
        if len(pool.frames) < needed:
            pool.frames.resize(needed)
        self._run(shares)
        frames[list(views)] = np.frombuffer(pool.frames, np.uint8, needed).reshape(-1, size, size, 3)

    def close(self) -> None:
        """They start again if they are needed again."""
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._scenes = {}

    def _stored_answers(self, paths: set[str]) -> dict[str, Any]:
        file = self._launch.directory / "surveys.json"
        key = self._assets.fingerprint(self._launch)
        answers = dict[str, Any]()
        # The first rank to get here surveys, and the others then find it done.
        with FileLock(file.with_suffix(".lock")):
            with suppress(OSError, ValueError, KeyError):
                answers = json.loads(file.read_bytes())[key]
            if missing := sorted(paths - set(answers)):
                batch = self.count * _SCENES_PER_CALL
                for first in range(0, len(missing), batch):
                    answers |= self._survey(missing[first : first + batch])
                storage.write_atomically(file, json.dumps({key: answers}))
        return answers

    def _survey(self, paths: Sequence[str]) -> dict[str, Any]:
        # Starting a worker takes far longer than a survey, so a few scenes are left to one.
        workers = min(self.count, -(-len(paths) // _SCENES_PER_CALL))
        shares = {worker: paths[worker::workers] for worker in range(workers)}
        results = self._run(
            {w: [("survey", {"scene": p, "starts": START_SPOTS}) for p in its] for w, its in shares.items()}
        )
        return {
            path: answer for w, its in shares.items() for path, answer in zip(its, results[w], strict=True)
        }

    def _started(self) -> WorkerPool:
        if self._pool is None:
            self._pool = WorkerPool(self._launch, self.count, 1, self._restarts)
        return self._pool

    def _run(self, shares: Mapping[int, list[Call]]) -> dict[int, list[Any]]:
        pool = self._started()
        try:
            results = pool.run({worker: [*calls, ("status", {})] for worker, calls in shares.items()})
        except WorkerError as error:
            self.close()
            if error.kind in ("ImportError", "ModuleNotFoundError"):
                fix = f"Habitat does not import in {self._launch.python}. See {installation.INSTALL_GUIDE}."
                raise InputError(f"{fix}\n{str(error).splitlines()[-1]}") from error
            raise
        for worker, its in results.items():
            self._scenes[worker], loads = its.pop()
            if loads >= _LOADS_PER_WORKER:
                pool.retire(worker)
        return results
