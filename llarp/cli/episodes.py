"""`llarp episodes`."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from shlex import quote

from rich import box
from rich.console import Console
from rich.table import Table

from language_rearrangement import Episode
from language_rearrangement.apartments import Apartment, layouts
from language_rearrangement.apartments.inference import infer_apartment
from language_rearrangement.episodes.compact import write_compact
from language_rearrangement.episodes.json_lines import write_json_lines
from language_rearrangement.episodes.record import PlacedObject
from language_rearrangement.episodes.scenes import BUILTIN_SCENES
from language_rearrangement.episodes.task_file import TaskFile
from language_rearrangement.solvability import trouble_with
from language_rearrangement.worlds.builtin import BuiltinWorld
from language_rearrangement.worlds.habitat.export import export_apartments
from llarp.common.terminal import cell
from llarp.config.settings import EpisodesSettings
from llarp.envs.rearrangement import check_count, check_solvable, chosen_episodes
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_OBJECTS_TO_INFER_FROM = 10_000
_MOST_CHECKED = 5_000


def run(settings: EpisodesSettings, console: Console) -> None:
    if (settings.format is None) != (settings.out is None):
        raise InputError("give both format and out to write something, or neither to see samples.")
    episodes = chosen_episodes(settings, BuiltinWorld(), streams=settings.out is not None)
    if settings.out is None:
        _show(episodes, settings, console)
        return
    out = user_path(settings.out)
    if settings.format != "habitat":
        (write_compact if settings.format == "compact" else write_json_lines)(episodes, out)
        console.print(f"Wrote the episodes to {out}. Use them with episodes={quote(str(out))}")
    else:
        apartments = _apartments(episodes if settings.episodes else ())
        export_apartments(apartments, out)
        console.print(
            f"Wrote {len(apartments)} scenes. Use them with world=habitat habitat.data={quote(str(out))}"
        )


def _show(episodes: Iterable[Episode], settings: EpisodesSettings, console: Console) -> None:
    if settings.tasks:
        tasks = TaskFile(settings.tasks)
        check_count(settings.count)
        own = list(tasks.own_training_samples(settings.count, BUILTIN_SCENES))
        check_solvable(own, tasks)
        episodes = chain(own, episodes if tasks.splits or settings.splits else ())
    sentences: dict[tuple[str, str], list[str]] = defaultdict(list)
    troubles = []
    tried = 0
    for episode in episodes:
        sentences[episode.split, episode.family].append(episode.instruction)
        if settings.episodes and episode.apartment and tried < _MOST_CHECKED:
            tried += 1
            if trouble := trouble_with(episode):
                troubles.append(f"{episode.id}: {trouble}.")
    table = Table("split", "family", "episodes", "samples", box=box.SIMPLE)
    for (split, family), all_of_them in sentences.items():
        samples = list(dict.fromkeys(all_of_them))[: settings.samples]
        table.add_row(cell(split), cell(family), str(len(all_of_them)), cell("\n".join(samples)))
    console.print(table, *map(cell, troubles), sep="\n")
    if settings.tasks:
        console.print("The planner solves the file's episodes, and no held-out wording is in training.")
    elif settings.episodes:
        console.print(f"The planner tried {tried:,} episodes; {len(troubles):,} have trouble.")


def _apartments(episodes: Iterable[Episode]) -> dict[str, Apartment]:
    """The built-in apartments, and each other scene's. Where its episodes agree on none, one is fitted."""
    objects: dict[str, list[PlacedObject]] = defaultdict(list)
    agreed: dict[str, Apartment | None] = {}
    for episode in episodes:
        if episode.scene not in layouts.SCENES and len(objects[episode.scene]) < _OBJECTS_TO_INFER_FROM:
            objects[episode.scene] += episode.objects
            if agreed.setdefault(episode.scene, episode.apartment) != episode.apartment:
                agreed[episode.scene] = None
    stand_ins = {scene: agreed[scene] or infer_apartment(scene, seen) for scene, seen in objects.items()}
    return {scene: layouts.apartment_named(scene) for scene in layouts.SCENES} | stand_ins
