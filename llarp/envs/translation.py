"""Between one environment's observations and actions, and the learner's. A policy is saved with it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from llarp.common.interface import Interface
from llarp.envs.actions import Actions
from llarp.envs.observations import MASK, OFFERED, Part, Seen, Sorter
from llarp.envs.protocol import Array
from llarp_base.errors import InputError

MOST_OFFERED = 4096


@dataclasses.dataclass(frozen=True)
class Translation:
    """It needs no environment."""

    env: str
    sorter: Sorter
    actions: Actions
    skills: list[tuple[str, str]]
    """A (verb, argument) for each of the environment's own actions."""
    mask_from: str | None = None
    """`info` or `method`, if it has a mask that is not in its observation."""

    @property
    def interface(self) -> Interface:
        sorter = self.sorter
        return dataclasses.replace(
            self.actions.interface,
            cameras=len(sorter.images),
            has_text=bool(sorter.texts),
            vector=sorter.vector,
        )

    def seen(self, observation: Any, info: Mapping[str, Any], has_ended: bool = False) -> Seen:
        """Of `info` it reads the mask and the offered texts, and nothing else."""
        parts = observation if isinstance(observation, Mapping) else {}
        beside = {**info, **parts}
        return self.sorter.seen(observation)._replace(
            holding=bool(one_number(parts.get("holding", 0), "observation's holding", self.env)),
            allowed=None if has_ended else self._allowed(beside.get(MASK)),
            offered=self._offered(beside) if self.actions.interface.offers_texts and not has_ended else (),
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "parts": {key: part._asdict() for key, part in self.sorter.parts.items()},
            "minigrid_cells": self.sorter.cells,
            "actions": self.actions.as_json(),
            "skills": self.skills,
            "mask_from": self.mask_from,
        }

    @classmethod
    def of_json(cls, stored: Mapping[str, Any], env: str) -> "Translation":
        parts = {
            key: Part(part["kind"], tuple(part["shape"]), part["categories"] and tuple(part["categories"]))
            for key, part in sorted(stored["parts"].items())
        }
        return cls(
            env,
            Sorter(env, parts, stored["minigrid_cells"]),
            Actions.of_json(stored["actions"], env),
            [(verb, argument) for verb, argument in stored["skills"]],
            stored["mask_from"],
        )

    def _offered(self, parts: Mapping[str, Any]) -> tuple[str, ...]:
        texts = next((parts[key] for key in OFFERED if key in parts), None)
        is_a_list = isinstance(texts, list | tuple) and 0 < len(texts) <= MOST_OFFERED
        if not (is_a_list and all(isinstance(text, str) for text in texts or ())):
            raise InputError(
                f"{self.env} takes texts, so it must offer from 1 to {MOST_OFFERED:,} at each step, as "
                f'info["{OFFERED[0]}"]. It gave {texts!r:.200}.'
            )
        return tuple(dict.fromkeys(map(str, texts or ())))

    def _allowed(self, mask: Any) -> Array | None:
        if mask is None:
            return None
        if not self.actions.interface.has_skills:
            raise InputError(f"{self.env} has an action mask, and only Discrete actions can have one.")
        given = np.asarray(mask)
        if given.shape != (self.actions.count,) or not np.isin(given, (0, 1)).all() or not given.any():
            raise InputError(
                f"{self.env}'s action mask must have a 0 or a 1 for each of its {self.actions.count} "
                f"actions, and allow one. It is {mask!r:.200}."
            )
        return given.astype(bool)


def one_number(value: Any, what: str, env: str) -> float:
    number = np.asarray(value.tolist() if hasattr(value, "tolist") else value, object).ravel()
    is_real = len(number) == 1 and isinstance(number[0], int | float | np.integer | np.floating | np.bool_)
    # Beyond this, its square would overflow in training.
    if not (is_real and abs(float(number[0])) < 1e15):
        raise InputError(f"{env} gave {value!r:.100} as its {what}, which must be one finite number.")
    return float(number[0])
