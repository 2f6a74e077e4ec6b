"""`policy.act`: one episode at a time, from what an environment gives to what its `step` takes."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from llarp.common.interface import Interface
from llarp.envs.actions import Actions
from llarp.envs.batching import batched
from llarp.envs.minigrid_pixels import with_pixels
from llarp.envs.normalisers import Held, of_observations, of_task
from llarp.envs.observations import APART, MASK, Part, Seen, Sorter
from llarp.envs.protocol import Action, Array
from llarp.envs.seeds import stream
from llarp.envs.translation import Translation
from llarp.policy.actor import Actor
from llarp.policy.decoders.base import Decision
from llarp.policy.model import LLaRP
from llarp_base.errors import InputError, blame, unknown

_BENCHMARK = "Language Rearrangement"
_ITS_PARTS = {"image": Part("image", (0, 0, 3)), "instruction": Part("text", ())}


def choose(
    actor: Actor,
    observation: Mapping[str, Any],
    previous: Mapping[int, Action | None],
    rngs: Mapping[int, np.random.Generator],
    greedy: bool,
    frame_since: Array | None = None,
) -> tuple[list[Any], Decision]:
    """An action for each row of `previous`. It draws from that row's generator alone."""
    policy = actor.policy
    rows = list(previous)
    decision = actor.observe(observation, previous, frame_since, scores=greedy)
    if greedy:
        return decision.distribution.mode().tolist(), decision
    if policy.interface.has_skills and not policy.layout.spells:
        by_row = zip(rows, decision.log_probabilities_NA.cpu().numpy(), strict=True)
        return [
            int(np.argmax(scores + rngs[row].gumbel(size=len(scores)))) for row, scores in by_row
        ], decision
    drawn, decision = actor.draw(rows, decision, np.stack([rngs[row].random(actor.draws) for row in rows]))
    return drawn.tolist(), decision


class Player:
    """A policy in one of its tasks."""

    def __init__(
        self,
        policy: LLaRP,
        task: str | None,
        translations: Mapping[str, Any],
        env_statistics: dict[str, Any],
        was_in_an_env: bool,
    ) -> None:
        self._policy = policy
        self._translation = translation = _translation_of(policy, task, translations, was_in_an_env)
        self.task = translation.env
        self._numbers = list(range(len(policy.skills)))
        """The policy's, of each of the task's own skills. They differ where it has learned several tasks."""
        if len(translations) > 1 and translation.skills != list(policy.skills):
            self._numbers = list(map(policy.skills.index, translation.skills))
        self._lacks_its_scale = bool(of_observations(of_task(env_statistics, self.task)))
        self._actor = Actor(policy, rows=1)
        self.reset(None)

    def reset(self, seed: int | None) -> None:
        self._previous: Action | None = None
        # As in an evaluation.
        has_own_stream = seed is not None and self.task != _BENCHMARK
        self._rng = stream(seed or 0, "agent") if has_own_stream else np.random.default_rng(seed)

    def wrap(self, env: gymnasium.Env[Any, Any], env_statistics: dict[str, Any]) -> gymnasium.Env[Any, Any]:
        """It is given the statistics each time, since training moves them."""
        self._lacks_its_scale = False
        return Held(with_pixels(env), of_task(env_statistics, self.task))

    def act(self, observation: Any, info: Mapping[str, Any] | None, greedy: bool) -> Any:
        policy = self._policy
        translation = self._translation
        seen = self._seen(observation, info)
        if self._numbers != list(range(len(policy.skills))):
            allowed = np.zeros(len(policy.skills), bool)
            allowed[self._numbers] = True if seen.allowed is None else seen.allowed
            seen = seen._replace(allowed=allowed)
        row = batched([seen], translation.interface, len(policy.skills), policy.settings.image_size)
        (action,), _ = choose(self._actor, row, {0: self._previous}, {0: self._rng}, greedy)
        self._previous = action
        if policy.interface.has_skills:
            action = self._numbers.index(action)
        return translation.actions.for_env(action, seen.offered)

    def _seen(self, observation: Any, info: Mapping[str, Any] | None) -> Seen:
        """Whatever would silently change its play is refused."""
        translation = self._translation
        if self._lacks_its_scale:
            raise InputError(
                f"{self.task} normalises its observations by running statistics, and the policy knows only "
                "those of its training. Play in policy.wrap(env), which holds them."
            )
        given = observation if isinstance(observation, Mapping) else {}
        apart = {key: given[key] for key in APART if key in given}
        needs_info = translation.mask_from == "info" or translation.interface.offers_texts
        if info is None and needs_info and not apart.keys() - {"holding"}:
            raise InputError(
                f"{self.task} says in its info what can be done. Call policy.act(observation, info)."
            )
        try:
            parts = translation.sorter.adopted(observation)
        except ValueError as error:
            raise InputError(f"the policy cannot read such observations: {error}.") from error
        seen = translation.seen(parts | apart, info or {})
        if translation.mask_from == "method" and seen.allowed is None:
            raise InputError(
                f'{self.task} has a method action_masks. Give its result to policy.act, as info["{MASK}"].'
            )
        return seen


def _translation_of(
    policy: LLaRP, task: str | None, stored: Mapping[str, Any], was_in_an_env: bool
) -> Translation:
    if not stored:
        if policy.interface != Interface() or was_in_an_env:
            raise InputError(
                "this policy was saved without its environment's spaces, as earlier releases did. Run "
                "`llarp train config=RUN/config.yaml`, which saves a finished run's policy anew and trains "
                "no further. `llarp eval` and `llarp play` need no such step."
            )
        actions = Actions(spaces.Discrete(len(policy.skills)), _BENCHMARK)
        return Translation(_BENCHMARK, Sorter(_BENCHMARK, _ITS_PARTS), actions, list(policy.skills))
    if task is None and len(stored) > 1:
        raise InputError(
            f"the policy has several tasks. Name one in policy.reset(task=...): {', '.join(stored)}."
        )
    task = task or next(iter(stored))
    if task not in stored:
        raise unknown("task", task, stored)
    with blame("the policy's translation"):
        return Translation.of_json(stored[task], task)
