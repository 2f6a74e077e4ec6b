"""The agent spec for whatever `policy=` names, or `llarp.evaluate` is given."""

import dataclasses
import pkgutil
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from language_rearrangement import text
from llarp.common.importing import look_in_working_folder
from llarp.common.ranks import Ranks
from llarp.config.settings import EvalSettings
from llarp.envs.actions import checked_action
from llarp.envs.protocol import Action, Expert, Normalising, interface_of
from llarp.evaluation import curve, stored_env
from llarp.evaluation.agents import Agent, PlannerAgent, RandomAgent, Turn, is_the_benchmarks, names_on_offer
from llarp.evaluation.chat.journal import Journal
from llarp.evaluation.chat.prompts import Prompt
from llarp.evaluation.chat.zero_shot import Feedback, ZeroShotAgent, make_chat
from llarp.evaluation.spec import AgentSpec
from llarp.evaluation.training_run import run_around
from llarp.storage import hub
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path

if TYPE_CHECKING:
    from llarp.policy.policy import Policy

ZERO_SHOT = ("llm", "llm_feedback", "vlm")
NAMES = ("planner", "random", *ZERO_SHOT)
_USUAL_IMAGE_SIZE = 224
_VLM_IMAGE_SIZE = 512


def spec_for(settings: EvalSettings, agent: Any = None, ranks: Ranks | None = None) -> AgentSpec:
    """For `agent`, which is a policy or anyone's agent, or else for what `settings.policy` names."""
    if not (name := settings.policy):
        raise InputError(f"say what to evaluate: policy=FOLDER, MODULE:NAME, or one of {', '.join(NAMES)}.")
    if settings.greedy and name in NAMES:
        raise InputError(f"greedy is for a trained policy, and not for {name}.")
    if agent is None and name in NAMES:
        return _Named(settings, ranks.rank if ranks else 0)
    if agent is None and not (user_path(name).exists() or hub.is_hub_id(name) or Path(name).name == "best"):
        agent = _imported(name)
    if agent is None:
        from llarp.policy.policy import Policy  # Slow to import.

        agent = Policy.from_pretrained(
            name,
            device=settings.device,
            precision=settings.precision,
            shard_over=ranks if settings.shard else None,
        )
    # Asking for its class would import torch, which someone else's agent may not need.
    return _Learned(settings, agent) if hasattr(agent, "deciding_parameters") else _Outside(settings, agent)


class _Named(AgentSpec):
    def __init__(self, settings: EvalSettings, rank: int) -> None:
        super().__init__(settings, _VLM_IMAGE_SIZE if settings.policy == "vlm" else None)
        self._settings = settings
        self._rank = rank
        self._journal: Journal | None = None
        self._chat_settings: dict[str, object] = {}
        self._about_chat: dict[str, object] = {}
        self._has_feedback = self.name == "llm_feedback" or (self.sees and settings.protocol == "eb_habitat")

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        if self.name == "random":
            return RandomAgent(env)
        if self.name == "planner" and isinstance(env, Expert):
            return PlannerAgent(env)
        if self.name == "planner":
            raise InputError("planner plays Language Rearrangement only. Leave out env.")

        settings = self._settings
        prompt = Prompt(settings.agent, is_the_benchmarks(env))
        chat = make_chat(settings)
        self._about_chat = chat.about
        self._journal = Journal(settings, self._rank, chat)
        # EB-Habitat leaves it to the picture to tell what is in reach.
        feedback = Feedback(self._has_feedback, lists_reach=settings.protocol != "eb_habitat")
        agent = ZeroShotAgent(self._journal, prompt, env, settings.agent, self.sees, feedback)
        self._chat_settings = {
            "agent.requests": agent.most_requests,
            "agent.reply_tokens": chat.reply_tokens,
            "agent.prompt": prompt.digest,
            "agent.examples": prompt.examples,
            "agent.earlier_frames": settings.agent.earlier_frames,
        }
        return agent

    def finish(self) -> None:
        if self._journal:
            self._journal.remove()

    def describe(self, measure: str) -> dict[str, Any]:
        return super().describe(measure) | {
            "privileged": self.name == "planner" or self._has_feedback,
            "model": self._settings.chat_model() if self.name in ZERO_SHOT else None,
            "settings": self._chat_settings,
            **self._about_chat,
        }


class _Learned(AgentSpec):
    def __init__(self, settings: EvalSettings, policy: "Policy") -> None:
        super().__init__(settings, policy.settings.image_size)
        self._policy = policy
        self.is_blind = policy.settings.blind
        self.sees = not self.is_blind
        self.frame_size = policy.settings.image_size
        self._greedy = settings.greedy
        self._history = list(policy.history)
        if self._history:
            self._history[-1] = stored_env.with_withheld_text(self._history[-1], self.name)
        if policy.history and (self.env or not settings.episodes):
            self.env, self.env_kwargs = stored_env.chosen(
                self.env, self.env_kwargs, self._history[-1], self.name
            )
            if self.measure == "auto" and self.env == policy.history[-1].get("env"):
                self.measure = policy.history[-1]["measure"]
        self.require_stop = not self.env and ("stop", "") in policy.skills
        if settings.require_stop not in (None, self.require_stop):
            raise InputError(f"the policy was trained with require_stop={self.require_stop}. Leave it so.")

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        from llarp.evaluation.policy_agent import PolicyAgent

        if isinstance(env, Normalising):
            env.use_statistics(self._policy.env_statistics)
        agent = PolicyAgent(self._policy, env, self._greedy)
        self._policy.prepare(lambda: instructions, console)
        return agent

    def describe(self, measure: str) -> dict[str, Any]:
        from llarp.common.devices import described

        history = self._history
        imitated = sum(run["imitation_steps"] for run in history)
        beside = sum(run["demonstration_steps"] for run in history)
        signals = {"imitation": imitated + beside, "reward": sum(run["steps"] for run in history) - imitated}
        run = run_around(self.name)
        is_latest = user_path(self.name).resolve() in (run.folder, run.folder / "policy")
        return super().describe(measure) | {
            "model": self._policy.settings.language,
            "learned_from": " and ".join(signal for signal, steps in signals.items() if steps) or None,
            "training": history,
            "greedy": self._greedy,
            **described(self._policy.device, self._policy.language.precision),
            "curve": run.learning_curve(measure) if is_latest else None,
            "losses": curve.losses(run.updates()) if is_latest else None,
            "settings": run.method_settings(
                dataclasses.asdict(self._policy.settings),
                self._policy.digests,
                self._policy.revisions,
                history,
            ),
            "update_steps": run.update_steps(),
        }


class _Outside(AgentSpec):
    """An object with `act(turn)`, its class, or such a function. It is never given the environment."""

    def __init__(self, settings: EvalSettings, agent: Any) -> None:
        self._agent = agent() if isinstance(agent, type) else agent
        super().__init__(settings, getattr(self._agent, "image_size", _USUAL_IMAGE_SIZE))
        self._act = getattr(self._agent, "act", self._agent)
        if not callable(self._act):
            raise InputError(
                f"{self.name} is no agent: it needs a method act(turn), or to be such a function."
            )
        self._has_feedback = settings.protocol == "eb_habitat"

    def make_agent(self, env: Any, instructions: Sequence[str], console: Console) -> Agent:
        self._env = env
        return self

    def act(self, turn: Turn) -> list[Action]:
        if self._has_feedback:
            acted = [row for row, skill in turn.previous_skills.items() if skill is not None]
            tasks = {row: self._env.tasks[row] for row in acted}
            turn = turn._replace(
                feedback={row: f"{text.feedback(task)}. {text.in_hand(task)}" for row, task in tasks.items()},
                valid={row: task.last_valid for row, task in tasks.items()},
            )
        answer = self._act(turn)
        interface = interface_of(self._env)
        counts = [len(names_on_offer(turn.skills, turn.observation, row)) for row in turn.previous_skills]
        actions = answer.tolist() if hasattr(answer, "tolist") else answer
        # A dictionary would give its keys, and a set has no order.
        if isinstance(actions, Sequence):
            with suppress(TypeError, ValueError):
                pairs = zip(actions, counts, strict=True)
                return [checked_action(action, interface, count) for action, count in pairs]
        kind = (
            f"{interface.action_width} numbers" if interface.action_width else f"a number below {min(counts)}"
        )
        raise InputError(
            f"{self.name} must return a list with {kind} for each of the {len(counts)} rows in "
            f"turn.previous_skills, and returned {answer!r:.200}."
        )

    def describe(self, measure: str) -> dict[str, Any]:
        privileged = bool(getattr(self._agent, "privileged", False))
        return super().describe(measure) | {"privileged": privileged, "feedback": self._has_feedback}


def _imported(name: str) -> object:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise InputError(f"there is no folder {name!r}, and it is an {unknown('agent', name, NAMES)}")
    look_in_working_folder()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the agent {name}: {error}.") from error
