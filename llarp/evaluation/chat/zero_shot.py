"""Untrained agents: a chat model writes a list of skills, and the robot carries it out."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from language_rearrangement import text
from language_rearrangement.catalogue import SKILLS, STOP
from language_rearrangement.worlds import Frames
from llarp.common.interface import Interface
from llarp.config.settings import AgentSettings, EvalSettings
from llarp.envs.contract import MOST_STEPS
from llarp.envs.protocol import Action, has_success, interface_of
from llarp.evaluation.agents import RandomAgent, Turn, is_the_benchmarks, name_of, names_on_offer
from llarp.evaluation.chat import actions, plans
from llarp.evaluation.chat.journal import Journal
from llarp.evaluation.chat.prompts import Prompt
from llarp.evaluation.chat.protocol import Chat, Question
from llarp_base.errors import InputError

_RECALLED_SKILLS = 8
_REQUESTS_ON_THE_BENCHMARK = 4
_MOST_BLANKS = 4
"""Answers in a row that name no skill."""
_ALWAYS_COUNTED = "requests", "unanswered", "unparsable", "unknown_skills", "timeouts", "retries"
_COUNTED_IF_ANY = "random_steps", "cut_off", "prompt_tokens", "reply_tokens"


class Feedback(NamedTuple):
    """The simulator's text, which is privileged."""

    is_given: bool
    lists_reach: bool


@dataclass
class _Episode:
    frames: deque[Frames]
    plan: deque[Action] = field(default_factory=deque)
    log: list[str] = field(default_factory=list)
    requests: int = 0
    blanks: int = 0
    last_name: str | None = None


def make_chat(settings: EvalSettings) -> Chat:
    agent = settings.agent
    sees = settings.policy == "vlm"
    if agent.endpoint:
        from llarp.evaluation.chat.endpoint import Endpoint  # Slow to import.

        return Endpoint(agent)
    from llarp.evaluation.chat.local import LocalChat  # Slow to import.

    return LocalChat(settings.chat_model(), sees, agent.reply_tokens, settings.device, settings.precision)


class ZeroShotAgent:
    """It plans again when its plan runs out, and with feedback also when a skill fails.

    On the benchmark, with neither frames nor feedback, it has nothing new to go by, and plans once.
    """

    def __init__(
        self,
        journal: Journal,
        prompt: Prompt,
        env: Any,
        settings: AgentSettings,
        sees: bool,
        feedback: Feedback,
    ) -> None:
        self._journal = journal
        self._prompt = prompt
        self._env = env
        self._interface = interface_of(env)
        self._sees = sees and self._interface.cameras > 0
        self._feedback = feedback
        self._earlier_frames = settings.earlier_frames
        self._is_the_benchmark = is_the_benchmarks(env)
        if feedback.is_given and not (self._is_the_benchmark and hasattr(env, "tasks")):
            raise InputError(
                "llm_feedback is for Language Rearrangement. llm gets any text that env observes."
            )
        usual = _REQUESTS_ON_THE_BENCHMARK if self._is_the_benchmark else _MOST_BLANKS * MOST_STEPS
        self.most_requests = settings.requests or usual
        plans_once = self._is_the_benchmark and not (sees or feedback.is_given)
        self._requests = 1 if plans_once else self.most_requests
        self._has_stop = self._is_the_benchmark and len(env.metadata["skills"]) > len(SKILLS)
        self._episodes: dict[int, _Episode] = {}
        self._counts: Counter[str] = Counter()
        self.remarks: dict[int, dict[str, Any]] = {}
        """For each row of the last turn, its exchanges under `chat`."""

    @property
    def counts(self) -> dict[str, int]:
        counts = self._counts + self._journal.chat.counts
        return {event: counts[event] for event in (*_ALWAYS_COUNTED, *filter(counts.get, _COUNTED_IF_ANY))}

    def act(self, turn: Turn) -> list[Action | None]:
        for row, previous in turn.previous_skills.items():
            if previous is None:
                self._episodes[row] = _Episode(deque(maxlen=self._earlier_frames))
            else:
                self._note(row)
        self.remarks = {row: {} for row in turn.previous_skills}
        while asking := [row for row in turn.previous_skills if self._must_ask(self._episodes[row])]:
            self._ask(asking, turn)
        return [self._next_skill(row, turn) for row in turn.previous_skills]

    def _must_ask(self, episode: _Episode) -> bool:
        is_stuck = episode.blanks >= _MOST_BLANKS and not self._is_the_benchmark
        return not episode.plan and episode.requests < self._requests and not is_stuck

    def _next_skill(self, row: int, turn: Turn) -> Action | None:
        episode = self._episodes[row]
        episode.frames.append(turn.observation["image"][row].copy())
        if episode.plan:
            skill = episode.plan.popleft()
            episode.last_name = name_of(skill, names_on_offer(turn.skills, turn.observation, row))
            return skill
        if not has_success(self._env):
            # An episode that ended here would escape all its costs.
            self._counts["random_steps"] += 1
            return RandomAgent(self._env).act(turn._replace(previous_skills={row: None}))[0]
        # Where success needs `stop`, the end of the model's last plan is its claim to be done.
        return STOP if self._has_stop and episode.last_name else None

    def _ask(self, rows: list[int], turn: Turn) -> None:
        questions = [self._question(row, turn) for row in rows]
        for row, question, exchange in zip(rows, questions, self._journal.exchanges(questions), strict=True):
            episode = self._episodes[row]
            skills, unknown = self._plan_in(
                exchange.answer, names_on_offer(turn.skills, turn.observation, row)
            )
            episode.plan.extend(skills)
            episode.requests += 1
            episode.blanks = 0 if skills else episode.blanks + 1
            if not skills:
                episode.log.append("an answer that named no skill")
            tokens = {"prompt_tokens": exchange.prompt_tokens, "reply_tokens": exchange.reply_tokens}
            self._counts.update(requests=1, unparsable=not skills, unknown_skills=unknown)
            self._counts.update({kind: count or 0 for kind, count in tokens.items()})
            said = {"prompt": question.messages, "frames": len(question.frames), "reply": exchange.reply}
            self.remarks[row].setdefault("chat", []).append(said | tokens)

    def _plan_in(self, answer: str, names: Sequence[str]) -> tuple[Sequence[Action], int]:
        """Its actions, and how many other items name none."""
        if self._interface.action_width:
            return actions.numbers_in(answer, self._interface), 0
        plan = actions.executable_plan(answer, names)
        if plan is None:
            plan = plans.parse(answer) if self._is_the_benchmark else actions.named_in(answer, names)
        # Other texts are offered at the next step.
        most = 1 if self._interface.offers_texts else None
        return [skill for skill in plan.skills[:most] if skill < len(names)], plan.unknown

    def _note(self, row: int) -> None:
        episode = self._episodes[row]
        if not self._feedback.is_given:
            episode.log.append(str(episode.last_name))
            return
        task = self._env.tasks[row]
        episode.log.append(text.feedback(task))
        if not task.last_valid and episode.requests < self._requests:
            episode.plan.clear()

    def _question(self, row: int, turn: Turn) -> Question:
        seen = {key: column[row] for key, column in turn.observation.items()}
        episode = self._episodes[row]
        situation = f"Your hand is {'full' if seen['holding'] else 'empty'}." * self._is_the_benchmark
        if self._feedback.is_given:
            situation = (text.surroundings if self._feedback.lists_reach else text.in_hand)(
                self._env.tasks[row]
            )
        given = {
            "instruction": seen["instruction"],
            "history": episode.log[-_RECALLED_SKILLS:],
            "situation": situation,
            "text": seen.get("text", ""),
            "vector": np.round(np.asarray(seen.get("vector", ()), float), 3).tolist(),
            "skills": list(names_on_offer(turn.skills, turn.observation, row)),
            "offered": list(seen.get("offered", ())),
            "numbers": _in_words(self._interface),
            "skill_list": text.SKILL_LIST * self._is_the_benchmark,
            "has_stop": self._has_stop,
        }
        messages = self._prompt.messages(given)
        if not self._sees:
            return Question(messages)
        return Question(messages, seen["image"], [*episode.frames, *seen.get("more_images", ())])


def _in_words(interface: Interface) -> str:
    """What an action of parts or numbers is."""
    if interface.parts:
        return f"whole numbers: {', '.join(f'one from 0 to {size - 1}' for size in interface.parts)}"
    bounds = zip(interface.centre, interface.radius, strict=True)
    ranges = [f"one from {centre - radius:g} to {centre + radius:g}" for centre, radius in bounds]
    return f"numbers: {', '.join(ranges)}" if ranges else ""
