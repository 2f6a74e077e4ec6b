"""One instance of someone else's environment, checked at every step. See docs/environments.md."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from llarp.common.interface import Interface
from llarp.envs.actions import Actions, random_action
from llarp.envs.game import Game, Roles, is_won
from llarp.envs.generators import OwnGenerators
from llarp.envs.making import MiniGridPixels, make
from llarp.envs.normalisers import Normalisers, Statistics
from llarp.envs.observations import MASK, OFFERED, Seen, Sorter
from llarp.envs.protocol import Action, Array
from llarp.envs.roles import roles_in
from llarp.envs.seeds import stream
from llarp_base.errors import InputError

MOST_OFFERED = 4096
INTERFACE = (
    "Gymnasium's reset(seed=, options=) returns (observation, info), and its step returns (observation, "
    "reward, terminated, truncated, info). The package shimmy wraps older environments."
)
_MOST_LOGGED = 64
SUCCESS = ("success", "is_success")
_ROUNDING = 1e-6
_ROLES: dict[tuple[str, str], tuple[object, Roles]] = {}
"""By name and keywords, with the registration that they were found for."""


class Stepped(NamedTuple):
    seen: Seen
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    """None if the environment does not say."""
    numbers: Mapping[str, float] = MappingProxyType({})
    """Those in its info."""
    own_reward: float = 0.0
    """The task's, which is what results report. `reward` is its wrappers', which is what is learned from."""

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class CheckedEnv:
    """One environment, whose actions count from 0."""

    def __init__(
        self, name: str, kwargs: Mapping[str, Any] | None = None, roles: Roles | None = None
    ) -> None:
        roles = roles or _roles_of(name, kwargs)
        self.name = name
        self.env = make(name, kwargs)
        self.actions = Actions(getattr(self.env, "action_space", None), name)
        self.sorter: Sorter | None = None
        """Known after the first reset."""
        self.reports_success = False
        self.gives_shares = False
        """Whether its success has been between 0 and 1."""
        self._offered: tuple[str, ...] = ()
        self._generators = OwnGenerators()
        self.game = Game(self.env, roles)
        self._is_new = True
        self.normalisers = Normalisers(self.env)
        self.statistics = Statistics()

    @property
    def interface(self) -> Interface:
        assert self.sorter is not None
        return interface_with(self.actions, self.sorter)

    def reset(self, seed: int | None) -> Seen:
        """Begins a new game, even if the last one has lives left."""
        moments = self.statistics.moments
        seen = self._reset(seed)
        has_new_normalisers = self._is_new and self.normalisers.find_more()
        self._is_new = False
        if self.game.goes_on:
            self.give_up(seen)
        elif not has_new_normalisers:
            return seen
        # Nobody has seen any of that.
        self.statistics.moments = moments
        return self._reset(seed)

    def give_up(self, seen: Seen) -> None:
        action = self.actions.for_env(self.random_action(seen, stream(0, "giving up")), seen.offered)
        with self._generators.installed():
            self.game.give_up(action)

    def _reset(self, seed: int | None) -> Seen:
        self.normalisers.begin_episode()
        # BabyAI prints a line for every level that it draws and rejects.
        quiet = contextlib.redirect_stdout(io.StringIO())
        with quiet, self._generators.installed(seed), self.normalisers.under(self.statistics):
            observation, info = self._parts(self.game.reset(seed), "reset", 2)
        self.reports_success |= any(key in info for key in SUCCESS)
        return self._seen(observation, info)

    def step(self, action: Action) -> Stepped:
        with self._generators.installed(), self.normalisers.under(self.statistics):
            returned = self.env.step(self.actions.for_env(action, self._offered))
            observation, reward, *flags, info = self._parts(returned, "step", 5)
            terminated, truncated = (bool(self._number(flag, "terminated or truncated")) for flag in flags)
            next_life = self.game.next_life() if terminated and not truncated else None
        if next_life:
            observation, its_info = self._parts(next_life, "reset", 2)
            info = {**info, **its_info}
            terminated = False

        reward = self._number(reward, "reward")
        paid = self.game.take_reward(terminated)
        own_reward = reward if paid is None else self._number(paid, "reward")

        said = next((info[key] for key in SUCCESS if info.get(key) is not None), None)
        if said is None and isinstance(self.env, MiniGridPixels):
            # MiniGrid pays for its mission, and for nothing else.
            said = is_won(terminated, own_reward)
        self.reports_success |= said is not None
        return Stepped(
            self._seen(observation, info, terminated or truncated),
            reward,
            terminated,
            truncated,
            None if said is None else self._success(said),
            _numbers_in({key: x for key, x in info.items() if key not in SUCCESS}),
            own_reward,
        )

    def random_action(self, seen: Seen, rng: np.random.Generator) -> Action:
        every = np.arange(len(seen.offered) or self.actions.count)
        return random_action(
            self.actions.interface, every if seen.allowed is None else every[seen.allowed], rng
        )

    def close(self) -> None:
        self.game.close()
        self.env.close()

    def _parts(self, returned: Any, call: str, count: int) -> Any:
        if not (isinstance(returned, tuple | list) and len(returned) == count):
            raise InputError(f"{self.name}'s {call} has an older interface. {INTERFACE}")
        if not isinstance(returned[-1], Mapping):
            raise InputError(f"{self.name}'s {call} must end on a dictionary, its info. {INTERFACE}")
        return returned

    def _number(self, value: Any, what: str) -> float:
        number = np.asarray(value.tolist() if hasattr(value, "tolist") else value, object).ravel()
        is_real = len(number) == 1 and isinstance(
            number[0], int | float | np.integer | np.floating | np.bool_
        )
        # Beyond this, its square would overflow in training.
        if not (is_real and abs(float(number[0])) < 1e15):
            raise InputError(
                f"{self.name} gave {value!r:.100} as its {what}, which must be one finite number."
            )
        return float(number[0])

    def _success(self, said: object) -> bool:
        """A share of the task is a success only once it is whole."""
        share = self._number(said, "success")
        if not 0 <= share <= 1 + _ROUNDING:
            raise InputError(
                f"{self.name} gave {share:g} as its success, which must be true or false, or a fraction "
                "from 0 to 1."
            )
        is_whole = share >= 1 - _ROUNDING
        self.gives_shares |= share > 0 and not is_whole
        return is_whole

    def _seen(self, observation: Any, info: Mapping[str, Any], has_ended: bool = False) -> Seen:
        if self.sorter is None:
            draw = self.env.draw_codes if isinstance(self.env, MiniGridPixels) else None
            self.sorter = Sorter(self.name, observation, getattr(self.env, "observation_space", None), draw)
        beside = {**info, **observation} if isinstance(observation, Mapping) else info
        holding = observation.get("holding", 0) if isinstance(observation, Mapping) else 0
        kind = self.actions.interface
        self._offered = self._offered_in(beside) if kind.offers_texts and not has_ended else ()
        return self.sorter.seen(observation)._replace(
            holding=bool(self._number(holding, "observation's holding")),
            allowed=self._allowed(beside.get(MASK)) if not has_ended else None,
            offered=self._offered,
        )

    def _offered_in(self, parts: Mapping[str, Any]) -> tuple[str, ...]:
        texts = next((parts[key] for key in OFFERED if key in parts), None)
        is_a_list = isinstance(texts, list | tuple) and 0 < len(texts) <= MOST_OFFERED
        if not (is_a_list and all(isinstance(text, str) for text in texts or ())):
            raise InputError(
                f"{self.name} takes texts, so it must offer from 1 to {MOST_OFFERED:,} at each step, as "
                f'info["{OFFERED[0]}"]. It gave {texts!r:.200}.'
            )
        return tuple(dict.fromkeys(map(str, texts or ())))

    def _allowed(self, mask: Any) -> Array | None:
        if mask is None and self.env.has_wrapper_attr("action_masks"):
            method = self.env.get_wrapper_attr("action_masks")
            mask = method() if callable(method) else method
        if mask is None:
            return None
        if not self.actions.interface.has_skills:
            raise InputError(f"{self.name} has an action mask, and only Discrete actions can have one.")
        given = np.asarray(mask)
        if given.shape != (self.actions.count,) or not np.isin(given, (0, 1)).all() or not given.any():
            raise InputError(
                f"{self.name}'s action mask must have a 0 or a 1 for each of its {self.actions.count} "
                f"actions, and allow one. It is {mask!r:.200}."
            )
        return given.astype(bool)


def _roles_of(name: str, kwargs: Mapping[str, Any] | None) -> Roles:
    """Found once, in an instance of its own, before any other is played."""

    def registration() -> object:
        return gymnasium.registry.get(name.rpartition(":")[2])

    key = name, repr(dict(kwargs or {}))
    if key not in _ROLES or _ROLES[key][0] is not registration():
        with contextlib.closing(CheckedEnv(name, kwargs, Roles())) as env:
            _ROLES[key] = registration(), roles_in(env)
    return _ROLES[key][1]


def interface_with(actions: Actions, sorter: Sorter) -> Interface:
    return dataclasses.replace(
        actions.interface, cameras=len(sorter.images), has_text=bool(sorter.texts), vector=sorter.vector
    )


def _numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    found = {
        str(key): float(x) for key, x in info.items() if isinstance(x, int | float | np.integer | np.floating)
    }
    return dict(islice(((key, x) for key, x in found.items() if math.isfinite(x)), _MOST_LOGGED))
