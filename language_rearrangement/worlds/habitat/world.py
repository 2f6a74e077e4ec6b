"""The trainer's side of the Habitat world."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from language_rearrangement.catalogue import INTERIOR, MARKER_MOUNTS, MARKERS, PLACE_IDS, RECEPTACLES
from language_rearrangement.cores import own_cores
from language_rearrangement.episodes.record import Episode
from language_rearrangement.episodes.scenes import BUILTIN_SCENES, Scene, Scenes
from language_rearrangement.errors import InputError
from language_rearrangement.geometry import Box, Geometry, Pose, facing
from language_rearrangement.rules import State
from language_rearrangement.storage import user_path
from language_rearrangement.worlds import START_CANDIDATES, Frames, Stage
from language_rearrangement.worlds.habitat import installation
from language_rearrangement.worlds.habitat.pool import Call, Launch, WorkerError, WorkerPool

_MOST_DEFAULT_WORKERS = 16
_SIMULATOR = Path(__file__).parent / "worker" / "simulator.py"
_TRAINING_LAYOUTS, _HELD_OUT_LAYOUT = ("v3_sc0_", "v3_sc1_", "v3_sc2_"), "v3_sc3_"


class HabitatWorld:
    """Row `r` lives in worker `r % simulators`. A worker with several rows reloads as it turns to each."""

    def __init__(
        self,
        data: str | Path = "data",
        *,
        python: str | None = None,
        config: str | Path | None = None,
        workers: int | None = None,
        gpu: int = -1,
        timeout: float = 300,
        restarts: int = 3,
    ) -> None:
        """`gpu` is a CUDA device, or -1 for whichever EGL device comes first."""
        self._python, _ = installation.find_python(python)
        self._assets = installation.Assets(data)
        self._config = user_path(config or str(files("habitat_configs") / "rearrange.yaml")).resolve()
        if not self._config.is_file():
            raise InputError(f"there is no Habitat config {self._config}.")
        self._gpu, self._timeout, self._restarts = gpu, timeout, restarts
        self.most_rows: int | None = workers or min(own_cores(), _MOST_DEFAULT_WORKERS)
        self.name = "habitat (stand-in scenes)" if self._assets.stand_ins else "habitat"
        self.simulators = 0
        self._pool: WorkerPool | None = None

    def open(self, rows: int, image_size: int) -> None:
        self.close()
        self.simulators = min(rows, self.most_rows or 1)
        arguments = {
            "config": str(self._config),
            "gpu": self._gpu,
            "image_size": image_size,
            "stand_ins": self._assets.stand_ins,
            "markers": MARKER_MOUNTS,
            "receptacles": [PLACE_IDS[place] for place in RECEPTACLES],
            "behind_doors": [*MARKERS, *INTERIOR.values()],
        }
        launch = Launch(
            python=self._python,
            backend=_SIMULATOR,
            arguments=arguments,
            directory=self._assets.working_directory(),
            timeout=self._timeout,
        )
        self._pool = WorkerPool(launch, self.simulators, rows * image_size**2 * 3, self._restarts)
        self._frames = np.frombuffer(self._pool.frames, np.uint8).reshape(rows, image_size, image_size, 3)
        self._stagings: dict[int, Call] = {}
        self._staged: dict[int, Call] = {}

    def load(self, episodes: Mapping[int, tuple[Episode, int]]) -> dict[int, Stage]:
        for row, (episode, _) in episodes.items():
            objects = zip(episode.object_index, episode.objects, strict=True)
            self._set_scene(row, episode.scene, [(n, o.asset, o.position, o.rotation) for n, o in objects])
        answers = self._ask(
            episodes, lambda row: ("describe", {"seed": episodes[row][1], "count": START_CANDIDATES})
        )
        return {
            row: Stage(
                _geometry(answers[row]),
                tuple(placed.position for placed in episode.objects),
                tuple(Pose(*pose) for pose in answers[row]["starts"]),
                use_recorded_subgoals=True,
            )
            for row, (episode, _) in episodes.items()
        }

    def render(self, states: Mapping[int, State], frames: Frames) -> None:
        def draw(row: int) -> Call:
            pose, positions, held, joints, _ = states[row]
            return "draw", {"row": row, "pose": pose, "positions": positions, "held": held, "joints": joints}

        self._ask(states, draw)
        frames[list(states)] = self._frames[list(states)]

    def scenes(self) -> Scenes:
        """Where the generator puts its episodes: in ReplicaCAD if that is what the assets are."""
        if self._assets.stand_ins:
            return BUILTIN_SCENES
        names = self._assets.scene_names()
        training = tuple(name for name in names if name.startswith(_TRAINING_LAYOUTS))
        held_out = tuple(name for name in names if name.startswith(_HELD_OUT_LAYOUT))
        if not training or not held_out:
            raise InputError(f"{self._assets.folder} lacks ReplicaCAD's scenes v3_sc0_* to v3_sc3_*.")
        return Scenes(training, held_out, self._survey(training + held_out).__getitem__)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _survey(self, names: Sequence[str]) -> dict[str, Scene]:
        self.open(rows=len(names), image_size=16)
        try:
            scenes: dict[str, Scene] = {}
            for first in range(0, len(names), self.simulators):
                batch = dict(enumerate(names[first : first + self.simulators]))
                for row, name in batch.items():
                    self._set_scene(row, name, [])
                answers = self._ask(batch, lambda _: ("describe", {"seed": 0, "count": 0}))
                scenes |= {name: Scene(_geometry(answers[row])) for row, name in batch.items()}
            return scenes
        finally:
            self.close()

    def _set_scene(self, row: int, scene: str, objects: list[Any]) -> None:
        self._stagings[row] = "stage", {"scene": self._assets.scene_path(scene), "objects": objects}

    def _ask(self, rows: Iterable[int], question: Callable[[int], Call]) -> dict[int, Any]:
        """Make one call for each row, with that row's episode staged."""
        if self._pool is None:
            raise RuntimeError("the world is closed")
        shares: dict[int, list[int]] = {}
        for row in rows:
            shares.setdefault(row % self.simulators, []).append(row)
        answer_at: dict[int, int] = {}

        def calls(worker: int, is_new: bool) -> list[Call]:
            staged, listed = None if is_new else self._staged.get(worker), []
            for row in sorted(shares[worker], key=lambda row: self._stagings[row] is not staged):
                if self._stagings[row] is not staged:
                    listed.append(staged := self._stagings[row])
                answer_at[row] = len(listed)
                listed.append(question(row))
                self._staged[worker] = self._stagings[row]
            return listed

        try:
            results = self._pool.run(shares, calls)
        except WorkerError as error:
            self.close()
            if error.kind in ("ImportError", "ModuleNotFoundError"):
                fix = f"Habitat does not import in {self._python}. See {installation.INSTALL_GUIDE}."
                raise InputError(f"{fix}\n{str(error).splitlines()[-1]}") from error
            raise
        return {row: results[row % self.simulators][position] for row, position in answer_at.items()}


def _geometry(answer: Mapping[str, Any]) -> Geometry:
    centres = tuple((x, y, z) for x, y, z in answer["centres"])
    boxes = (Box(Pose(*box[:3]), *box[3:]) for box in answer["boxes"])
    return Geometry(
        centres=centres,
        boxes=dict(zip(RECEPTACLES, boxes, strict=True)),
        standing=tuple(
            facing(x, z, centre) for (x, z), centre in zip(answer["standing"], centres, strict=True)
        ),
        slide=(answer["slide"][0], answer["slide"][1]),
    )
