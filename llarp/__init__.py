"""Train language models as embodied policies."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llarp.cli import main
    from llarp.policy.actor import Actor
    from llarp.policy.heads import Decision, register_head
    from llarp.policy.policy import Policy

__all__ = ["Actor", "Decision", "Policy", "main", "register_head"]
_MODULES = dict(
    zip(__all__, ("policy.actor", "policy.heads", "policy.policy", "cli", "policy.heads"), strict=True)
)


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `llarp --help` and a misspelt setting should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'llarp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"llarp.{_MODULES[name]}"), name)
