"""Frozen layers on the CPU, with their weights laid out once for oneDNN's kernels.

Stock layers rearrange their weights at every call, which is most of the cost of a small batch.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from llarp.common.devices import cpu_has_bf16
from llarp.models.kernels.frozen_product import frozen_product

_LEAST_WEIGHTS = 1 << 14


def prepack(model: nn.Module) -> None:
    """Swap the kernels of `model`'s frozen layers. Off the CPU they stay the stock ones."""
    if packs(torch.float32):
        for layer in model.modules():
            if type(layer) in (nn.Linear, _WideningLinear) and _is_large(layer):
                layer.__class__ = _Linear
            elif (
                type(layer) is nn.Conv2d
                and layer.padding_mode == "zeros"
                and isinstance(layer.padding, tuple)
            ):
                layer.__class__ = _Convolution


def packs(dtype: torch.dtype) -> bool:
    """Whether this CPU has such kernels."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return torch.backends.mkldnn.is_available() and has_avx and dtype in _dtypes()


def padded_rows(rows: int) -> int:
    """Each number of rows has its own kernel, which is slow to compile. So there are 16 to an octave."""
    return rows + -rows % max(1 << rows.bit_length() >> 5, 8 if rows > 8 else 1)


def _is_large(layer: Any) -> bool:
    """For a small one, compiling a kernel for each batch size costs more than it saves."""
    return bool(layer.weight.numel() >= _LEAST_WEIGHTS)


def use_stock_kernels(model: nn.Module) -> None:
    """Undo `prepack`."""
    for layer in model.modules():
        if type(layer) in (_Linear, _Convolution):
            layer.__class__ = type(layer).__bases__[-1]


def store_in_bf16(model: nn.Module) -> None:
    """Halve the frozen linear weights that bf16 holds exactly. Products keep their input's precision."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and type(layer) in (nn.Linear, _Linear):
            weight = layer.weight
            if not weight.requires_grad and torch.equal(narrow := weight.bfloat16(), weight):
                weight.data = narrow
                layer.__class__ = _Linear if type(layer) is _Linear else _WideningLinear


@cache
def _dtypes() -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.bfloat16) if cpu_has_bf16() else (torch.float32,)


class _Packed:
    """Copies of a layer's weight in oneDNN's layout, made on first use and never saved or copied."""

    weight: Tensor
    forward_weight: Tensor | None = None
    backward_weight: Tensor | None = None

    def applies_to(self, x: Tensor) -> bool:
        frozen = not self.weight.requires_grad
        return frozen and x.is_cpu and not torch.compiler.is_compiling() and x.dtype in _dtypes()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"forward_weight": None, "backward_weight": None}


class _WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight.to(input.dtype), self.bias)


class _Linear(_Packed, _WideningLinear):
    def forward(self, input: Tensor) -> Tensor:
        if not self.applies_to(input):
            return super().forward(input)
        return frozen_product(self, input)

    def product(self, x: Tensor) -> Any:
        if self.forward_weight is None:
            self.forward_weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach().to(x.dtype))
        return _product(x, self.forward_weight, self.bias)

    def transposed_product(self, gradient: Tensor) -> Any:
        if self.backward_weight is None:
            transposed = self.weight.T.to(gradient.dtype).contiguous()
            self.backward_weight = torch.ops.mkldnn._reorder_linear_weight(transposed)
        return _product(gradient, self.backward_weight, None)


def _product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    rows = len(x)
    if x.ndim == 2 and (more := padded_rows(rows) - rows):
        x = nn.functional.pad(x, (0, 0, 0, more))
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return output[:rows] if x.ndim == 2 else output


class _Convolution(_Packed, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.applies_to(input) or input.requires_grad:
            return super().forward(input)
        layout = self.padding, self.stride, self.dilation, self.groups
        if self.forward_weight is None:
            typical = [16, *input.shape[1:]]
            self.forward_weight = torch.ops.mkldnn._reorder_convolution_weight(
                self.weight.detach(), *layout, typical
            )
        output: Tensor = torch.ops.mkldnn._convolution_pointwise(
            input, self.forward_weight, self.bias, *layout, "none", [], ""
        )
        return output
