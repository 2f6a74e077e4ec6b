"""The trainer's side of the Habitat world."""

import copy
from collections.abc import Collection, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from language_rearrangement.catalogue import INTERIOR, MARKER_MOUNTS, MARKERS, PLACE_IDS, RECEPTACLES
from language_rearrangement.episodes.record import Episode
from language_rearrangement.episodes.scenes import BUILTIN_SCENES, Scenes
from language_rearrangement.geometry import OBJECT_REACH, Geometry
from language_rearrangement.rules import State
from language_rearrangement.worlds import Frames, Stage
from language_rearrangement.worlds.habitat import installation
from language_rearrangement.worlds.habitat.pool import Launch
from language_rearrangement.worlds.habitat.simulators import Simulators
from language_rearrangement.worlds.habitat.survey import Survey
from llarp_base.cores import own_cores
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_MOST_DEFAULT_WORKERS = 16
_SIMULATOR = Path(__file__).parent / "worker" / "simulator.py"
_TRAINING_LAYOUTS = ("v3_sc0_", "v3_sc1_", "v3_sc2_")
_HELD_OUT_LAYOUT = "v3_sc3_"
_UNTURNED = 0.0, 0.0, 0.0, 1.0
_ON_THE_FLOOR = 1e-5


class HabitatWorld:
    """Row `r` is drawn by worker `r % simulators`. The rules need no worker, only the scene's survey."""

    def __init__(
        self,
        data: str | Path = "data",
        *,
        python: str | None = None,
        config: str | Path | None = None,
        workers: int | None = None,
        gpu: int | Sequence[int] = -1,
        timeout: float = 300,
        restarts: int = 3,
        recorded_reach: bool = True,
        cache: Path | None = None,
    ) -> None:
        """`gpu` is a CUDA device, several for the node's simulators to share, or -1 for the first EGL device.

        `cache` keeps the surveys. Without `recorded_reach` some official episodes have no solution, as in the
        release.
        """
        gpus = [gpu] if isinstance(gpu, int) else gpu
        if not gpus:
            raise InputError("habitat.gpu is empty. Name at least one card, or leave it out.")
        python, _ = installation.find_python(python)
        self._assets = installation.Assets(data)
        config = user_path(config or str(files("habitat_configs") / "rearrange.yaml")).resolve()
        if not config.is_file():
            raise InputError(f"there is no Habitat config {config}.")
        arguments = {
            "config": str(config),
            "stand_ins": self._assets.stand_ins,
            "markers": MARKER_MOUNTS,
            "receptacles": [PLACE_IDS[place] for place in RECEPTACLES],
            "behind_doors": [*MARKERS, *INTERIOR.values()],
        }
        launch = Launch(
            python=python,
            backend=_SIMULATOR,
            arguments=arguments,
            directory=self._assets.working_directory(cache),
            timeout=timeout,
            gpus=gpus,
        )
        workers = workers or min(own_cores(), _MOST_DEFAULT_WORKERS)
        self._simulators = Simulators(launch, self._assets, workers, restarts)
        self._owns_simulators = True
        self._recorded_reach = recorded_reach
        self._rows: dict[int, tuple[Episode, Survey]] = {}
        self.most_rows: int | None = workers
        self.name = "habitat (stand-in scenes)" if self._assets.stand_ins else "habitat"
        self.simulators = 0

    def scenes(self) -> Scenes:
        """Where the generator puts its episodes: in ReplicaCAD if that is what the assets are."""
        if self._assets.stand_ins:
            return BUILTIN_SCENES
        names = self._assets.scene_names()
        training = tuple(name for name in names if name.startswith(_TRAINING_LAYOUTS))
        held_out = tuple(name for name in names if name.startswith(_HELD_OUT_LAYOUT))
        if not training or not held_out:
            raise InputError(f"{self._assets.folder} lacks ReplicaCAD's scenes v3_sc0_* to v3_sc3_*.")
        surveys = self._simulators.surveys(training + held_out)
        return Scenes(training, held_out, lambda name: surveys[name].scene)

    def survey(self, scenes: Collection[str]) -> None:
        self._simulators.surveys(scenes)

    def warm_up(self, rows: int, scene: str) -> None:
        self._simulators.warm_up(min(rows, self._simulators.count), self._assets.scene_path(scene))

    def borrowed(self) -> "HabitatWorld":
        other = copy.copy(self)
        other._owns_simulators = False
        other._rows = {}
        return other

    def open(self, rows: int, image_size: int) -> None:
        self.simulators = min(rows, self._simulators.count)
        self._rows = {}

    def load(self, episodes: Mapping[int, tuple[Episode, int]]) -> dict[int, Stage]:
        surveys = self._simulators.surveys({episode.scene for episode, _ in episodes.values()})
        stages = {}
        for row, (episode, seed) in episodes.items():
            self._rows[row] = episode, (survey := surveys[episode.scene])
            positions = tuple(placed.position for placed in episode.objects)
            geometry = survey.scene.geometry
            far = _far(episode, geometry) if self._recorded_reach and geometry.as_released else frozenset()
            stages[row] = Stage(geometry, positions, survey.starts(seed), use_recorded_subgoals=True, far=far)
        return stages

    def render(self, states: Mapping[int, State], frames: Frames) -> None:
        if states:
            views = {row: self._view(*self._rows[row], state) for row, state in states.items()}
            self._simulators.draw(views, self.simulators, frames)

    def close(self) -> None:
        if self._owns_simulators:
            self._simulators.close()

    def _view(self, episode: Episode, survey: Survey, state: State) -> dict[str, Any]:
        """What a worker needs to draw a frame."""
        objects = []
        for obj, (placed, position) in enumerate(zip(episode.objects, state.positions, strict=True)):
            rotation = placed.rotation if position == placed.position else _UNTURNED
            # The generator puts an object on its box's floor; an official episode says where its origin is.
            if stands := abs(position[1] - survey.scene.surfaces[placed.receptacle].bottom) < _ON_THE_FLOOR:
                position = position[0], survey.rests[placed.receptacle], position[2]
            support = "held" if obj == state.held else "standing" if stands else None
            objects.append((placed.asset, position, rotation, support))
        x, z, yaw = state.pose
        return {
            "scene": self._assets.scene_path(episode.scene),
            "base": (x, survey.heights.get((x, z), 0.0), z, yaw),
            "joints": state.joints,
            "objects": objects,
            "recurs": state.pose in survey.scene.geometry.standing,
        }


def _far(episode: Episode, geometry: Geometry) -> frozenset[int]:
    """The objects that an episode's recorded solution picks, though no `nav` brings them within reach.

    The official files that record no `robot_at_obj` were solved with a pick that only needed `robot_at`.
    """
    facts = [fact for subgoal in episode.recorded_subgoals for fact in subgoal]
    if any(fact.name == "robot_at_obj" for fact in facts):
        return frozenset()
    picked = {episode.object_index[fact.arguments[0]] for fact in facts if fact.name == "holding"}
    return frozenset(
        obj
        for obj in picked
        if not any(OBJECT_REACH.covers(pose, episode.objects[obj].position) for pose in geometry.standing)
    )
