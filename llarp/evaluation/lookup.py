"""Finds one episode by its id."""

import re

from language_rearrangement import Episode, evaluation_episodes, read_episodes, training_episodes
from language_rearrangement.episodes.task_file import TaskFile
from language_rearrangement.worlds import World
from llarp_base.errors import InputError


def episode_with(its_id: str, stored: str | None, tasks: str | None, world: World) -> Episode:
    """From the file or folder `stored`. A generated one follows from its id, SPLIT/SEED/NUMBER."""
    if stored:
        found = next((episode for episode in read_episodes(stored) if episode.id == its_id), None)
        if found is None:
            raise InputError(f"{stored} has no episode {its_id!r}.")
        world.survey({found.scene})
        return found
    if not (parts := re.fullmatch(r"(.+)/(\d{1,19})/(\d{1,9})", its_id)):
        raise InputError(
            f"a generated episode's id is SPLIT/SEED/NUMBER, such as context/0/3, not {its_id!r}."
        )
    split = parts[1]
    seed = int(parts[2])
    number = int(parts[3])
    scenes = world.scenes()
    if split == "training":
        draw = TaskFile(tasks).training_episodes if tasks else training_episodes
        return draw(number + 1, scenes=scenes, seed=seed)[number]
    generate = TaskFile(tasks).evaluation_episodes if tasks else evaluation_episodes
    return generate(split, number + 1, seed, scenes)[number]
