"""An episode: a sentence, a scene with its objects, and the goal that the sentence means."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, overload

from language_rearrangement.apartments import Apartment
from language_rearrangement.catalogue import CATEGORY_OF_ASSET, INTERIOR
from language_rearrangement.geometry import Point
from language_rearrangement.goals import Condition, Fact, Goal, Predicate, ground, ground_predicate
from llarp_base.errors import InputError

MAX_INSTRUCTION_CHARACTERS = 2_000
MAX_OBJECTS = 1_000
FARTHEST_OBJECT = 100.0

Quaternion = tuple[float, float, float, float]
"""x, y, z, w."""


class PlacedObject(NamedTuple):
    asset: str
    receptacle: int
    position: Point
    rotation: Quaternion


@dataclass(frozen=True, kw_only=True)
class Episode:
    id: str
    split: str
    family: str
    instruction: str
    scene: str
    apartment: Apartment | None
    """The scene's furniture in the built-in world. None for an episode made in a Habitat scene."""
    objects: tuple[PlacedObject, ...]
    goal: Goal
    start: tuple[Predicate, ...] = ()
    """Predicates made true before the first step."""
    recorded_subgoals: tuple[tuple[Predicate, ...], ...] = ()
    """An official episode's subgoals. They hold in Habitat's geometry only."""
    seed: int = 0
    """Decides the robot's start and the landing points when the episode is evaluated."""
    flaw: str | None = None
    """A known defect of a published episode, which is scored as it stands."""

    @cached_property
    def categories(self) -> tuple[str, ...]:
        return tuple(CATEGORY_OF_ASSET[placed.asset] for placed in self.objects)

    @cached_property
    def object_index(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(instance_names([o.asset for o in self.objects]))}

    def ground_goal(self) -> Condition:
        return ground(self.goal, self.object_index, self.categories)

    def ground_start(self) -> list[Fact]:
        return [ground_predicate(predicate, self.object_index) for predicate in self.start]

    def ground_recorded_subgoals(self, as_released: bool = False) -> list[tuple[Fact, ...]]:
        """The release counts a held object as on whatever it is above. For other rules, that is left out."""
        subgoals = []
        for recorded in self.recorded_subgoals:
            facts = [ground_predicate(predicate, self.object_index) for predicate in recorded]
            held = {fact.obj for fact in facts if fact.name == "holding" and not as_released}
            subgoals.append(tuple(f for f in facts if f.name not in ("on_top", "in") or f.obj not in held))
        return subgoals


def checked_instruction(text: object) -> str:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_INSTRUCTION_CHARACTERS:
        raise InputError(f"an instruction must be text of 1 to {MAX_INSTRUCTION_CHARACTERS:,} characters.")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError("an instruction holds bytes that are not valid Unicode.")
    return text.strip()


def checked(episode: Episode) -> Episode:
    """What is wrong with a stored episode is refused now, not in the middle of a run."""
    instruction = checked_instruction(episode.instruction)
    for text in (episode.id, episode.split, episode.family, episode.scene, episode.flaw or ""):
        text.encode()
    episode.ground_goal()
    episode.ground_recorded_subgoals()
    for fact in episode.ground_start():
        if fact.name.startswith("robot_at") or (fact.name == "in" and fact.place not in INTERIOR):
            raise InputError(f"an episode cannot start with this {fact.name} true.")
    return episode if instruction == episode.instruction else replace(episode, instruction=instruction)


class LazyEpisodes(Sequence[Episode]):
    """Episodes that are only made when they are asked for."""

    @abstractmethod
    def scene_of(self, index: int) -> str:
        """Much cheaper than making the episode."""

    @abstractmethod
    def _make(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        indices = range(len(self))
        return (
            list(map(self._make, indices[index])) if isinstance(index, slice) else self._make(indices[index])
        )


class Subset(LazyEpisodes):
    """At most `count` of `episodes`, evenly spread."""

    def __init__(self, episodes: Sequence[Episode], count: int) -> None:
        self._episodes = episodes
        self._count = min(count, len(episodes))

    def __len__(self) -> int:
        return self._count

    def scene_of(self, index: int) -> str:
        return scene_of(self._episodes, index * len(self._episodes) // self._count)

    def _make(self, index: int) -> Episode:
        return self._episodes[index * len(self._episodes) // self._count]


def scene_of(episodes: Sequence[Episode], index: int) -> str:
    return episodes.scene_of(index) if isinstance(episodes, LazyEpisodes) else episodes[index].scene


def instance_names(assets: list[str]) -> list[str]:
    """Habitat's name for each object: the k-th of an asset is `<asset>_:000k`."""
    earlier: Counter[str] = Counter()
    names = []
    for asset in assets:
        names.append(f"{asset}_:{earlier[asset]:04d}")
        earlier[asset] += 1
    return names
