"""An evaluation's folder, opened so that its episodes can be played again."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from language_rearrangement.worlds import World
from llarp.config.settings import StoredEpisodeSettings
from llarp.envs.contract import examine
from llarp.envs.gymnasium_batch import Trial
from llarp.envs.making import names_in
from llarp.envs.protocol import Action, Env, Observation, interface_of
from llarp.evaluation import results, stored_env
from llarp.evaluation.agents import as_batch, names_on_offer, skill_names
from llarp.evaluation.evaluate import environment
from llarp.evaluation.lookup import episode_with
from llarp.evaluation.runner import Case
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path

Record = dict[str, Any]
"""A line of `episodes.jsonl`."""


class StoredEvaluation:
    def __init__(self, settings: StoredEpisodeSettings) -> None:
        self.folder = results.folder_of(user_path(str(settings.evaluation)))
        self.summary = results.read_summary(self.folder)
        self.records = results.read_records(self.folder)
        env, keywords = stored_env.chosen(settings.env, settings.env_kwargs, self.summary, str(self.folder))
        self.findings = [examine(name, keywords) for name in names_in(env)] if env else []
        if not all(findings.follows_seed for findings in self.findings):
            raise InputError(f"{env} does not follow its seed, so its episodes cannot be played again.")
        where = "habitat" if "habitat" in self.summary["world"].lower() and not env else "builtin"
        self.settings = dataclasses.replace(settings, world=where, env=env, env_kwargs=keywords)
        """With the world and the environment that it was played in."""

    def record(self, its_id: str) -> Record:
        by_id = {record["id"]: record for record in self.records}
        if its_id not in by_id:
            raise unknown("episode", its_id, list(by_id)[:2000])
        return by_id[its_id]

    def first_of_each_split(self, count: int) -> list[int]:
        """Their places in `records`."""
        by_split = defaultdict(list)
        for index, record in enumerate(self.records):
            by_split[record["split"]].append(index)
        return [index for its in by_split.values() for index in its[:count]]

    def case(self, record: Record, world: World) -> Case:
        summary = self.summary
        if not record["scene"]:
            seed = int(record["id"].rpartition("/")[2])
            return Trial(record["id"], record["split"], seed, record["instruction"], record["family"])
        # If the whole project has moved, its files may still be where they were typed.
        found = summary | {k: path for k, path in summary.get("paths", {}).items() if os.path.exists(path)}
        stored = None if summary["source"].startswith("generated with seed ") else found["source"]
        return episode_with(record["id"], stored, found.get("tasks"), world)

    def environment(
        self, world: World, cases: Sequence[Case], rows: int, image_size: int, draw: str = "all"
    ) -> Env:
        rules = {"require_stop": self.summary["require_stop"]}
        return environment(self.settings, world, rules, cases, rows, image_size, draw)

    def play_again(self, env: Env, record: Record, kept: int = 0) -> tuple[list[Action], list[Observation]]:
        """Its actions, and the first `kept` observations of `env`, which has one row.

        It is refused if it differs in its instruction, a step's validity or reward, or its verdict.
        """
        strayed = InputError(
            f"the episode {record['id']} does not come out as it did. Its file or its world has changed."
        )
        observation, info = env.reset()
        if observation["instruction"][0] != record["instruction"]:
            raise strayed
        interface = interface_of(env)
        actions: list[Action] = []
        observations = [deepcopy(observation)] if kept else []
        has_ended = False
        for name, was_valid, reward in zip(record["skills"], record["valid"], record["rewards"], strict=True):
            names = names_on_offer(skill_names(env), observation, 0)
            if has_ended or not (interface.action_width or name in names):
                raise strayed
            actions.append(json.loads(name) if interface.action_width else names.index(name))
            observation, paid, terminated, truncated, info = env.step(
                as_batch({0: actions[-1]}, 1, interface)
            )
            if info["valid"][0] != was_valid or not np.isclose(info.get("own_reward", paid)[0], reward):
                raise strayed
            has_ended = terminated[0] or truncated[0]
            if len(observations) < kept:
                observations.append(deepcopy(observation))
        has_success = record["split"] in results.scored_by(self.summary, "success")
        if has_success and info["success"][0] not in (None, record["success"]):
            raise strayed
        return actions, observations
