"""What is kept of an environment's `info`. No policy sees it."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

SUCCESS = "success", "is_success"
_MOST_LOGGED = 64
_LONGEST = 256
"""Of a text or an array that is recorded. A longer one, such as a map, would swamp the records."""
_DEPTH = 8
"""A dictionary may hold itself."""


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """For the metrics."""
    found = (
        (str(key), float(x))
        for key, x in info.items()
        if isinstance(x, int | float | np.integer | np.floating) and math.isfinite(x) and key not in SUCCESS
    )
    return dict(islice(found, _MOST_LOGGED))


def recorded(value: Any, depth: int = _DEPTH) -> Any:
    """As JSON values, for a record. What cannot be kept is None, and a dictionary leaves it out."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist() if math.prod(getattr(value, "shape", ())) <= _LONGEST else None
    if isinstance(value, Mapping) and depth:
        kept = {str(key): recorded(inner, depth - 1) for key, inner in value.items()}
        return {key: inner for key, inner in kept.items() if inner is not None}
    if isinstance(value, list | tuple) and depth and len(value) <= _LONGEST:
        return [recorded(inner, depth - 1) for inner in value]
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST)
    return value if is_plain else None
