"""Frozen linear layers that multiply in 8 bits, for a CPU that has instructions for it.

A language model's activations have a few huge coordinates, beside which rounding would lose the others. So
an orthogonal matrix R first spreads each coordinate over its block, as in QuaRot (arXiv 2404.00456):

    W x = (W R) (Rᵀ x) ≈ s_W · s_x · round(W R / s_W) round(Rᵀ x / s_x)

Each row of W and each token has a scale s of its own, which takes its largest entry to 127. The gradient
passes straight through the rounding, and its product with Wᵀ is rounded in the same way.
Shapes: N rows, I inputs, O outputs.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from language_rearrangement.compiling import compiled

_BLOCK = 64
_LARGEST = 127
_LEAST_SCALE = 1e-30
_ZERO = 128
"""The processor multiplies unsigned inputs by signed weights."""


def _hadamard(side: int) -> Tensor:
    """Orthogonal and symmetric, with all entries equally large. `side` is a power of two."""
    if side == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(side // 2))


_HADAMARD = {1 << power: _hadamard(1 << power) for power in range(_BLOCK.bit_length())}


def quantise(model: nn.Module) -> None:
    """Turn its frozen linear layers into `Int8Linear`, in place."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            weight_OI, scale_O = _rounded_weight(layer.weight)
            layer.weight = nn.Parameter(weight_OI, requires_grad=False)
            layer.scale_O = nn.Parameter(scale_O, requires_grad=False)
            layer.__class__ = Int8Linear


class _Kernel:
    """A rounded weight, in oneDNN's layout."""

    def __init__(self, weight_OI: Tensor, scale_O: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(weight_OI, None), scale_O, torch.zeros(1).long()

    def __call__(self, x: Tensor) -> Tensor:
        input_NI, scale_N = _rounded(x.reshape(-1, x.shape[-1]))
        output_NO: Tensor = torch.ops.onednn.qlinear_pointwise(
            input_NI, 1.0, _ZERO, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return output_NO.mul_(scale_N[:, None]).view(*x.shape[:-1], -1)


class Int8Linear(nn.Linear):
    scale_O: Tensor
    # Both are made on first use, and never saved or copied.
    _kernel: _Kernel | None = None
    _transposed: _Kernel | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.compiler.is_compiling():
            return nn.functional.linear(input, self._widened(), self.bias)
        output: Tensor = _Product.apply(input, self) if input.requires_grad else self.product(input)
        return output if self.bias is None else output + self.bias

    def product(self, x: Tensor) -> Tensor:
        if self._kernel is None:
            self._kernel = _Kernel(self.weight.detach(), self.scale_O.detach())
        return self._kernel(x)

    def transposed_product(self, gradient: Tensor) -> Tensor:
        if self._transposed is None:
            self._transposed = _Kernel(*_rounded_weight(self._widened().T))
        return self._transposed(gradient)

    def _widened(self) -> Tensor:
        """W again, since R is its own inverse."""
        return _rotated(self.weight * self.scale_O[:, None])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernel": None, "_transposed": None}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Int8Linear) -> Any:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layer.transposed_product(gradient), None


def _rounded_weight(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    unsigned_OI, scale_O = _rounded(weight_OI)
    return (unsigned_OI - _ZERO).view(torch.int8), scale_O


def _rounded(rows_NI: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated and in unsigned bytes, and the scale of each row."""
    rounded_NI = torch.empty(rows_NI.shape, dtype=torch.uint8)
    scale_N = torch.empty(len(rows_NI))
    _round(_rotated(rows_NI.detach()).numpy(), rounded_NI.numpy(), scale_N.numpy())
    return rounded_NI, scale_N


@compiled
def _round(rows_NI: NDArray[np.float32], rounded_NI: NDArray[np.uint8], scale_N: NDArray[np.float32]) -> None:
    """In torch this takes five passes over memory, and half as long as the product."""
    # Without their signs, floats are ordered as their bits are, and integers' maximum is vectorised.
    bits_NI = rows_NI.view(np.int32)
    rows, inputs = rows_NI.shape
    for n in range(rows):
        largest = np.int32(0)
        for i in range(inputs):
            largest = max(largest, np.int32(bits_NI[n, i] & 0x7FFFFFFF))
        scale_N[n] = np.int32(largest).view(np.float32) / _LARGEST + _LEAST_SCALE
        inverse = np.float32(1) / scale_N[n]
        for i in range(inputs):
            rounded_NI[n, i] = np.int32(np.rint(rows_NI[n, i] * inverse)) + _ZERO


def _rotated(rows_NI: Tensor) -> Tensor:
    block = math.gcd(rows_NI.shape[1], _BLOCK)
    return (rows_NI.float().reshape(-1, block) @ _HADAMARD[block].to(rows_NI.device)).view(rows_NI.shape)
