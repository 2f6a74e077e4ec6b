"""A chat agent's prompt: a YAML file of Jinja templates, and of examples."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from llarp.config.settings import AgentSettings
from llarp_base import textfiles
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path
from llarp_base.textfiles import Entry

_OURS = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.yaml")}


class Templates:
    """A YAML file that has a template under each of `names`, and may have the keys `others`."""

    def __init__(self, path: Path, names: Sequence[str], others: Sequence[str] = ()) -> None:
        self._path = path
        self.fields = textfiles.read_yaml(path).fields()
        keys = *names, *others
        for key, entry in self.fields.items():
            if key not in keys:
                raise entry.error(str(unknown("key", key, keys)))
        if not set(names) <= self.fields.keys():
            raise InputError(f"{path} needs the templates `{'` and `'.join(names)}`.")
        self._templates = {name: _compiled(self.fields[name]) for name in names}

    def render(self, name: str, given: Mapping[str, object]) -> str:
        try:
            return self._templates[name].render(given)
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._path} cannot be filled in: {error}. It has: {', '.join(given)}."
            ) from error


class Prompt:
    def __init__(self, settings: AgentSettings, is_the_benchmark: bool) -> None:
        name = settings.prompt or ("rearrangement" if is_the_benchmark else "any_environment")
        path = _OURS.get(name) or user_path(name)
        self._templates = Templates(path, ("system", "question"), others=["examples"])

        fields = self._templates.fields
        examples = fields["examples"].items() if "examples" in fields else []
        self.examples = len(examples) if settings.examples is None else settings.examples
        if self.examples > len(examples):
            raise InputError(f"agent.examples is {self.examples}, and {path} has {len(examples)}.")
        self._worked = [message for example in examples[: self.examples] for message in _messages(example)]
        self.digest = hashlib.sha256(path.read_bytes()).hexdigest()

    def messages(self, given: Mapping[str, object]) -> list[tuple[str, str]]:
        """Each a role and its text."""
        return [
            ("system", self._templates.render("system", given)),
            *self._worked,
            ("user", self._templates.render("question", given)),
        ]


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
