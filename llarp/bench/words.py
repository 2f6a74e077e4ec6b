"""Training with the words decoder, against the tied one and against a plain loop, taking turns."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from language_rearrangement import SKILLS, Episode, training_episodes
from language_rearrangement.goals import NEVER
from llarp.bench.generating import GeneratingActor, RereadingPolicy, StepwisePPO
from llarp.bench.scripted import Scripted
from llarp.bench.training import MakeEnvs
from llarp.common.ranks import Ranks
from llarp.config.settings import BenchSettings, TaskSettings
from llarp.models.settings import OWN
from llarp.policy.actor import Actor
from llarp.policy.policy import Policy
from llarp.training.learner import Learner
from llarp_base.errors import InputError

_POOL = 1000


def compare(settings: BenchSettings, make_envs: MakeEnvs) -> dict[str, Any]:
    """Steps a second of each contestant, in episodes of 32 steps and in the planner's."""
    policy = settings.policy
    if policy.head != "words" or policy.vision == OWN or policy.words.reasoning_tokens or settings.env:
        raise InputError(
            "this benchmark is for policy.head=words with no reasoning, VLM or env, as in preset=words."
        )
    settings = dataclasses.replace(settings, task=TaskSettings(patience=None))
    pool = list(training_episodes(_POOL))
    endless = [dataclasses.replace(episode, goal=NEVER) for episode in pool]
    return {
        "full_episodes": _race(settings, make_envs, endless, follows_planner=False),
        "short_episodes": _race(settings, make_envs, pool, follows_planner=True),
    }


def _race(
    settings: BenchSettings, make_envs: MakeEnvs, episodes: Sequence[Episode], follows_planner: bool
) -> dict[str, float]:
    contestants = {
        "words": (Policy, Actor, settings.policy),
        "tied": (Policy, Actor, dataclasses.replace(settings.policy, head="tied")),
        "generate": (
            RereadingPolicy,
            GeneratingActor,
            dataclasses.replace(settings.policy, int8_steps=False),
        ),
    }
    skills = [(skill.verb, skill.argument) for skill in SKILLS]
    steps = 2 * settings.repeats * settings.ppo.rollout_steps
    learners = {}
    with ExitStack() as stack:
        for name, (kind, actor, its_settings) in contestants.items():
            torch.manual_seed(settings.run.seed)
            policy = kind(its_settings, skills, device=settings.device, precision=settings.precision)
            envs = [stack.enter_context(closing(env)) for env in make_envs(settings, episodes)]
            scripted = [Scripted(env, follows_planner, steps) for env in envs]
            learners[name] = Learner(settings, policy, scripted, Ranks(), actor)
            learners[name].begin()
        plain = learners["generate"]
        plain.objective = StepwisePPO(plain.policy, settings.ppo, Ranks())
        for _ in range(settings.repeats):
            for learner in learners.values():
                learner.iterate()
    return {name: learner.progress.steps / learner.progress.seconds for name, learner in learners.items()}
