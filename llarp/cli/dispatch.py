"""The commands by name, their help, and the way from words to one of them."""

import argparse
import importlib
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from llarp.cli.fitting import fitted_settings
from llarp.common.terminal import plain_console
from llarp.config import parsing, presets, schema
from llarp.config.settings import MAIN_SETTINGS, TrainSettings


class _Command(NamedTuple):
    about: str
    parse: Callable[[Sequence[str]], object]
    module: str | None = None
    """Holds `run`. By default it is the command's namesake in `llarp.cli`."""


def _method(name: str, about: str) -> _Command:
    """Nothing of another method is imported unless its command is the one given."""
    return _Command(
        f"{about} preset=NAME starts from cpu, paper or smoke.",
        lambda words: importlib.import_module(f"llarp.methods.{name}.settings").parse(words),
        f"llarp.methods.{name}.command",
    )


COMMANDS = {
    "train": _Command(
        "Train a policy, then evaluate it. The same command again resumes.",
        fitted_settings,
    ),
    "eval": _Command("Score a policy or a named agent.", parsing.eval_settings),
    "record": _Command("Write the episodes of any agent as a Minari dataset.", parsing.record_settings),
    "episodes": _Command(
        "Check episodes or a task file, convert them, or export their scenes.", parsing.episodes_settings
    ),
    "play": _Command(
        "Type a sentence and watch a policy, or choose the skills yourself.", parsing.play_settings
    ),
    "report": _Command("Compare runs and seeds, in a page, a table or a figure.", parsing.report_settings),
    "replay": _Command("Draw any episode of an evaluation, afterwards.", parsing.replay_settings),
    "explain": _Command("Say why a policy took its steps in an evaluation.", parsing.explain_settings),
    "download": _Command("Download the official episode files.", parsing.download_settings),
    "bench": _Command("Measure training against a plain baseline, or the worlds.", parsing.bench_settings),
    "doctor": _Command("Check that this machine can run `llarp train` with these settings.", fitted_settings),
}
_METHODS = {
    "rememberer": "Have a frozen LLM act from a memory of experience, and compare.",
    "kalm": "Have a tuned LLM imagine rollouts, train offline policies, and compare.",
    "dicl": "Have a frozen LLM forecast dynamics, returns and SAC's data, and compare.",
    "design": "Have a chat model design a reward for your task, and compare.",
}
COMMANDS |= {
    name: _method(name, about)
    for name, about in _METHODS.items()
    if (Path(__file__).parents[1] / "methods" / name).is_dir()
}


def dispatch(words: Sequence[str]) -> int:
    """The first word names the command."""
    name, *rest = words or [""]
    if name not in COMMANDS or {"-h", "--help", "--help-all"} & set(rest):
        # This prints the help, or the commands to choose from, and exits.
        _parser(name, "--help-all" in rest).parse_args([name, "--help"] if name in COMMANDS else words)
    chosen = COMMANDS[name].parse([word for word in rest if word != "--"])
    module = importlib.import_module(COMMANDS[name].module or f"llarp.cli.{name}")
    return module.run(chosen, plain_console()) or 0


def _parser(given: str, in_full: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llarp", description="Train language models as embodied policies.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.about,
            description=command.about,
            epilog=_settings_help(command.parse([]), in_full) if name == given else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument("settings", nargs="*", metavar="key=value", help="or config=FILE, in YAML")
    return parser


def _settings_help(defaults: object, in_full: bool) -> str:
    fields = schema.fields(type(defaults))
    lines = ["settings, with their defaults:"]
    if isinstance(defaults, TrainSettings):
        title = f"settings, as preset={presets.DEFAULT} has them"
        lines = [presets.listing(), "", f"{title}:" if in_full else f"{title} (--help-all has the rest):"]
        if not in_full:
            own = fields.keys() - schema.fields(TrainSettings)
            fields = {key: fields[key] for key in [*sorted(own), *MAIN_SETTINGS]}
    values = schema.values(defaults)
    for key, (_, rules) in fields.items():
        choices = f": {' or '.join(rules.choices)}" if rules.choices else ""
        default = "null" if values[key] is None else str(values[key])
        # A preamble has many lines.
        if "\n" in default:
            default = textwrap.shorten(default, 24, placeholder="…")
        lines.append(f"  {f'{key}={default}':<36} {rules.about}{choices}")
    return "\n".join(lines)
