"""The names of someone else's actions. The outermost wrapper that names them is right."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from llarp.common.interface import numbered
from llarp.envs.actions import Actions
from llarp.envs.layers import declaring_depth, layers
from llarp.envs.protocol import ONE_SKILL
from llarp_base.errors import InputError

_LEAST_SIGHTINGS = 3


class Names(NamedTuple):
    skills: list[tuple[str, str]]
    """A (verb, argument) for each action."""
    depth: int
    """Of the layer that gave them."""
    are_declared: bool = False
    """In `metadata["skills"]`, or by ALE. Earlier releases may have numbered them."""


def names_of(env: gymnasium.Env[Any, Any], actions: Actions) -> Names:
    if not actions.interface.has_skills:
        return Names(ONE_SKILL, 0)
    stack = layers(env)
    declared = _declared(env.metadata.get("skills"))
    declared_at = declaring_depth(stack, "skills")
    for depth, layer in enumerate(stack):
        if depth == declared_at and len(declared) == actions.count:
            return Names(declared, depth, are_declared=True)
        meanings = layer.get_action_meanings() if hasattr(layer, "get_action_meanings") else ()
        if len(meanings) == actions.count:
            return Names([(str(meaning), "") for meaning in meanings], depth, are_declared=True)
        listed = getattr(layer, "actions", None)
        if isinstance(listed, enum.EnumMeta) and len(listed) == actions.count:
            members: list[enum.Enum] = list(listed)
            if all(isinstance(member.value, int) for member in members):
                members.sort(key=lambda member: member.value)
            return Names([(member.name, "") for member in members], depth)
    return Names(numbered(actions.count), 0)


def check_names(name: str, passed_on: Mapping[int, Sequence[int]]) -> None:
    """Refuses a wrapper that gives the actions other meanings and leaves them the names from beneath.

    `passed_on` has, for each action, what the layer that names them got for it.
    """
    for given, actions in passed_on.items():
        # Sticky or noisy actions differ only now and then.
        if len(actions) >= _LEAST_SIGHTINGS and len(set(actions)) == 1 and actions[0] != given:
            raise InputError(
                f"a wrapper of {name} passes action {given} on as {actions[0]}, so the names from "
                'beneath it are wrong. Give it metadata["skills"], with a (verb, argument) for each action.'
            )


def _declared(skills: object) -> list[tuple[str, str]]:
    """A plain name is a verb without an argument."""
    listed = skills if isinstance(skills, tuple | list) else ()
    pairs = [(skill, "") if isinstance(skill, str) else skill for skill in listed]
    return [(str(p[0]), str(p[1])) for p in pairs if isinstance(p, tuple | list) and len(p) == 2]
