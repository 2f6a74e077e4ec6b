"""Whatever `policy=` names: what it needs to play, and what must be said of its results."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console

from language_rearrangement.errors import InputError, unknown
from language_rearrangement.storage import user_path
from llarp.evaluation.agents import Agent, PlannerAgent, RandomAgent
from llarp.settings import EvalSettings

if TYPE_CHECKING:
    from llarp.policy.policy import Policy

ZERO_SHOT = ("llm", "llm_feedback", "vlm")
NAMES = ("planner", "random", *ZERO_SHOT)
_UNSEEN_IMAGE_SIZE, _VLM_IMAGE_SIZE, _EB_IMAGE_SIZE = 16, 512, 500
_CURVE_POINTS = 40


class Entrant:
    """An agent that is known by its name."""

    def __init__(self, settings: EvalSettings) -> None:
        self._settings, self._name = settings, str(settings.policy)
        self.env, self.require_stop = settings.env, bool(settings.require_stop)
        self._is_eb = settings.protocol == "eb_habitat"
        self.limits: dict[str, Any] = {"max_steps": 30, "max_invalid": 10} if self._is_eb else {}
        self.image_size, self.sees = _UNSEEN_IMAGE_SIZE, self._name == "vlm"
        if self.sees:
            self.image_size = _EB_IMAGE_SIZE if self._is_eb else _VLM_IMAGE_SIZE
        self._has_feedback = self._name == "llm_feedback" or (self._name == "vlm" and self._is_eb)

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        if self._name == "random":
            return RandomAgent(env)
        if self.env:
            raise InputError(f"{self._name} plays Language Rearrangement only. Leave out env.")
        if self._name == "planner":
            return PlannerAgent(env)
        from llarp.baselines.zero_shot import ZeroShotAgent, make_chat

        chat, requests = make_chat(self._settings), self._settings.agent.requests
        return ZeroShotAgent(chat, env, requests, sees=self.sees, has_feedback=self._has_feedback)

    def describe(self) -> dict[str, Any]:
        """Its keys in `results.json`."""
        model = self._settings.chat_model() if self._name in ZERO_SHOT else None
        unlearned: dict[str, Any] = {"learned_from": None, "training": [], "curve": None}
        return {
            "agent": self._name,
            "privileged": self._name == "planner" or self._has_feedback,
            "model": model,
            **unlearned,
        }


class _Learned(Entrant):
    def __init__(self, settings: EvalSettings, policy: "Policy") -> None:
        super().__init__(settings)
        self._policy, self.image_size = policy, _EB_IMAGE_SIZE if self._is_eb else policy.settings.image_size
        self.sees = not policy.settings.blind
        if policy.history and not settings.episodes:
            self.env = self.env or policy.history[-1].get("env")
        self.require_stop = not self.env and ("stop", "") in policy.skills
        if settings.require_stop not in (None, self.require_stop):
            raise InputError(f"the policy was trained with require_stop={self.require_stop}. Leave it so.")

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        from llarp.evaluation.policy_agent import PolicyAgent

        agent = PolicyAgent(self._policy, env)
        if self._policy.reader:
            self._policy.reader.prepare(instructions, console)
        return agent

    def describe(self) -> dict[str, Any]:
        history = self._policy.history
        imitated = sum(run["imitation_steps"] for run in history)
        signals = {"imitation": imitated, "reward": sum(run["steps"] for run in history) - imitated}
        return super().describe() | {
            "model": self._policy.settings.language,
            "learned_from": " and ".join(signal for signal, steps in signals.items() if steps) or None,
            "training": history,
            "curve": _curve(user_path(self._name) / "metrics.jsonl"),
        }


def entrant_for(settings: EvalSettings, loaded: "Policy | None" = None) -> Entrant:
    if not (name := settings.policy):
        raise InputError(f"say what to evaluate: policy=FOLDER, or one of {', '.join(NAMES)}.")
    if loaded is None and name in NAMES:
        return Entrant(settings)
    if loaded is None and not user_path(name).exists():
        raise InputError(f"there is no folder {name!r}, and it is an {unknown('agent', name, NAMES)}")
    from llarp.policy.policy import Policy  # Slow to import.

    policy = loaded or Policy.from_pretrained(name, device=settings.device, precision=settings.precision)
    return _Learned(settings, policy)


def _curve(metrics: Path) -> list[tuple[int, float]] | None:
    """Steps, and the success of the training episodes that ended since the point before."""
    try:
        updates = [json.loads(line) for line in metrics.read_bytes().splitlines()]
        scored = [(u["steps"], u["success"], u["episodes"]) for u in updates if u["episodes"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    parts = [part.T for part in np.array_split(np.array(scored), _CURVE_POINTS) if len(part)]
    return [(int(steps[-1]), round(fmean(success, episodes), 4)) for steps, success, episodes in parts]
