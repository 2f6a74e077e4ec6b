"""An environment as a stack of wrappers."""

from collections.abc import Sequence
from typing import Any

import gymnasium


def layers(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """The wrappers from the outermost, and then the environment. An index into them is a depth."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def declaring_depth(stack: Sequence[gymnasium.Env[Any, Any]], key: str) -> int:
    """Of the layer that an entry of the metadata comes from. Those above it only hand it on."""
    entry = stack[0].metadata.get(key)
    return max(depth for depth, layer in enumerate(stack) if repr(layer.metadata.get(key)) == repr(entry))
