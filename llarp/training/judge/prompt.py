"""What the judge is told of a step, and the YAML file of Jinja templates that puts it into words."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from llarp.config.settings import JudgeSettings
from llarp.evaluation.chat.prompts import Templates
from llarp.storage import digests
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_OURS = {path.stem: path for path in Path(__file__).with_name("prompts").glob("*.yaml")}


class Step(NamedTuple):
    verb: str
    argument: str
    hand: str
    """`empty`, `fills`, `full` or `empties`."""

    @classmethod
    def of(cls, verb: str, argument: str, held_before: bool, holds_after: bool) -> "Step":
        if not argument:
            # A skill that is one text, such as `open red door`.
            verb, _, argument = verb.partition(" ")
        return cls(verb, argument, (("empty", "fills"), ("empties", "full"))[held_before][holds_after])

    @property
    def skill(self) -> str:
        return f"{self.verb} {self.argument}".strip()

    @property
    def changed_hand(self) -> bool:
        return self.hand in ("fills", "empties")

    def has_failed(self, hand_verbs: Container[str]) -> bool:
        """`hand_verbs` are those that have been seen to change the hand."""
        return self.verb in hand_verbs and not self.changed_hand


class Case(NamedTuple):
    """All that the judge is told. The policy knows all of it too."""

    instruction: str
    earlier: Sequence[Step]
    step: Step


class Asked(NamedTuple):
    question: str
    answer: str
    """The one that speaks for the step."""


class Prompt:
    def __init__(self, name: str) -> None:
        self._name = name
        self._templates = Templates(_OURS.get(name) or user_path(name), ("question", "answer"))
        # A mistake should show before the run begins.
        step = Step("verb", "argument", "fills")
        self.asked(Case("instruction", [step], step))

    def asked(self, case: Case) -> Asked:
        given = case._asdict()
        asked = Asked(*(self._templates.render(key, given).strip() for key in Asked._fields))
        if not all(asked):
            raise InputError(f"{self._name} leaves the question or the answer empty. Give both a text.")
        return asked


def prompt_digest(settings: JudgeSettings) -> dict[str, str]:
    """Of a user's own file, so that a run does not go on with another."""
    if settings.prompt is None or settings.prompt in _OURS:
        return {}
    return {"judge.prompt": digests.of_yaml(settings.prompt)}
