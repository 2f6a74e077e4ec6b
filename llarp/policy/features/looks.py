"""Where a feature looked, for the report. Shapes: N steps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_LEAST_SHOWN = 0.5


def looks(patch_N: Tensor, sureness_N: Tensor, side: int, wanted: Sequence[str]) -> list[dict[str, Any]]:
    """Each step's remark: a patch's column and row among `side`, and what was looked for."""
    return [
        {"looked": {"column": patch % side, "row": patch // side, "side": side, "for": what}}
        if sureness > _LEAST_SHOWN
        else {}
        for patch, sureness, what in zip(patch_N.tolist(), sureness_N.tolist(), wanted, strict=True)
    ]
