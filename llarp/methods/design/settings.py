"""The settings of `llarp design`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llarp.config.schema import setting
from llarp.config.settings import ChatSettings
from llarp.methods.settings import MethodSettings, over_preset

PARTS = "feedback", "no_feedback", "own_reward"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(kw_only=True)
class DesignerSettings(ChatSettings):
    reply_tokens: int = setting(
        0, "most tokens in one reply; 0 is 4096, or 256 for a local model that does not reason", least=0
    )
    timeout: float = setting(300.0, "seconds to wait for the endpoint", least=0.01, most=1e6)
    temperature: float = setting(1.0, "at which proposals are sampled", least=0.01, most=2)
    starts: list[str] | None = setting(
        None, "texts that begin a local model's replies in turn, such as 'reward =', to keep it to the form"
    )


@dataclass(kw_only=True)
class DesignSettings(MethodSettings):
    env: str | None = setting(None, "the task's Gymnasium id")
    env_kwargs: dict[str, Any] | None = setting(None, "its keyword arguments; also env_kwargs.NAME=VALUE")
    description: str | None = setting(None, "of the task and its numbers, for the model", is_prose=True)
    names: list[str] | None = setting(None, "of the numbers in its vector; by default x0, x1 and so on")
    rounds: int = setting(3, "of proposing and training", least=1, most=100)
    proposals: int = setting(4, "in each round", least=1, most=100)
    episodes: int = setting(20, "that score each trained policy", least=1, most=100_000)
    seeds: int = setting(3, "fresh ones, on which each winner is trained again", least=1, most=100)
    train: dict[str, Any] | None = setting(None, "settings of `llarp train`, as in train.ppo.gamma=0.95")
    agent: DesignerSettings = field(default_factory=DesignerSettings)


def parse(words: Sequence[str]) -> DesignSettings:
    return over_preset(DesignSettings, "design", words)
