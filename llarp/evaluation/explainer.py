"""A stored evaluation's policy, with its episodes as that policy saw them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from language_rearrangement.worlds import World
from llarp.config.settings import ExplainSettings
from llarp.envs.protocol import Array, Normalising
from llarp.evaluation import explanation
from llarp.evaluation.explanation import Cause, Step
from llarp.evaluation.policy_agent import PolicyAgent
from llarp.evaluation.spec import drawn_size
from llarp.evaluation.stored_evaluation import StoredEvaluation
from llarp.evaluation.training_run import run_around
from llarp.policy.policy import Policy
from llarp.storage import saved_policy
from llarp_base.errors import InputError, blame

_LENDERS = 4
"""So many other episodes lend an episode what their senses gave."""
_FRAME_CACHE_MB = 256


class Replayed(NamedTuple):
    steps: list[Step]
    frames: list[Array]
    """Before each of them and after the last, with several cameras side by side."""


class Explainer:
    def __init__(self, stored: StoredEvaluation, settings: ExplainSettings, world: World) -> None:
        self.policy = _policy_of(stored, settings)
        # The versions of an episode share nearly all of their frames.
        self.policy.vision.keep_features(_FRAME_CACHE_MB)
        self._stored = stored
        self._world = world
        self._most_steps = settings.steps
        # Neighbours lend to each other, so in order each episode is played once.
        self.replayed = lru_cache(2 * _LENDERS)(self._replayed)

    def sense_effects(self, index: int) -> dict[str, Array]:
        """`index` is that of its record."""
        return explanation.sense_effects(self.policy, self.replayed(index).steps, self._lenders(index))

    def causes(self, index: int, by_sense: Mapping[str, Array]) -> list[list[Cause]]:
        names = self._stored.records[index]["skills"]
        return explanation.causes(self.policy, self.replayed(index).steps, names, by_sense)

    def _lenders(self, index: int) -> list[list[Step]]:
        """The next ones of its split."""
        records = self._stored.records
        split = records[index]["split"]
        following = [*range(index + 1, len(records)), *range(index)]
        others = [other for other in following if records[other]["split"] == split]
        if not self._stored.settings.env:
            # The benchmark's splits all show the same world.
            others = others or following
        if not others:
            raise InputError(
                f"{split} has one episode, and what a policy saw is taken away by showing it another's. "
                "Evaluate it on more."
            )
        return [self.replayed(other).steps for other in others[:_LENDERS]]

    def _replayed(self, index: int) -> Replayed:
        stored = self._stored
        policy = self.policy
        record = stored.records[index]
        size = drawn_size(policy.settings.image_size, stored.summary["protocol"])
        with blame(str(stored.folder)):
            case = stored.case(record, self._world)
            with closing(stored.environment(self._world, [case], 1, size)) as env:
                if isinstance(env, Normalising):
                    env.use_statistics(policy.env_statistics)
                agent = PolicyAgent(policy, env)
                actions, observations = stored.play_again(env, record, self._most_steps + 1)
        rows = [{part: its[0] for part, its in agent.as_in_training(seen).items()} for seen in observations]
        steps = list(map(Step, rows[:-1], map(agent.own_action, actions)))
        return Replayed(steps, [np.hstack([row["image"], *row.get("more_images", ())]) for row in rows])


def _policy_of(stored: StoredEvaluation, settings: ExplainSettings) -> Policy:
    summary = stored.summary
    if not (summary["training"] or "greedy" in summary):
        raise InputError(f"only a trained policy can be explained, and {summary['agent']} is none.")
    run = run_around(stored.folder)
    is_in_its_run = run.config and stored.folder.resolve() == run.folder / "eval"
    name = settings.policy or (str(run.folder) if is_in_its_run else summary["agent"])
    fix = "Name the one that played, with policy=FOLDER, or evaluate again."
    try:
        history = saved_policy.read(name).history
    except InputError as error:
        raise InputError(f"{error} {fix}") from error
    with blame(name):
        is_the_same = _identity(history) == _identity(summary["training"])
    if not is_the_same:
        raise InputError(f"{name} was not trained as the policy of {stored.folder} was. {fix}")

    policy = Policy.from_pretrained(name, device=settings.device, precision=settings.precision)
    if policy.layout.spells and policy.settings.words.reasoning_tokens and not summary.get("greedy"):
        raise InputError(
            "this policy reasons before it acts, and what it sampled cannot be had again. Evaluate it with "
            "greedy=true."
        )
    return policy


def _identity(history: Sequence[Mapping[str, Any]]) -> list[tuple[Any, ...]]:
    """No two runs take the very same time."""
    return [(run["steps"], run.get("seed"), run.get("seconds")) for run in history]
