"""One rank's share of a training run: all of its state, and the step that advances it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from llarp.policy.actor import Actor
from llarp.policy.policy import Policy
from llarp.ranks import Ranks
from llarp.settings import TrainSettings
from llarp.training import checkpoints, looking, metrics, ppo
from llarp.training.checkpoints import Checkpoint, under
from llarp.training.rollout import Collector, collect

_LEAST_ROLLOUT_SHARE = 0.25


@dataclass
class Progress:
    updates: int = 0
    steps: int = 0
    imitation_steps: int = 0
    seconds: float = 0.0


class Learner:
    def __init__(
        self,
        settings: TrainSettings,
        policy: Policy,
        envs: Sequence[VectorEnv[Any, Any, Any]],
        ranks: Ranks,
        actor: type[Actor] = Actor,
    ) -> None:
        self.settings, self.policy, self._ranks = settings, policy, ranks
        policy.language.checkpoint_activations = settings.ppo.checkpoint_activations
        self.optimiser = ppo.make_optimiser(policy, settings.ppo)
        self._looking = looking.Looking(policy, policy.sight, self.optimiser, ranks) if policy.sight else None
        self.collectors = [
            Collector(env, actor(policy, env.num_envs, compile=settings.compile)) for env in envs
        ]
        self.progress = Progress()
        self._rollouts_ended = 0

    def inherit(self) -> None:
        """Call it once the policy has the weights that this run starts from."""
        if self._looking and self.policy.sight:
            self._looking.inherited_O.copy_(self.policy.sight.examples_O.detach())

    def begin(self) -> None:
        """Start new episodes: other ones on each rank, and at each point of the run."""
        for collector, seed in zip(
            self.collectors, self._rng(0).integers(1 << 63, size=len(self.collectors)), strict=True
        ):
            collector.begin(int(seed))

    def iterate(self) -> metrics.Metrics:
        """Collect a rollout and learn from it."""
        settings, progress, rng = self.settings, self.progress, self._rng(1)
        imitating = progress.steps < settings.run.imitation_steps
        began, steps = time.perf_counter(), 0
        while not steps:  # In a very short rollout, every row may only be restarting.
            rollout = collect(self.collectors, settings.ppo.rollout_steps, rng, self._lateness(), imitating)
            if settings.ppo.wait_for_share < 1:
                self._ranks.count(1)
                self._rollouts_ended += self._ranks.size
            steps, playing = metrics.episode_metrics(rollout, self._ranks)
        collected = time.perf_counter()

        share_left = max(1 - progress.steps / settings.run.total_steps, 0) if settings.ppo.anneal else 1
        for group, speed in zip(self.optimiser.param_groups, (1, looking.SPEED), strict=False):
            group["lr"] = settings.ppo.learning_rate * speed * share_left
        annealed = dataclasses.replace(
            settings.ppo,
            entropy_weight=settings.ppo.entropy_weight * share_left,
            verb_entropy_weight=settings.ppo.verb_entropy_weight * share_left,
        )
        learning = ppo.update(self.policy, self.optimiser, rollout.segments, annealed, rng, self._ranks)
        if self._looking:
            learning |= self._looking.update(rollout.segments, rng)
        ended = time.perf_counter()

        progress.updates += 1
        progress.steps += steps
        progress.imitation_steps += steps * imitating
        progress.seconds += ended - began
        return {
            "update": progress.updates,
            "steps": progress.steps,
            "imitation_steps": progress.imitation_steps,
            "seconds": progress.seconds,
            "steps_per_second": steps / (ended - began),
            "collect_seconds": collected - began,
            "update_seconds": ended - collected,
            "learning_rate": self.optimiser.param_groups[0]["lr"],
            **learning,
            **playing,
        }

    def snapshot(self) -> Checkpoint:
        """Every rank must call this. The schedule and the random draws follow from `progress`."""
        tensors: dict[str, Tensor] = {}
        for name, weight in self.policy.trained_parameters().items():
            tensors[f"weights/{name}"] = weight.detach()
            tensors |= {
                f"optimiser/{name}/{key}": value for key, value in self.optimiser.state[weight].items()
            }
        groups, features = zip(*(collector.snapshot() for collector in self.collectors), strict=True)
        mine = {f"{group}/{row}": part for group, rows in enumerate(features) for row, part in rows.items()}
        if self._looking:
            tensors["inherited"] = self._looking.inherited_O
            mine |= {f"sight/{key}": part for key, part in self._looking.snapshot().items()}
        state = {"groups": groups, "instructions": self.policy.language.snapshot()}
        by_rank = []
        for rank, content in enumerate(self._ranks.gather_bytes(checkpoints.encode(Checkpoint(state, mine)))):
            theirs = checkpoints.decode(content)
            by_rank.append(theirs.state)
            tensors |= {f"frames/{rank}/{key}": part for key, part in theirs.tensors.items()}
        return Checkpoint({"progress": dataclasses.asdict(self.progress), "ranks": by_rank}, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        """A rank that the checkpoint does not know, or knows with other environments, starts new episodes."""
        state, tensors = checkpoint
        self.progress = Progress(**state["progress"])
        self.policy.load_trained(under("weights/", tensors), "the checkpoint")
        names = self.policy.trained_parameters()
        moments = {index: under(f"optimiser/{name}/", tensors) for index, name in enumerate(names)}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})

        rank = self._ranks.rank
        groups = state["ranks"][rank]["groups"] if rank < len(state["ranks"]) else []
        if self._looking:
            self._looking.inherited_O.copy_(tensors["inherited"])
        if self._looking and groups:
            self._looking.restore(under(f"frames/{rank}/sight/", tensors))
        if [len(group["returns"]) for group in groups] != [c.env.num_envs for c in self.collectors]:
            self.begin()
            return
        self.policy.language.restore(state["ranks"][rank]["instructions"])
        for index, (collector, group) in enumerate(zip(self.collectors, groups, strict=True)):
            collector.restore(group, under(f"frames/{rank}/{index}/", tensors))

    def _rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng(
            [self.settings.run.seed, purpose, self._ranks.rank, self.progress.updates]
        )

    def _lateness(self) -> Callable[[int], bool]:
        """As in DD-PPO, a rank cuts its rollout short once enough of the others have ended theirs."""
        share, least = (
            self.settings.ppo.wait_for_share,
            _LEAST_ROLLOUT_SHARE * self.settings.ppo.rollout_steps,
        )
        if share == 1:
            return lambda _: False
        return lambda done: (
            done >= least and self._ranks.count(0) - self._rollouts_ended >= share * self._ranks.size
        )
