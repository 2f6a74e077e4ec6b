"""Frozen linear layers that multiply in 8 bits, for a CPU that has instructions for it and none for bf16.

A language model's activations have a few huge coordinates, beside which rounding would lose the others. So
an orthogonal matrix R first spreads each coordinate over its block, as in QuaRot (arXiv 2404.00456):

    W x = (W R) (Rᵀ x) ≈ s_W · s_x · round(W R / s_W) round(Rᵀ x / s_x)

Each row of W and each token has a scale s of its own, which takes its largest entry to 127. No gradient
passes. Shapes: N rows, I inputs, O outputs.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

_BLOCK = 64
_LARGEST = 127


def quantise(model: nn.Module) -> None:
    """Turn all of its linear layers into `Int8Linear`, in place."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weight_OI, scale_O1 = _rounded(layer.weight.detach())
            layer.weight = nn.Parameter(weight_OI, requires_grad=False)
            layer.scale_O = nn.Parameter(scale_O1[:, 0], requires_grad=False)
            layer.__class__ = Int8Linear


class Int8Linear(nn.Linear):
    scale_O: Tensor

    def forward(self, input: Tensor) -> Tensor:
        input_NI, scale_N1 = _rounded(input.detach().reshape(-1, self.in_features))
        output_NO = torch._int_mm(input_NI, self.weight.T).float().mul_(self.scale_O).mul_(scale_N1)
        if self.bias is not None:
            output_NO += self.bias
        return output_NO.view(*input.shape[:-1], -1)


def _rounded(rows_NI: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated, in 8 bits, and with the scale of each row."""
    block = math.gcd(rows_NI.shape[1], _BLOCK)
    rotated_NI = (rows_NI.float().reshape(-1, block) @ _hadamard(block)).view_as(rows_NI)
    largest_N1 = torch.maximum(rotated_NI.amax(dim=1, keepdim=True), -rotated_NI.amin(dim=1, keepdim=True))
    scale_N1 = (largest_N1 / _LARGEST).clamp_min(torch.finfo(torch.float32).tiny)
    return rotated_NI.div_(scale_N1).round_().to(torch.int8), scale_N1


@cache
def _hadamard(side: int) -> Tensor:
    """Orthogonal, with all entries equally large. `side` is a power of two."""
    if side == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(side // 2))
