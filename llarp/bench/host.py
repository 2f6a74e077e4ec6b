"""What a step costs the trainer's own thread. With a GPU, that bounds the speed however fast the card is."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from language_rearrangement import training_episodes
from language_rearrangement.episodes.generator import TRAINING_EPISODES
from llarp.common.memory import sparing_what_is_loaded
from llarp.common.ranks import Ranks
from llarp.config.settings import BenchSettings
from llarp.envs.protocol import Array, Env, Expert
from llarp.envs.rearrangement import training_envs
from llarp.envs.restarting import step_and_restart
from llarp.policy.policy import Policy
from llarp.training.learner import Learner


def microseconds_per_step(settings: BenchSettings) -> dict[str, Any]:
    """The planner plays, so episodes are as short, and frames as new, as a trained policy's."""
    episodes = training_episodes(settings.task.pool or TRAINING_EPISODES)
    clock = _Clock()
    with ExitStack() as stack:
        envs = [stack.enter_context(closing(env)) for env in training_envs(settings, episodes)]
        torch.manual_seed(settings.run.seed)
        policy = Policy(settings.policy, envs[0].metadata["skills"], device=settings.device)
        learner = Learner(settings, policy, envs, Ranks())

        def timed(owner: object, name: str, phase: str, function: Callable[..., Any] | None = None) -> None:
            timing = clock.timing(phase, function or getattr(owner, name))
            stack.enter_context(patch.object(owner, name, timing, create=True))

        for env, collector in zip(envs, learner.collectors, strict=True):
            timed(env, "step_on", "environments", _planned(env, clock))
            timed(env, "look_ahead", "environments")
            timed(collector.actor, "observe", "deciding")
        timed(policy.vision, "forward", "frames", _glance(policy))
        timed(policy.vision, "start_encoding", "frames")
        timed(policy.language, "instructions", "instructions")
        timed(learner.objective, "update", "learning")
        learner.begin()
        stack.enter_context(sparing_what_is_loaded())
        learner.iterate()
        turns = []
        first_step = learner.progress.steps
        others = _other_threads()
        for _ in range(settings.repeats):
            before = learner.progress.steps
            clock.seconds = Counter()
            record = clock.timing("sampling and bookkeeping", learner.iterate)()
            del clock.seconds["planner"]
            steps = learner.progress.steps - before
            turns.append({phase: 1e6 * seconds / steps for phase, seconds in clock.seconds.items()})
        others = (_other_threads() - others) / (learner.progress.steps - first_step)
    by_phase = {phase: sum(turn[phase] for turn in turns) / len(turns) for phase in turns[0]}
    return {
        "host_microseconds_per_step": sum(by_phase.values()),
        "by_phase": by_phase,
        "other_threads_microseconds_per_step": 1e6 * others,
        "by_repeat": [sum(turn.values()) for turn in turns],
        "episode_steps": record.get("episode_steps"),
    }


def _other_threads() -> float:
    """Their CPU seconds so far. They talk to the environments, and gather frames for the device."""
    return time.process_time() - time.thread_time()


class _Clock:
    """CPU time by phase. A phase within another of its thread counts for itself alone.

    The threads that talk to the environments count too, since they take the interpreter's lock.
    """

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._thread = threading.local()

    def timing(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._phase(phase)(function)

    @contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        outer = getattr(self._thread, "within", 0.0)
        self._thread.within = 0.0
        began = time.thread_time()
        try:
            yield
        finally:
            spent = time.thread_time() - began
            self.seconds[phase] += spent - self._thread.within
            self._thread.within = outer + spent


def _planned(env: Env, clock: _Clock) -> Callable[[Array], Any]:
    """A step that takes the planner's skills. Asking for those is no part of training."""
    assert isinstance(env, Expert)
    step = getattr(env, "step_on", partial(step_and_restart, env))
    ask = clock.timing("planner", env.expert_skills)

    def planned(skills: Array) -> Any:
        skills[:] = ask(range(len(skills)))
        return step(skills)

    return planned


def _glance(policy: Policy) -> Callable[[Tensor], Tensor]:
    """An encoder too small to count: a frame's first bytes. All of it is still staged for the device."""
    like = policy.vision.of_black
    return lambda frames: (
        (frames.flatten(1)[:, : like.numel()] / 255).to(like.dtype).view(-1, *like.shape[1:])
    )
