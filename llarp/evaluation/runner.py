"""Plays every episode exactly once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from language_rearrangement import MAX_STEPS, Episode
from language_rearrangement.envs import RearrangementVectorEnv
from language_rearrangement.goal_text import goal_in_words, subgoals_in_words
from language_rearrangement.task import Task
from llarp.envs.gymnasium_batch import Trial
from llarp.envs.protocol import Action, Env, Info, Observation, interface_of
from llarp.envs.seeds import stream
from llarp.evaluation.agents import Agent, Turn, as_batch, name_of, names_on_offer, skill_names
from llarp.evaluation.causes import NO_PLAN, cause_of_failure
from llarp.evaluation.progress import progress_of

Case = Episode | Trial


@dataclass
class Played:
    episode: Case
    skills: list[Action] = field(default_factory=list)
    valid: list[bool] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """The task's own."""
    wrapped_return: float = 0.0
    """What its wrappers made of them."""
    forbidden: int = 0
    """How many of its actions the mask forbade."""
    success: bool = False
    success_step: int | None = None
    """The first at which it was one. An episode may go on after that."""
    has_success: bool = True
    """Otherwise its task is scored by the return."""
    most_steps: int = MAX_STEPS
    cause: str | None = None
    wider_reach: bool = False
    names: list[str] = field(default_factory=list)
    """Each of `skills` in words."""
    choices: list[list[tuple[str, float]]] = field(default_factory=list)
    """For each step, a policy's likeliest skills and their probabilities."""
    remarks: list[dict[str, Any]] = field(default_factory=list)
    """For each step, what else the agent has to say of it. See docs/formats.md."""
    instructions: dict[str, str] = field(default_factory=dict)
    """Each text that the agent was given, under the number of steps before it."""
    texts: list[str] = field(default_factory=list)
    """Those that came with the start and with each step."""
    goal: str | None = None
    subgoals: list[tuple[str, int | None]] | None = None
    """Each in words, with the steps after which it was first reached."""
    progress: dict[str, int] | None = None
    plan: list[str] | None = None
    frame_checksums: list[int] = field(default_factory=list)
    """After each step, in someone else's environment. They show where a replay strays."""
    info: dict[str, Any] | None = None
    """Someone else's environment's, at the last step."""


def play(agent: Agent, env: Env, episodes: Sequence[Case]) -> Iterator[tuple[int, Played]]:
    """Yields (index, result) as episodes end. `env` must deal out `episodes` in order."""
    observation, info = env.reset(seed=0)
    ended = np.zeros(env.num_envs, bool)
    # The environment cannot end one row, so a row whose agent had no plan idles, unrecorded, until it ends.
    given_up = np.zeros(env.num_envs, bool)
    playing: dict[int, Played] = {}
    rngs: dict[int, np.random.Generator] = {}
    left = len(episodes)
    names = skill_names(env)
    while left:
        for row, number in enumerate(info["episode_number"].tolist()):
            # Past the last episode the environment starts over, and those rows idle.
            if row not in playing and not (ended[row] or given_up[row]) and number < len(episodes):
                playing[row] = Played(episodes[number], most_steps=env.metadata["max_episode_steps"])
                rngs[row] = _agents_rng(env, episodes[number].seed)
        for row, played in playing.items():
            _note_texts(played, observation, row)

        chosen: dict[int, Action] = {}
        if playing:
            previous = {row: played.skills[-1] if played.skills else None for row, played in playing.items()}
            answers = agent.act(Turn(observation, previous, rngs, names, info.get("frame_since")))
            for row, skill in zip(previous, answers, strict=True):
                _note_choice(playing[row], agent, row, skill, names_on_offer(names, observation, row))
                if skill is not None:
                    chosen[row] = skill
                    continue
                given_up[row] = True
                _note_task(playing[row], env, row)
                playing[row].cause = NO_PLAN
                playing[row].has_success = info["success"][row] is not None
                left -= 1
                yield int(info["episode_number"][row]), playing.pop(row)

        observation, rewards, terminated, truncated, info = env.step(
            as_batch(chosen, env.num_envs, interface_of(env))
        )
        ended = terminated | truncated
        given_up &= ~ended
        for row, played in list(playing.items()):
            played.valid.append(bool(info["valid"][row]))
            played.rewards.append(float(info.get("own_reward", rewards)[row]))
            played.wrapped_return += float(rewards[row])
            played.forbidden += "in_its_place" in info and int(info["in_its_place"][row]) >= 0
            if "frame_checksum" in info:
                played.frame_checksums.append(int(info["frame_checksum"][row]))
            if ended[row]:
                played.texts += observation["text"][row : row + 1] if "text" in observation else ()
                _note_ending(played, info, row)
                task = _note_task(played, env, row)
                played.plan = (
                    agent.plan(row) if hasattr(agent, "choices") and hasattr(agent, "plan") else None
                )
                if not played.success:
                    played.cause = cause_of_failure(played.names, truncated[row], task)
                left -= 1
                yield int(info["episode_number"][row]), playing.pop(row)


def play_by_scene(agent: Agent, env: Env, episodes: Sequence[Case]) -> Iterator[tuple[int, Played]]:
    """`play` for the benchmark's episodes, sorted by scene. Each scene waits for the one before."""
    assert isinstance(env, RearrangementVectorEnv)
    first = 0
    for _, group in groupby(episodes, lambda episode: episode.scene):
        of_scene = [episode for episode in group if isinstance(episode, Episode)]
        env.play_only(of_scene)
        for index, played in play(agent, env, of_scene):
            yield first + index, played
        first += len(of_scene)


def _agents_rng(env: Env, seed: int) -> np.random.Generator:
    """The benchmark alone is known to draw nothing from NumPy under an episode's seed."""
    is_the_benchmark = isinstance(getattr(env, "unwrapped", env), RearrangementVectorEnv)
    return np.random.default_rng(seed) if is_the_benchmark else stream(seed, "agent")


def _note_texts(played: Played, observation: Observation, row: int) -> None:
    instruction = observation["instruction"][row]
    if instruction != next(reversed(played.instructions.values()), None):
        played.instructions[str(len(played.skills))] = instruction
    if "text" in observation:
        played.texts.append(observation["text"][row])


def _note_choice(played: Played, agent: Agent, row: int, skill: Action | None, names: Sequence[str]) -> None:
    if hasattr(agent, "remarks"):
        played.remarks.append(agent.remarks[row])
    if skill is None:
        return
    played.skills.append(skill)
    played.names.append(name_of(skill, names))
    if hasattr(agent, "choices"):
        played.choices.append([(names[choice], share) for choice, share in agent.choices[row]])


def _note_ending(played: Played, info: Info, row: int) -> None:
    own = {key: column[row] for key, column in info.items()}
    played.success = bool(own["success"])
    played.has_success = own["success"] is not None
    played.success_step = int(own.get("success_step", len(played.skills))) if played.success else None
    played.most_steps = int(own.get("max_episode_steps", played.most_steps))
    played.info = own.get("last_info")


def _note_task(played: Played, env: Env, row: int) -> Task | None:
    """Records the goal, and how much of it was reached. Only the benchmark has a task."""
    task: Task | None = getattr(env, "tasks", {}).get(row)
    if task:
        played.wider_reach = bool(task.rules.far)
        played.goal = goal_in_words(task.episode)
        played.subgoals = subgoals_in_words(task)
        played.progress = progress_of(task)
    return task
