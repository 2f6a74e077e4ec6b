"""Seeded episodes, made on demand: a pool of any size takes no memory."""

import math
import random
from collections.abc import Mapping, Sequence

from language_rearrangement.catalogue import ASSETS, CATEGORIES, PLACE_NAMES, SURFACES
from language_rearrangement.episodes.families import FAMILIES, Draw, Family, Sketch, builtin_families
from language_rearrangement.episodes.record import Episode, LazyEpisodes, PlacedObject
from language_rearrangement.episodes.scenes import BUILTIN_SCENES, JITTER, Scene, Scenes
from language_rearrangement.episodes.splits import SPLITS, Split
from llarp_base.errors import InputError, unknown

TRAINING_EPISODES = 150_000
EVALUATION_EPISODES = 100

_OBJECTS_PER_SCENE = (34, 40)


def training_episodes(
    count: int = TRAINING_EPISODES,
    seed: int = 0,
    scenes: Scenes = BUILTIN_SCENES,
    families: Sequence[str] | None = None,
    name_held_out: bool = False,
) -> Sequence[Episode]:
    """Episodes apart from those that evaluate: of the nine training families, or equally of `families`.

    With `name_held_out`, three families also name the held-out categories, as in the official training file.
    """
    split = SPLITS["train"]._replace(names_held_out=name_held_out)
    if families is not None:
        if not families:
            raise InputError("name at least one family, or leave them out for the nine training families.")
        for family in families:
            if family not in FAMILIES:
                raise unknown("family", family, FAMILIES)
        split = split._replace(families=dict.fromkeys(families, 1))
    return Generated(f"training/{seed}", "train", split, count, scenes, builtin_families())


def evaluation_episodes(
    split: str, count: int = EVALUATION_EPISODES, seed: int = 0, scenes: Scenes = BUILTIN_SCENES
) -> Sequence[Episode]:
    """Episodes of one of the eleven splits. Seed 0 is the benchmark; tune on another."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    return Generated(f"{split}/{seed}", split, SPLITS[split], count, scenes, builtin_families())


class Generated(LazyEpisodes):
    def __init__(
        self, prefix: str, name: str, split: Split, count: int, scenes: Scenes, families: Mapping[str, Family]
    ) -> None:
        if count < 1:
            raise InputError(f"the number of episodes must be at least 1, not {count}.")
        self._prefix = prefix
        self._name = name
        self._split = split
        self._count = count
        self._scenes = scenes
        self._families = families

    def __len__(self) -> int:
        return self._count

    def scene_of(self, index: int) -> str:
        return self._begin(index)[2]

    def _make(self, index: int) -> Episode:
        return self.arranged(index, 0)

    def arranged(self, index: int, arrangement: int) -> Episode:
        """From 1 on, an arrangement has the episode's sentence and goal, but other spots and clutter."""
        rng, family, scene_name = self._begin(index)
        scene = self._scenes.named(scene_name)
        sketch = self._families[family].sketch(Draw(rng, self._split.categories_of(family), scene.geometry))
        wording = rng.choice(self._families[family].wordings)
        name = f"{self._prefix}/{index}"
        if arrangement:
            rng = random.Random(name := f"{name}.{arrangement}")
        return Episode(
            id=name,
            split=self._name,
            family=family,
            instruction=sketch.sentence(wording),
            scene=scene_name,
            apartment=scene.apartment,
            objects=_furnish(rng, sketch, scene),
            goal=sketch.goal,
            start=sketch.start,
            seed=rng.getrandbits(32),
        )

    def _begin(self, index: int) -> tuple[random.Random, str, str]:
        rng = random.Random(f"{self._prefix}/{index}")
        split = self._split
        (family,) = rng.choices(list(split.families), list(split.families.values()))
        return rng, family, rng.choice(self._scenes.held_out if split.new_layout else self._scenes.training)


class Rearranged(LazyEpisodes):
    """All of `episodes` as they are, and then again in each further arrangement."""

    def __init__(self, episodes: Generated, arrangements: int) -> None:
        self._episodes = episodes
        self._arrangements = arrangements

    def __len__(self) -> int:
        return len(self._episodes) * self._arrangements

    def scene_of(self, index: int) -> str:
        return self._episodes.scene_of(index % len(self._episodes))

    def _make(self, index: int) -> Episode:
        arrangement, index = divmod(index, len(self._episodes))
        return self._episodes.arranged(index, arrangement)


def _furnish(rng: random.Random, sketch: Sketch, scene: Scene) -> tuple[PlacedObject, ...]:
    """The sketch's objects, one of every other category, and a few duplicates of those."""
    free = {surface: list(spots) for surface, spots in scene.spots.items()}
    named = {category for category, _ in sketch.objects}
    clutter = [category for category in CATEGORIES if category not in named]
    spare = rng.randint(*_OBJECTS_PER_SCENE) - len(sketch.objects) - len(clutter)
    clutter += rng.sample(clutter, max(spare, 0))

    def put(category: str, surface: int) -> PlacedObject:
        if not free[surface]:
            raise InputError(f"a task puts more objects on the {PLACE_NAMES[surface]} than it has room for.")
        x, y, z = free[surface].pop(int(rng.random() * len(free[surface])))
        position = x + rng.uniform(-JITTER, JITTER), y, z + rng.uniform(-JITTER, JITTER)
        if scene.geometry.as_released and not scene.geometry.boxes[surface].contains(position):
            position = x, y, z
        half_turn = rng.random() * math.pi
        rotation = 0.0, math.sin(half_turn), 0.0, math.cos(half_turn)
        return PlacedObject(rng.choice(ASSETS[category]), surface, position, rotation)

    objects = [put(category, surface) for category, surface in sketch.objects]
    rng.shuffle(clutter)
    room = sum(map(len, free.values()))
    objects += [put(category, rng.choice([s for s in SURFACES if free[s]])) for category in clutter[:room]]
    return tuple(objects)
