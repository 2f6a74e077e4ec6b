"""`compile=true`: a step of all rows, from the frames to the decision, as one CUDA graph.

A graph needs fixed shapes, so attention reads the cache's whole room, and no frame is left out as a repeat.
Shapes: B rows, S tokens of a step, D model width.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import fused_attention
from llarp.models.attention import Attention, KVCache
from llarp.policy.decoders.base import Decision
from llarp.policy.extension import overrides
from llarp.policy.language import Language
from llarp.policy.model import LLaRP
from llarp.policy.sequence import Sequence
from llarp.policy.spans import Spans


class StepGraph:
    def __init__(self, policy: LLaRP, cache: KVCache) -> None:
        self._policy = policy
        self._cache = cache
        is_observed = any(overrides(extension, "observe") for extension in policy.extensions.values())
        self.encodes = policy.vision.encodes_every_frame and not is_observed
        """Otherwise the encoder runs before the graph, since `observe` hooks read its features."""
        self._compiled = compiled(_step)

    def __call__(self, spans: Spans, frames_BHW3: Tensor | None) -> Decision:
        """`spans` has each row's latest step. If the graph `encodes`, they get their features here."""
        policy = self._policy
        cache = self._cache
        rows = range(len(spans))
        counts = [policy.layout.soft_tokens] * len(rows)
        if (needed := int(cache.lengths.max()) + counts[0]) > cache.room:
            # Each size is compiled anew, and torch allows only eight. So it grows fourfold.
            cache.reserve(max(needed, 4 * cache.room))
        for layer in cache.layers_2BHTE.values():
            torch._dynamo.mark_static_address(layer)
        attention = policy.language.backbone.attention(cache, rows, counts, writes=True, fixed_shapes=True)
        cache.lengths += counts[0]
        with fused_attention(policy.device):
            sequence = _NewestSteps(spans, policy, attention, cache.first_layer)
            decision, features = self._compiled(policy, sequence, spans, frames_BHW3)
        if features is not None:
            spans.steps.write({"features": features})
        # The graph's next run overwrites what it gave, and a rollout keeps the values.
        return Decision(decision.distribution, decision.values_N.clone(), **decision.extras)


def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """A plug-in that reads more than tensors only breaks the graph into several."""
    return torch.compile(step, mode="reduce-overhead", dynamic=False)


def _step(
    policy: LLaRP, sequence: Sequence, spans: Spans, frames_BHW3: Tensor | None
) -> tuple[Decision, Tensor | None]:
    features = None if frames_BHW3 is None else policy.vision.features(frames_BHW3)
    if features is not None:
        spans.steps["features"] = features
    return policy.decide(sequence, spans), features


class _NewestSteps(Sequence):
    """One step of each row. All that takes NumPy is done as it is made, outside the graph."""

    def __init__(self, spans: Spans, policy: LLaRP, attention: Attention, first_layer: int) -> None:
        self.steps = spans.steps
        self._spans = spans
        self._span_C = np.arange(len(spans))
        self._stream_BD = super().prompt_stream() if policy.language.is_late else torch.empty(0)
        self._attention = attention
        self._layers = range(first_layer, policy.language.backbone.depth)

    def decided(self, by_step: Tensor) -> Tensor:
        return by_step

    def prompt_stream(self) -> Tensor:
        return self._stream_BD

    def read(self, language: Language, soft_CSD: Tensor) -> Tensor:
        hidden_TD = language.backbone.run(soft_CSD.flatten(0, 1), self._attention, self._layers)
        return hidden_TD.view_as(soft_CSD)[:, -1]
