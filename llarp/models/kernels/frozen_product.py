"""Autograd for a frozen linear layer with kernels of its own. The gradient of W x is Wᵀ g."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Kernels(Protocol):
    def product(self, x: Tensor) -> Tensor: ...

    def transposed_product(self, gradient: Tensor) -> Tensor: ...


def frozen_product(layer: Kernels, x: Tensor) -> Tensor:
    output: Tensor = _Product.apply(x, layer) if x.requires_grad else layer.product(x)
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Kernels) -> Any:
        ctx.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.layer.transposed_product(gradient), None
