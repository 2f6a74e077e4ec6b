"""What the evaluator must know of an agent: what it needs to play, and what must be said of its results."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from rich.console import Console

from llarp.config.settings import EvalSettings
from llarp.evaluation.agents import Agent

UNSEEN_IMAGE_SIZE = 16
_EB_IMAGE_SIZE = 500
_Settings = TypeVar("_Settings", bound=EvalSettings)


def drawn_size(image_size: int, protocol: str) -> int:
    """Of the frames that are drawn for an agent."""
    return _EB_IMAGE_SIZE if protocol == "eb_habitat" else image_size


class AgentSpec(ABC):
    def __init__(self, settings: EvalSettings, image_size: int | None = None) -> None:
        """An agent with no `image_size` does not look, so no frames are drawn for it."""
        self.name = str(settings.policy)
        self.env = settings.env
        self.require_stop = bool(settings.require_stop)
        self.env_kwargs = settings.env_kwargs
        self.measure = settings.measure
        is_eb = settings.protocol == "eb_habitat"
        self.limits: dict[str, Any] = {"max_steps": 30, "max_invalid": 10} if is_eb else {}
        self.sees = image_size is not None
        self.image_size = (
            UNSEEN_IMAGE_SIZE if image_size is None else drawn_size(image_size, settings.protocol)
        )
        self.frame_size = self.image_size if self.sees else None
        """Of the frames that reach it."""
        self.is_blind = False
        """It gets black ones."""

    def completing(self, settings: _Settings) -> _Settings:
        """With what a policy brings from its training."""
        return dataclasses.replace(
            settings,
            env=self.env,
            env_kwargs=self.env_kwargs,
            require_stop=self.require_stop,
            measure=self.measure,
        )

    def finish(self) -> None:  # noqa: B027
        """Called once its results are safe on the disk."""

    @abstractmethod
    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent: ...

    def describe(self, measure: str) -> dict[str, Any]:
        """Its keys in `results.json`, for an evaluation that is scored by `measure`."""
        return {
            "agent": self.name,
            "privileged": False,
            "model": None,
            "learned_from": None,
            "training": [],
            "curve": None,
            "settings": {},
            "device": None,
            "precision": None,
        }
