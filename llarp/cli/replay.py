"""`llarp replay`."""

import dataclasses
import json
import os
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console

from language_rearrangement.worlds import World
from llarp.common.terminal import cell
from llarp.config.settings import ReplaySettings
from llarp.envs.contract import examine
from llarp.envs.gymnasium_batch import Trial
from llarp.envs.making import names_in
from llarp.envs.protocol import Action, Env, interface_of
from llarp.envs.rearrangement import make_world
from llarp.evaluation import animation, results, stored_env
from llarp.evaluation.agents import as_batch, names_on_offer, skill_names
from llarp.evaluation.evaluate import environment
from llarp.evaluation.filming import rendered
from llarp.evaluation.lookup import episode_with
from llarp.evaluation.runner import Case, Played
from llarp_base.errors import InputError, blame, unknown
from llarp_base.storage import user_path


def run(settings: ReplaySettings, console: Console) -> None:
    if not (settings.evaluation and settings.episode):
        raise InputError(
            "give an evaluation and an episode's id, such as: llarp replay runs/llarp context/0/3"
        )
    video = animation.VideoFile(settings.out, "runs/replay.gif")
    folder = results.folder_of(user_path(settings.evaluation))
    summary = results.read_summary(folder)
    records = {r["id"]: r for r in results.read_records(folder)}
    if (record := records.get(settings.episode)) is None:
        raise unknown("episode", settings.episode, list(records)[:2000])
    env, keywords = stored_env.chosen(settings.env, settings.env_kwargs, summary, str(folder))
    examined = [examine(name, keywords) for name in names_in(env)] if env else []
    if not all(findings.follows_seed for findings in examined):
        raise InputError(f"{env} does not follow its seed, so its episodes cannot be played again.")
    where = "habitat" if "habitat" in summary["world"].lower() and not env else "builtin"
    settings = dataclasses.replace(settings, world=where, env=env, env_kwargs=keywords)

    with closing(make_world(settings)) as world, blame(str(folder)):
        make_env = partial(environment, settings, world, {"require_stop": summary["require_stop"]})
        case = _case(record, summary, world)
        with closing(make_env([case], 1, 16, "none")) as checking:
            has_success = record["split"] in results.scored_by(summary, "success")
            skills = _played_again(checking, record, has_success)
            if skills is None:
                raise InputError(
                    "the episode does not come out as it did. Its file or its world has changed."
                )
        texts = {"0": record["instruction"], **record.get("later_instructions", {})}
        played = Played(
            case, skills, record["valid"], record["rewards"], success=record["success"], instructions=texts
        )
        played.names = record["skills"]
        played.cause = record.get("cause")
        film = animation.shots([played], make_env)
        if not interface_of(checking).cameras and all(findings.renders for findings in examined):
            try:
                film = animation.shots_of(played, rendered(played, settings))
            except InputError as error:
                console.print(cell(f"Warning: the frames are black, since it cannot render: {error}"))
        shots = list(film)
    out = video.write(shots)
    console.print(*map(cell, results.story(record)), f"Wrote {out}.", sep="\n")


def _played_again(env: Env, record: dict[str, Any], has_success: bool) -> list[Action] | None:
    """Its actions, or None if it differs in its instruction, a step's validity or reward, or its verdict."""
    observation, info = env.reset()
    if observation["instruction"][0] != record["instruction"]:
        return None
    interface = interface_of(env)
    skills: list[Action] = []
    has_ended = False
    for name, was_valid, reward in zip(record["skills"], record["valid"], record["rewards"], strict=True):
        names = names_on_offer(skill_names(env), observation, 0)
        if has_ended or not (interface.action_width or name in names):
            return None
        skills.append(json.loads(name) if interface.action_width else names.index(name))
        observation, rewards, terminated, truncated, info = env.step(as_batch({0: skills[-1]}, 1, interface))
        if info["valid"][0] != was_valid or not np.isclose(info.get("own_reward", rewards)[0], reward):
            return None
        has_ended = terminated[0] or truncated[0]
    return skills if not has_success or info["success"][0] in (None, record["success"]) else None


def _case(record: dict[str, Any], summary: dict[str, Any], world: World) -> Case:
    if not record["scene"]:
        seed = int(record["id"].rpartition("/")[2])
        return Trial(record["id"], record["split"], seed, record["instruction"], record["family"])
    # If the whole project has moved, its files may still be where they were typed.
    found = summary | {key: path for key, path in summary.get("paths", {}).items() if os.path.exists(path)}
    stored = None if summary["source"].startswith("generated with seed ") else found["source"]
    return episode_with(record["id"], stored, found.get("tasks"), world)
