"""Instruments that watch a trainer from outside: time by phase, arithmetic done, and memory."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from llarp.models.kernels.int8 import quantise
from llarp.models.kernels.onednn import prepack
from llarp.policy.policy import Policy
from llarp.training.metrics import resident_mb
from llarp_base.errors import InputError


class Stopwatch:
    """Adds up spans of time by name. A GPU's spans are timed by its own events, so no one waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started: dict[str, Any] = {}
        self._spans: list[tuple[str, Any, Any]] = []

    def start(self, name: str) -> None:
        self._started[name] = self._now()

    def stop(self, name: str) -> None:
        if name in self._started:
            self._spans.append((name, self._started.pop(name), self._now()))

    def take(self) -> dict[str, float]:
        """The seconds since the last call, by name."""
        if self._on_gpu:
            torch.cuda.synchronize()
        totals: dict[str, float] = {}
        for name, start, end in self._spans:
            totals[name] = totals.get(name, 0) + (
                start.elapsed_time(end) / 1000 if self._on_gpu else end - start
            )
        self._spans.clear()
        return totals

    def _now(self) -> Any:
        return (
            torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            if self._on_gpu
            else time.perf_counter()
        )


class PolicyProbe:
    """Times the two backbones, forwards and backwards, and counts their work.

    A compiled decoding step hides from it, and counts as other time.
    """

    def __init__(self, policy: Policy) -> None:
        self.watch = Stopwatch(policy.device)
        self.counts: Counter[str] = Counter()
        self._is_inside = False
        model = policy.language.model
        if not all(hasattr(model, part) for part in ("layers", "rotary_emb", "norm")):
            raise InputError(f"the benchmark cannot time a {model.config.model_type} model's layers.")
        for module in model.layers.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(self._count_product)
        model.rotary_emb.register_forward_pre_hook(self._entering_language)
        model.norm.register_forward_hook(self._leaving_language)
        policy.vision.register_forward_pre_hook(lambda *_: self.watch.start("vision"))
        policy.vision.register_forward_hook(self._leaving_vision)

    def _entering_language(self, _module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        # With late entry, early and late layers are two calls, and only the second reaches the norm.
        if not self._is_inside:
            self.watch.start("language")
        self._is_inside = True
        self.counts["tokens"] += inputs[0].shape[:-1].numel() * (1 + inputs[0].requires_grad)
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: self.watch.stop("language"))

    def _leaving_language(self, _module: nn.Module, _inputs: object, hidden: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        self.watch.stop("language")
        self._is_inside = False
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.watch.start("language"))

    def _count_product(self, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """The backward pass through a frozen weight costs the same again."""
        if not torch.compiler.is_compiling():
            self.counts["flops"] += 2 * output.numel() * layer.in_features * (1 + inputs[0].requires_grad)

    def _leaving_vision(self, _module: nn.Module, _inputs: object, features: Tensor) -> None:
        self.watch.stop("vision")
        self.counts["frames"] += len(features)


@torch.no_grad()
def matrix_product_rates(device: torch.device, dtype: torch.dtype, int8: bool = False) -> dict[str, float]:
    """FLOP/s of a large product by torch's stock kernel, and by the best of that and ours."""
    size, repeats = (8192, 20) if device.type == "cuda" else (1536, 10)
    layer = nn.Linear(size, size, bias=False, device=device, dtype=dtype).requires_grad_(False)
    x = torch.randn(size, size, device=device, dtype=dtype)
    watch = Stopwatch(device)
    for kernel in ("stock", "ours"):
        layer(x)
        watch.start(kernel)
        for _ in range(repeats):
            layer(x)
        watch.stop(kernel)
        (quantise if int8 else prepack)(layer)
    rates = {kernel: 2 * size**3 * repeats / seconds for kernel, seconds in watch.take().items()}
    return {"stock": rates["stock"], "best": max(rates.values())}


@contextmanager
def peak_memory(device: torch.device, peaks_mb: list[int]) -> Iterator[None]:
    """Appends the most memory in use meanwhile: a GPU's, or else the process's, sampled every 50 ms."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield
        peaks_mb.append(torch.cuda.max_memory_allocated() >> 20)
        return
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            peaks_mb.append(resident_mb())

    peaks_mb.append(resident_mb())
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        done.set()
