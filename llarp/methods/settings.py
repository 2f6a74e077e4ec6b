"""The settings that every method has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from llarp.config import presets, schema, words
from llarp.config.schema import setting
from llarp.config.settings import DeviceSettings, WandbSettings
from llarp_base.errors import InputError, unknown

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"


@dataclass(kw_only=True)
class ExperimentSettings:
    dir: str | None = setting(None, "the run's folder; runs/METHOD-PRESET by default")
    seed: int = setting(0, "of data, weights and sampling", least=0, most=2**31)
    only: list[str] | None = setting(None, "the parts of the comparison to run; by default all")


@dataclass(kw_only=True)
class TestSettings:
    count: int = setting(50, "episodes per split", least=1, most=1_000_000)
    seed: int = setting(0, "of those: 0 is the benchmark, so tune on another", least=0)


@dataclass(kw_only=True)
class MethodSettings(DeviceSettings):
    run: ExperimentSettings = field(default_factory=ExperimentSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)


_Settings = TypeVar("_Settings", bound=MethodSettings)


def over_preset(kind: type[_Settings], method: str, given: Sequence[str]) -> _Settings:
    """The defaults are the preset `v1`, so a run's own file takes them for the keys that it lacks."""
    file, typed = words.layers(given)
    chosen = words.overlaid(file, typed)
    preset = chosen.pop("preset", "cpu")
    base = presets.read(preset, presets.presets_in(Path(__file__).parent / method / "presets"))
    settings = schema.build(kind, chosen if words.is_whole(file) else words.overlaid(base, chosen))
    settings.run.dir = settings.run.dir or words.sweep_folder() or f"runs/{method}-{words.text_of(preset)}"
    return settings


def some_of(key: str, names: Sequence[str] | None, choices: Sequence[str]) -> list[str]:
    """A list setting's names, in the order of `choices`. Null stands for all of them."""
    if names is not None and not names:
        raise InputError(f"{key} is empty. Name at least one of {', '.join(choices)}.")
    for name in names or ():
        if name not in choices:
            raise unknown(f"name in {key}", name, choices)
    return [choice for choice in choices if names is None or choice in names]
