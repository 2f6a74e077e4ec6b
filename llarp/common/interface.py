"""What an environment and a policy must agree on. It is saved with the policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Skill = tuple[str, str]
"""A verb and its argument, which may be empty."""


@dataclass(frozen=True, kw_only=True)
class Interface:
    """What an environment observes and takes, beside its instruction and its skills."""

    cameras: int = 1
    """With none, `image` is black, and no policy looks at it."""
    has_text: bool = False
    vector: int = 0
    offers_texts: bool = False
    parts: tuple[int, ...] = ()
    """Of `MultiDiscrete` actions: how many choices each has."""
    centre: tuple[float, ...] = ()
    radius: tuple[float, ...] = ()
    """Of the bounds of `Box` actions. A number that lacks a bound has the radius 1."""

    @property
    def action_width(self) -> int:
        """0 if an action is one whole number."""
        return len(self.parts or self.centre)

    @property
    def has_skills(self) -> bool:
        """Whether its actions are one list, which never changes."""
        return not (self.offers_texts or self.action_width)

    @property
    def of_actions(self) -> tuple[object, ...]:
        return self.offers_texts, self.parts, self.centre, self.radius

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Interface":
        """From JSON values."""
        given: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()}
        return cls(**given)


def numbered(count: int) -> list[Skill]:
    """The skills of an environment that does not name its actions."""
    return [(f"action {number}", "") for number in range(count)]


def names_of(skills: Sequence[Skill]) -> list[str]:
    """The skills' distinct arguments, in order."""
    return list(dict.fromkeys(name for _, name in skills if name))
