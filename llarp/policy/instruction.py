"""What is kept of an instruction once it has been prefilled.

Shapes: B instructions, N tokens of them all, T of one, D model width, L layers, 2 for keys and values,
H heads, E head width.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device


@dataclass(eq=False)
class Instruction:
    past_TL2HE: Tensor
    """Keys and values. The instruction comes first, so in a frozen model nothing trained has a say."""
    hidden_TD: Tensor
    pooled_D: Tensor
    by_token: dict[str, Tensor]
    """What extensions say of each token."""
    batch: tuple[str, ...] = ()
    """The texts that it was prefilled with. Its last bits depend on them, so an exact resume repeats that."""
    entry_D: Tensor | None = None
    """With late entry: its last token's residual stream, at the layer where steps enter."""
    read_on: dict[str, Tensor] = field(default_factory=dict)
    """What the features' `prefill` gave."""

    @property
    def nbytes(self) -> int:
        parts = (
            self.past_TL2HE,
            self.hidden_TD,
            self.pooled_D,
            self.entry_D,
            *self.read_on.values(),
            *self.by_token.values(),
        )
        return sum(part.nbytes for part in parts if part is not None)


def split(columns: Mapping[str, Tensor], lengths: list[int], batch: tuple[str, ...]) -> list[Instruction]:
    """`columns` have a row for each token: `past`, `hidden`, and then what extensions say."""
    # Copies, so that one cached instruction does not keep its whole batch alive.
    own = {name: torch.ops.aten.split_with_sizes_copy(column, lengths) for name, column in columns.items()}
    share_BN = np.repeat(np.diag(1 / np.array(lengths, np.float32)), lengths, axis=1)
    pooled = torch.ops.aten.unbind_copy(
        to_device(share_BN, columns["hidden"].device) @ columns["hidden"].float()
    )
    names = list(own)[2:]
    return [
        Instruction(past, hidden, mean, dict(zip(names, described, strict=True)), batch)
        for mean, past, hidden, *described in zip(pooled, *own.values(), strict=True)
    ]
