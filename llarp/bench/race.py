"""Our trainer and plainer ones take turns in one process, on the same scripted episodes."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from language_rearrangement import SKILLS, Episode, training_episodes
from language_rearrangement.goals import NEVER
from llarp.bench.generating import GeneratingActor, RereadingPolicy, StepwisePPO
from llarp.bench.plain import INSTRUCTION_TOKENS, PlainActor, PlainPolicy
from llarp.bench.scripted import Scripted
from llarp.common.ranks import Ranks
from llarp.config.settings import BenchSettings, TaskSettings
from llarp.envs.rearrangement import training_envs
from llarp.models.settings import OWN
from llarp.policy.actor import Actor
from llarp.policy.policy import Policy
from llarp.rl.ppo import PPO
from llarp.training.learner import Learner
from llarp_base.errors import InputError

_MOST_POOL = 5000


class Turn(NamedTuple):
    """One rollout, and the update from it."""

    steps: int
    seconds: float


Turns = dict[str, list[Turn]]
"""By contestant."""


class _Contestant(NamedTuple):
    policy: Policy
    actor: type[Actor] = Actor
    objective: type[PPO] | None = None
    """In place of the one that the settings name."""


def against_reference(settings: BenchSettings) -> dict[str, Turns]:
    """`ours` and `baseline`, which computes the same policy as the reference implementation would."""
    policy = settings.policy
    if policy.core != "transformer" or settings.env or settings.run.imitation_steps:
        raise InputError("the benchmark compares PPO on transformer policies, on Language Rearrangement.")
    if policy.head == "words" or policy.vision == OWN or policy.step_prompt:
        raise InputError("the reference implementation has no words among its steps. Run: llarp bench words")
    # A second language model does its work once, before training, so it is no part of its speed.
    others = dict.fromkeys(policy.language_models().keys() - {"language"})
    contestants = {
        "ours": _Contestant(_policy(Policy, settings, **others)),
        "baseline": _Contestant(_policy(PlainPolicy, settings, **others), PlainActor),
    }
    tokens = contestants["ours"].policy.language.tokens
    most_tokens = len(tokens("")) + INSTRUCTION_TOKENS - 1
    pool = [episode for episode in _pool(settings) if len(tokens(episode.instruction)) <= most_tokens]
    if not pool:
        raise InputError(f"no instruction is within the baseline's {INSTRUCTION_TOKENS} tokens.")
    return _races(settings, contestants, pool)


def against_generate(settings: BenchSettings) -> dict[str, Turns]:
    """`words`, the `tied` decoder, and a plain loop over transformers' `generate`."""
    policy = settings.policy
    if policy.head != "words" or policy.vision == OWN or policy.words.reasoning_tokens or settings.env:
        raise InputError(
            "this benchmark is for policy.head=words with no reasoning, VLM or env, as in preset=words."
        )
    rereading = _policy(RereadingPolicy, settings, int8_steps=False)
    contestants = {
        "words": _Contestant(_policy(Policy, settings)),
        "tied": _Contestant(_policy(Policy, settings, head="tied")),
        "generate": _Contestant(rereading, GeneratingActor, StepwisePPO),
    }
    return _races(settings, contestants, _pool(settings))


def _pool(settings: BenchSettings) -> list[Episode]:
    return list(training_episodes(min(settings.task.pool or _MOST_POOL, _MOST_POOL)))


def _policy(kind: Callable[..., Policy], settings: BenchSettings, **changes: Any) -> Policy:
    torch.manual_seed(settings.run.seed)
    skills = [(skill.verb, skill.argument) for skill in SKILLS]
    its_settings = dataclasses.replace(settings.policy, **changes)
    return kind(its_settings, skills, device=settings.device, precision=settings.precision)


def _races(
    settings: BenchSettings, contestants: Mapping[str, _Contestant], pool: Sequence[Episode]
) -> dict[str, Turns]:
    """Full episodes are of random skills, as an untrained policy plays. Short ones follow the planner."""
    if settings.task.pool:
        # A run reads its pool once, and a few rollouts should not be charged with that.
        for contestant in contestants.values():
            contestant.policy.language.prefill_ahead(episode.instruction for episode in pool)
    endless = [dataclasses.replace(episode, goal=NEVER) for episode in pool]
    return {
        "full_episodes": _race(settings, contestants, endless, follows_planner=False),
        "short_episodes": _race(settings, contestants, pool, follows_planner=True),
    }


def _race(
    settings: BenchSettings,
    contestants: Mapping[str, _Contestant],
    episodes: Sequence[Episode],
    follows_planner: bool,
) -> Turns:
    has_pool = bool(settings.task.pool)
    settings = dataclasses.replace(settings, task=TaskSettings(patience=None))
    script_steps = 2 * (1 + settings.repeats) * settings.ppo.rollout_steps
    learners = {}
    with ExitStack() as stack:
        for name, (policy, actor, objective) in contestants.items():
            if not has_pool:
                # Without a pool, a run seldom meets an instruction again.
                policy.language.cache.replace({})
            envs = [stack.enter_context(closing(env)) for env in training_envs(settings, episodes)]
            scripted = [Scripted(env, follows_planner, script_steps) for env in envs]
            learners[name] = learner = Learner(settings, policy, scripted, Ranks(), actor)
            if actor is not Actor:
                # The reference implementation reads an instruction as its episode starts.
                stack.enter_context(patch.object(policy.language, "expect"))
            if objective:
                learner.objective = objective(policy, settings.ppo, Ranks())
            learner.begin()
            learner.iterate()
        # Taking turns spreads any change in the machine's own speed evenly.
        turns: Turns = {name: [] for name in learners}
        for _ in range(settings.repeats):
            for name, learner in learners.items():
                turns[name].append(_turn(learner))
    return turns


def _turn(learner: Learner) -> Turn:
    before = learner.progress.steps
    began = time.perf_counter()
    learner.iterate()
    return Turn(learner.progress.steps - before, time.perf_counter() - began)
