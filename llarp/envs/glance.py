"""What an environment declares, before it is reset. Settings that follow from that need no more."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from language_rearrangement.catalogue import SKILLS
from language_rearrangement.envs import RearrangementEnv
from llarp.common.interface import Interface
from llarp.envs.checked_env import CheckedEnv
from llarp.envs.making import names_in
from llarp.envs.protocol import are_named


class Glance(NamedTuple):
    interface: Interface
    """What it says of actions."""
    has_the_benchmarks_verbs: bool
    """It is the benchmark, or a wrapper that still has every verb of it."""
    names_its_actions: bool


def glance(env: str, kwargs: Mapping[str, Any] | None) -> Glance:
    """Of the first, if `env` names several."""
    with closing(CheckedEnv(names_in(env)[0], kwargs)) as made:
        skills = made.names.skills
        interface = made.actions.interface
        has_the_verbs = {verb for verb, _ in skills} >= {skill.verb for skill in SKILLS}
        is_the_benchmark = isinstance(made.env.unwrapped, RearrangementEnv)
        return Glance(interface, is_the_benchmark and has_the_verbs, are_named(skills, interface))
