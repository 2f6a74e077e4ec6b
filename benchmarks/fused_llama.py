"""Times LLaMA's fast path against its stock layers, in turns: fused_llama.py [MODEL] [DEVICE] [PRECISION]."""

import sys
import time
from statistics import quantiles

import torch

from llarp.common.devices import choose_dtype
from llarp.models.attention import KVCache
from llarp.models.backbone import Backbone
from llarp.models.kernels.onednn import prepack
from llarp.models.loading import load_language_model

ROWS = 24
INSTRUCTION = 16
STEPS = 8
LAYERS = 6
TURNS = 41


def seconds(backbone: Backbone) -> tuple[float, float]:
    """To decode an episode's steps in every row, and for a forward and backward pass over them."""
    words, steps = (backbone.embed([1] * (ROWS * count)).float() for count in (INSTRUCTION, STEPS))
    with torch.no_grad():
        pasts = backbone.prefill(words, [INSTRUCTION] * ROWS).past_NL2HE.split(INSTRUCTION)
    cache = KVCache.of(pasts)
    began = time.perf_counter()
    for tokens in steps.view(STEPS, ROWS, 1, -1):
        backbone.decode(cache, range(ROWS), tokens).cpu()
    decoded = time.perf_counter()
    hidden = backbone.forward(steps.requires_grad_(), [STEPS] * ROWS, KVCache.of(pasts))
    torch.autograd.grad(hidden.sum(), steps)[0].cpu()
    return decoded - began, time.perf_counter() - decoded


def main(name: str = "HuggingFaceTB/SmolLM2-135M", device: str = "cpu", precision: str = "bf16") -> None:
    dtype = choose_dtype(precision, torch.device(device))
    model = load_language_model(name, LAYERS, dtype)[0].requires_grad_(False).to(device)
    prepack(model)
    stock = Backbone(model, fused=False)
    fused = Backbone(model)
    turns = [(seconds(stock), seconds(fused)) for _ in range(1 + TURNS)][1:]
    for index, phase in enumerate(("decoding", "learning")):
        low, median, high = quantiles([slow[index] / fast[index] for slow, fast in turns])
        print(f"{phase}: {median:.2f} times as fast (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
