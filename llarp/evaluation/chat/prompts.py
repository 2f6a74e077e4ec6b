"""A chat agent's prompt: a YAML file of Jinja templates, and of examples."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from llarp.config.settings import AgentSettings
from llarp_base import textfiles
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path
from llarp_base.textfiles import Entry

_OURS = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.yaml")}
_KEYS = "system", "examples", "question"


class Prompt:
    def __init__(self, settings: AgentSettings, is_the_benchmark: bool) -> None:
        name = settings.prompt or ("rearrangement" if is_the_benchmark else "any_environment")
        self._path = _OURS.get(name) or user_path(name)
        fields = textfiles.read_yaml(self._path).fields()
        for key, entry in fields.items():
            if key not in _KEYS:
                raise entry.error(str(unknown("key", key, _KEYS)))
        if not {"system", "question"} <= fields.keys():
            raise InputError(f"{self._path} needs the templates `system` and `question`.")
        self._system = _compiled(fields["system"])
        self._question = _compiled(fields["question"])

        examples = fields["examples"].items() if "examples" in fields else []
        self.examples = len(examples) if settings.examples is None else settings.examples
        if self.examples > len(examples):
            raise InputError(f"agent.examples is {self.examples}, and {self._path} has {len(examples)}.")
        self._worked = [message for example in examples[: self.examples] for message in _messages(example)]
        self.digest = hashlib.sha256(self._path.read_bytes()).hexdigest()

    def messages(self, given: Mapping[str, object]) -> list[tuple[str, str]]:
        """Each a role and its text."""
        try:
            return [
                ("system", self._system.render(given)),
                *self._worked,
                ("user", self._question.render(given)),
            ]
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} cannot be filled in: {error}. It has: {', '.join(given)}."
            ) from error


def _compiled(entry: Entry) -> Template:
    try:
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(entry.text())
    except TemplateError as error:
        raise entry.error(f"this is no Jinja template: {error}.") from error


def _messages(example: Entry) -> list[tuple[str, str]]:
    fields = example.fields()
    if fields.keys() != {"task", "answer"}:
        raise example.error("an example has a `task` and an `answer`.")
    return [("user", fields["task"].text()), ("assistant", fields["answer"].text())]
