"""The adapters' settings. Reading them needs no torch."""

from dataclasses import dataclass, field
from typing import Any

from llarp.config.schema import MOST_SIZE, setting


@dataclass(kw_only=True)
class ResamplerSettings:
    most_width: int = setting(512, "its width is policy.adapter_width, up to this", least=1, most=MOST_SIZE)
    layers: int = setting(2, "of attention over the patches", least=1, most=1024)
    most_heads: int = setting(8, "it takes the greatest divisor of this and its width", least=1, most=1024)


@dataclass(kw_only=True)
class AdapterSettings:
    adapter: str = setting(
        "auto",
        "mlp, resampler, none, or MODULE:NAME; auto is a VLM's connector with policy.vision=own, else a "
        "resampler for several tokens a frame, else mlp",
    )
    adapter_settings: dict[str, Any] | None = setting(
        None, "a plug-in adapter's own, by name, as with env_kwargs"
    )
    adapter_width: int = setting(256, "hidden width of the adapter", least=1, most=MOST_SIZE)
    tokens_per_frame: int = setting(
        1, "tokens that the language model gets for each step", least=1, most=1024
    )
    start_word: str | None = setting(
        None, "a step's tokens start as this word, so that the model first reads plain text", is_prose=True
    )
    normalise_vector: bool = setting(
        True, "standardise an observation's numbers by their mean and deviation in training"
    )
    grid: int = setting(4, "the MLP pools patches into this many cells a side", least=1, most=64)
    cell_width: int = setting(16, "features that it keeps of each cell", least=1, most=MOST_SIZE)
    resampler: ResamplerSettings = field(default_factory=ResamplerSettings)
