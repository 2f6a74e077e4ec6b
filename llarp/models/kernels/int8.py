"""Frozen linear layers that multiply in 8 bits, for a CPU that has instructions for it.

A language model's activations have a few huge coordinates, beside which rounding would lose the others. So
an orthogonal matrix R first spreads each coordinate over its block, as in QuaRot (arXiv 2404.00456):

    W x = (W R) (Rᵀ x) ≈ s_W · s_x · round(W R / s_W) round(Rᵀ x / s_x)

Each row of W and each token has a scale s of its own, which takes its largest entry to 127. The gradient
passes straight through the rounding, and its product with Wᵀ is rounded in the same way.

Rounding is a compiled loop. In torch it takes several passes over memory, and nearly as long as the product.
Shapes: N rows, I inputs, O outputs.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llarp.models.kernels.frozen_product import frozen_product
from llarp.models.kernels.onednn import padded_rows
from llarp_base.compiling import compiled

Floats = NDArray[np.float32]
_BLOCK = 64
_LARGEST = 127
_SHIFT = 128
_LEAST_SCALE = 1e-30
_ALL_BUT_THE_SIGN = 0x7FFFFFFF


def quantise(model: nn.Module) -> None:
    """Turn its frozen linear layers into `Int8Linear`, in place."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            weight_OI, scale_O = _signed(layer.weight)
            layer.weight = nn.Parameter(weight_OI, requires_grad=False)
            layer.scale_O = nn.Parameter(scale_O, requires_grad=False)
            layer.__class__ = Int8Linear


class Int8Linear(nn.Linear):
    scale_O: Tensor
    _forward: "_Product | None" = None
    _backward: "_Product | None" = None

    def forward(self, input: Tensor) -> Tensor:
        output = frozen_product(self, input)
        return output if self.bias is None else output + self.bias

    def product(self, x: Tensor) -> Tensor:
        if self._forward is None:
            self._forward = _Product(self.weight.data, self.scale_O.data)
        return self._forward(x)

    def transposed_product(self, gradient: Tensor) -> Tensor:
        if self._backward is None:
            # R is its own inverse.
            weight_OI = _rotated(self.weight * self.scale_O[:, None])
            self._backward = _Product(*_signed(weight_OI.T))
        return self._backward(gradient)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forward": None, "_backward": None}


class _Product:
    """A weight in oneDNN's layout. Its fast kernel takes inputs without a sign, so they are shifted."""

    def __init__(self, weight_OI: Tensor, scale_O: Tensor) -> None:
        packed = torch.ops.onednn.qlinear_prepack(weight_OI, None)
        self._weight = packed, scale_O, torch.zeros(len(scale_O), dtype=torch.int32)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[:-1].numel()
        input_NI, scale_N = _rounded(x.reshape(rows, -1), padded_rows(rows))
        output_NO: Tensor = torch.ops.onednn.qlinear_pointwise(
            input_NI, 1.0, _SHIFT, *self._weight, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return output_NO[:rows].mul_(scale_N[:, None].to(x.dtype)).view(*x.shape[:-1], -1)


def _signed(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    shifted_OI, scale_O = _rounded(weight_OI.float(), len(weight_OI))
    return (shifted_OI ^ _SHIFT).view(torch.int8), scale_O


def _rounded(rows_NI: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """Rotated, in 8 bits and shifted, in the first of `room` rows. And the scale of each."""
    rounded_NI = torch.empty(room, rows_NI.shape[1], dtype=torch.uint8)
    scale_N = torch.empty(rows_NI.shape[0], dtype=torch.float32)
    _round(_rotated(rows_NI.detach()).float().numpy(), rounded_NI.numpy(), scale_N.numpy())
    return rounded_NI, scale_N


@compiled
def _round(rows_NI: Floats, rounded_NI: NDArray[np.uint8], scale_N: Floats) -> None:
    # Without their signs, floats are ordered as their bits are, and a maximum of integers is vectorised.
    bits_NI = rows_NI.view(np.int32)
    rows, inputs = rows_NI.shape
    for n in range(rows):
        largest = np.int32(0)
        for i in range(inputs):
            largest = max(largest, np.int32(bits_NI[n, i] & _ALL_BUT_THE_SIGN))
        scale_N[n] = np.int32(largest).view(np.float32) / _LARGEST + _LEAST_SCALE
        inverse = np.float32(1) / scale_N[n]
        for i in range(inputs):
            rounded_NI[n, i] = np.int32(np.rint(rows_NI[n, i] * inverse)) + np.int32(_SHIFT)


def _rotated(rows_NI: Tensor) -> Tensor:
    block = math.gcd(rows_NI.shape[1], _BLOCK)
    return (rows_NI.reshape(-1, block) @ _hadamard(block, rows_NI.dtype)).view(rows_NI.shape)


@cache
def _hadamard(side: int, dtype: torch.dtype) -> Tensor:
    """Orthogonal and symmetric, with all entries equally large. `side` is a power of two."""
    if side == 1:
        return torch.ones(1, 1, dtype=dtype)
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.kron(pair, _hadamard(side // 2, torch.float32)).to(dtype)
