"""Which device and precision the models run in, and transfers that do not stall a GPU."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llarp_base.errors import InputError

_WORTH_A_THREAD = 4 << 20


def choose_device(name: str) -> torch.device:
    """`cuda` alone means this rank's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK') or 0}"
    if not re.fullmatch(r"cpu|cuda:\d{1,2}", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    device = torch.device(name)
    # A driver that is too old still counts its cards.
    count = torch.cuda.device_count() if device.type == "cuda" and torch.cuda.is_available() else 0
    if device.type == "cuda" and device.index >= count:
        fix = "Choose another device" if count else f"If there is one, {why_no_gpu()}"
        raise InputError(f"there is no {name}: torch sees {count} GPUs. {fix}, or give device=cpu.")
    return device


def why_no_gpu() -> str:
    return "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"


def announcement(device: torch.device, precision: str) -> str:
    return "Running on {device}, in {precision}.".format_map(described(device, precision))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """For the frozen models. Most CPUs are several times slower in bf16."""
    if precision == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if native else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]


def choose_reading_dtype(precision: str, device: torch.device) -> torch.dtype:
    """For a model that no gradient passes through. A CPU with its own bf16 instructions doubles its speed."""
    native = precision == "auto" and device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else choose_dtype(precision, device)


def precision_of(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def described(device: torch.device, precision: str) -> dict[str, str]:
    """For a record of results, which differ a little from one device or precision to another."""
    cpu = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"device": f"{device.type} ({name})", "precision": precision}


def cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def cpu_has_int8() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni"))


def fused_attention(device: torch.device) -> AbstractContextManager[object]:
    """On Hopper torch prefers cuDNN, which builds a plan for every new shape, and ours seldom repeat."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return nullcontext() if device.type == "cpu" else sdpa_kernel(kernels)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory the host need not wait for the GPU's queue to drain."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def start_to_device(
    frames: NDArray[np.uint8], rows: Sequence[int], device: torch.device
) -> Callable[[], Tensor]:
    """The function returned gives `frames[rows]` there. Meanwhile another thread gathers a large batch."""
    staged = torch.empty(len(rows), *frames.shape[1:], dtype=torch.uint8, pin_memory=device.type == "cuda")
    # In the default mode, NumPy would go through a buffer.
    gather: Callable[[], object] = partial(np.take, frames, rows, axis=0, out=staged.numpy(), mode="clip")
    if staged.nbytes > _WORTH_A_THREAD:
        gather = _gatherer(os.getpid()).submit(gather).result

    def sent() -> Tensor:
        gather()
        return staged.to(device, non_blocking=True)

    return sent


@cache
def _gatherer(_process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(1)


def start_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The function returned waits for that copy, and for nothing queued later.

    It is the one way in which training reads from the device.
    """
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def arrival() -> Tensor:
        if copied:
            # Another thread would otherwise take memory on the first card.
            with torch.cuda.device(tensor.device):
                copied.synchronize()
        return copy

    return arrival


def to_host(tensor: Tensor) -> Any:
    """`tensor.tolist()`."""
    return start_to_host(tensor.detach())().tolist()
