"""Frozen linear layers that multiply in 8 bits, for a CPU that has instructions for it.

A language model's activations have a few huge coordinates, beside which rounding would lose the others. So
an orthogonal matrix R first spreads each coordinate over its block, as in QuaRot (arXiv 2404.00456):

    W x = (W R) (Rᵀ x) ≈ s_W · s_x · round(W R / s_W) round(Rᵀ x / s_x)

Each row of W and each token has a scale s of its own, which takes its largest entry to 127. The gradient
passes straight through the rounding, and its product with Wᵀ is rounded in the same way.

Rounding and scaling are compiled loops. In torch they take several passes over memory, and together nearly as
long as the product. Shapes: N rows, I inputs, O outputs.
"""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llarp.models.kernels.frozen_product import frozen_product
from llarp_base.compiling import compiled

Floats = NDArray[np.float32]
_BLOCK = 64
_LARGEST = 127
_LEAST_SCALE = 1e-30
_ALL_BUT_THE_SIGN = 0x7FFFFFFF


def quantise(model: nn.Module) -> None:
    """Turn its frozen linear layers into `Int8Linear`, in place."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            weight_OI, scale_O = _rounded(layer.weight)
            layer.weight = nn.Parameter(weight_OI, requires_grad=False)
            layer.scale_O = nn.Parameter(scale_O, requires_grad=False)
            layer.__class__ = Int8Linear


class Int8Linear(nn.Linear):
    scale_O: Tensor
    _transposed: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        output = frozen_product(self, input)
        return output if self.bias is None else output + self.bias

    def product(self, x: Tensor) -> Tensor:
        return _product(x, self.weight, self.scale_O)

    def transposed_product(self, gradient: Tensor) -> Tensor:
        if self._transposed is None:
            # R is its own inverse.
            weight_OI = _rotated(self.weight * self.scale_O[:, None])
            self._transposed = _rounded(weight_OI.T)
        return _product(gradient, *self._transposed)


def _product(x: Tensor, weight_OI: Tensor, scale_O: Tensor) -> Tensor:
    input_NI, scale_N = _rounded(x.reshape(-1, x.shape[-1]))
    sums_NO = torch._int_mm(input_NI, weight_OI.T)
    _scale_in_place(sums_NO.numpy(), scale_N.numpy(), scale_O.numpy())
    return sums_NO.view(torch.float32).view(*x.shape[:-1], -1)


def _rounded(rows_NI: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated and in 8 bits, and the scale of each row."""
    rounded_NI = torch.empty(rows_NI.shape, dtype=torch.int8)
    scale_N = torch.empty(rows_NI.shape[0], dtype=torch.float32)
    _round(_rotated(rows_NI.detach()).numpy(), rounded_NI.numpy(), scale_N.numpy())
    return rounded_NI, scale_N


@compiled
def _round(rows_NI: Floats, rounded_NI: NDArray[np.int8], scale_N: Floats) -> None:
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
            rounded_NI[n, i] = np.int32(np.rint(rows_NI[n, i] * inverse))


@compiled
def _scale_in_place(sums_NO: NDArray[np.int32], scale_N: Floats, scale_O: Floats) -> None:
    """Each integer gives way to the bits of a float."""
    rows, outputs = sums_NO.shape
    for n in range(rows):
        scale = scale_N[n]
        for o in range(outputs):
            sums_NO[n, o] = np.float32(np.float32(sums_NO[n, o]) * scale_O[o] * scale).view(np.int32)


def _rotated(rows_NI: Tensor) -> Tensor:
    block = math.gcd(rows_NI.shape[1], _BLOCK)
    return (rows_NI.float().reshape(-1, block) @ _hadamard(block)).view(rows_NI.shape)


@cache
def _hadamard(side: int) -> Tensor:
    """Orthogonal and symmetric, with all entries equally large. `side` is a power of two."""
    if side == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(side // 2))
