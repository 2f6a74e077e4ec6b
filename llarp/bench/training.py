"""Our trainer against the plain baseline, taking turns in one process."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

import torch

from language_rearrangement import SKILLS, Episode, training_episodes
from language_rearrangement.goals import NEVER
from llarp.bench import probes
from llarp.bench.plain import INSTRUCTION_TOKENS, PlainActor, PlainPolicy
from llarp.bench.scripted import Scripted
from llarp.common.ranks import Ranks
from llarp.config.settings import BenchSettings, TaskSettings, TrainSettings
from llarp.envs.protocol import Env
from llarp.models.settings import OWN
from llarp.policy.actor import Actor
from llarp.policy.policy import Policy
from llarp.training.learner import Learner
from llarp_base.errors import InputError

MakeEnvs = Callable[[TrainSettings, Sequence[Episode]], Any]

_MOST_POOL = 5000


def compare(settings: BenchSettings, make_envs: MakeEnvs) -> dict[str, Any]:
    # Plans are written once, before training, so they are no part of its speed.
    has_pool = bool(settings.task.pool)
    pool_size = min(settings.task.pool or _MOST_POOL, _MOST_POOL)
    unread = dataclasses.replace(settings.policy, reader=None)
    settings = dataclasses.replace(settings, task=TaskSettings(patience=None), policy=unread)
    if settings.policy.core != "transformer" or settings.env or settings.run.imitation_steps:
        raise InputError("the benchmark compares PPO on transformer policies, on Language Rearrangement.")
    if settings.policy.head == "words" or settings.policy.vision == OWN or settings.policy.step_prompt:
        raise InputError("the reference implementation has no words among its steps. Run: llarp bench words")
    skills = [(skill.verb, skill.argument) for skill in SKILLS]
    policies = {}
    for name, kind in (("ours", Policy), ("baseline", PlainPolicy)):
        torch.manual_seed(settings.run.seed)
        policies[name] = kind(settings.policy, skills, device=settings.device, precision=settings.precision)
    watched = {name: probes.PolicyProbe(policy) for name, policy in policies.items()}
    language = policies["ours"].language
    most_tokens = len(language.tokens("")) + INSTRUCTION_TOKENS - 1
    pool = [e for e in training_episodes(pool_size) if len(language.tokens(e.instruction)) <= most_tokens]
    if not pool:
        raise InputError(f"no instruction is within the baseline's {INSTRUCTION_TOKENS} tokens.")

    if has_pool:
        # A run reads its pool once, and a few rollouts should not be charged with that.
        language.prefill_ahead(episode.instruction for episode in pool)
        if language.readers:
            # The baseline takes only what is read on from there.
            policies["baseline"].language.prefill_ahead(episode.instruction for episode in pool)

    def race(episodes: Sequence[Episode], short: bool) -> dict[str, Any]:
        if not has_pool:
            for policy in policies.values():
                policy.language.cache.replace({})
        with ExitStack() as stack:
            ours, baseline = (
                _Contestant(
                    settings,
                    policy,
                    watched[name],
                    [stack.enter_context(closing(env)) for env in make_envs(settings, episodes)],
                    short,
                )
                for name, policy in policies.items()
            )
            # Taking turns spreads any change in the machine's own speed evenly.
            rates = []
            for _ in range(settings.repeats):
                rates.append(
                    probes.matrix_product_rates(language.device, language.dtype, language.has_int8_steps)
                )
                ours.take_turn()
                baseline.take_turn()
        mean_rates = {kernel: fmean(rate[kernel] for rate in rates) for kernel in rates[0]}
        return {
            "speedup_by_turn": [b / a for a, b in zip(ours.turn_seconds, baseline.turn_seconds, strict=True)],
            "matrix_product_flops": mean_rates,
            "ours": ours.report(mean_rates),
            "baseline": baseline.report(mean_rates),
        }

    races = {
        "full_episodes": race([dataclasses.replace(episode, goal=NEVER) for episode in pool], short=False),
        "short_episodes": race(pool, short=True),
    }
    speedups = {
        f"speedup_{k}": r["ours"]["steps_per_second"] / r["baseline"]["steps_per_second"]
        for k, r in races.items()
    }
    return speedups | races


class _Contestant:
    def __init__(
        self,
        settings: BenchSettings,
        policy: Policy,
        probe: probes.PolicyProbe,
        envs: Sequence[Env],
        short: bool,
    ) -> None:
        self._policy = policy
        self._probe = probe
        steps = 2 * (1 + settings.repeats) * settings.ppo.rollout_steps
        self._envs = [Scripted(env, follow_planner=short, steps=steps) for env in envs]
        actor = PlainActor if isinstance(policy, PlainPolicy) else Actor
        self._learner = Learner(settings, policy, self._envs, Ranks(), actor)
        self._learner.begin()
        self._learner.iterate()
        self._probe.watch.take()
        self._before = self._counters()
        self._seconds: dict[str, float] = {}
        self._peaks_mb: list[int] = []
        self.turn_seconds: list[float] = []

    def take_turn(self) -> None:
        with probes.peak_memory(self._policy.device, self._peaks_mb):
            record = self._learner.iterate()
        spent = {"collect": record["collect_seconds"], "update": record["update_seconds"]}
        self.turn_seconds.append(sum(spent.values()))
        for phase, seconds in (spent | self._probe.watch.take()).items():
            self._seconds[phase] = self._seconds.get(phase, 0) + seconds

    def report(self, matrix_product_rates: dict[str, float]) -> dict[str, Any]:
        done = {name: count - self._before.get(name, 0) for name, count in self._counters().items()}
        total = sum(self.turn_seconds)
        seconds = self._seconds | {"world": done["world"]}
        seconds["other"] = total - sum(seconds.get(part, 0) for part in ("world", "vision", "language"))
        flops = done["flops"] / seconds["language"]
        return {
            "steps": done["steps"],
            "steps_per_second": done["steps"] / total,
            "seconds": seconds,
            "world_share": seconds["world"] / total,
            "tokens_per_step": done["tokens"] / done["steps"],
            "frames_per_step": done["frames"] / done["steps"],
            "language_flops": flops,
            "language_share_of_matrix_product_rate": {
                k: flops / rate for k, rate in matrix_product_rates.items()
            },
            "cache_hit_rates": {
                "frame": max(1 - done["frames"] / done["steps"], 0),
                "instruction": done["hits"] / max(done["hits"] + done["misses"], 1),
            },
            "peak_memory_mb": max(self._peaks_mb),
        }

    def _counters(self) -> dict[str, float]:
        counters: dict[str, float] = dict(self._probe.counts)
        cache = self._policy.language.cache
        counters |= {"hits": cache.hits, "misses": cache.misses}
        return counters | {
            "steps": self._learner.progress.steps,
            "world": sum(env.seconds for env in self._envs),
        }
