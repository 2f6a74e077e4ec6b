"""Train language models as embodied policies."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from language_rearrangement import register_reward
    from llarp.cli import main
    from llarp.cli.api import evaluate, train
    from llarp.config.plugins import (
        register_adapter,
        register_decoder,
        register_extension,
        register_objective,
    )
    from llarp.config.schema import setting
    from llarp.evaluation.agents import Turn
    from llarp.policy.actor import Actor
    from llarp.policy.decoders.base import Decision
    from llarp.policy.description import PolicyDescription
    from llarp.policy.distributions import Distribution
    from llarp.policy.extension import Extension, Feature
    from llarp.policy.policy import Policy
    from llarp.policy.spans import Spans
    from llarp.rl.ppo import PPO
    from llarp.rl.rollout import Rollout
    from llarp_base.errors import InputError

_NAMES = {
    "language_rearrangement": ("register_reward",),
    "llarp_base.errors": ("InputError",),
    "llarp.cli.api": ("evaluate", "train"),
    "llarp.cli": ("main",),
    "llarp.evaluation.agents": ("Turn",),
    "llarp.policy.actor": ("Actor",),
    "llarp.policy.decoders.base": ("Decision",),
    "llarp.policy.extension": ("Extension", "Feature"),
    "llarp.policy.distributions": ("Distribution",),
    "llarp.policy.policy": ("Policy",),
    "llarp.policy.spans": ("Spans",),
    "llarp.config.plugins": (
        "register_adapter",
        "register_decoder",
        "register_extension",
        "register_objective",
    ),
    "llarp.config.schema": ("setting",),
    "llarp.policy.description": ("PolicyDescription",),
    "llarp.rl.ppo": ("PPO",),
    "llarp.rl.rollout": ("Rollout",),
}
__all__ = [
    "PPO",
    "Actor",
    "Decision",
    "Distribution",
    "Extension",
    "Feature",
    "InputError",
    "Policy",
    "PolicyDescription",
    "Rollout",
    "Spans",
    "Turn",
    "evaluate",
    "main",
    "register_adapter",
    "register_decoder",
    "register_extension",
    "register_objective",
    "register_reward",
    "setting",
    "train",
]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `llarp --help` and a misspelt setting should not wait for.
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'llarp' has no attribute {name!r}")
