"""From a command's words, a dictionary or a settings file to values by dotted key."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from llarp.config import forms
from llarp_base import textfiles
from llarp_base.errors import InputError
from llarp_base.storage import user_path
from llarp_base.textfiles import Entry

Given = Mapping[str, object] | Sequence[str]
"""Settings by dotted key or in nested dictionaries, or as a command's `key=value` words."""
Flat = dict[str, object]


class Layers(NamedTuple):
    """What `config=FILE` holds, and what was given beside it."""

    file: Flat
    typed: Flat


def layers(given: Given) -> Layers:
    if isinstance(given, str):
        given = shlex.split(given)
    typed = dotted(given) if isinstance(given, Mapping) else split_words(given)
    config = typed.pop("config", None)
    if config is None:
        return Layers({}, typed)
    return Layers(_config_file(user_path(text_of(config))), typed)


def with_config_file(given: Given) -> Flat:
    return overlaid(*layers(given))


def overlaid(*stack: Mapping[str, object]) -> Flat:
    """Later layers win. Their keys also come later, since one may be an entry of another's dictionary."""
    merged: Flat = {}
    for layer in stack:
        merged = {key: value for key, value in merged.items() if key not in layer} | dict(layer)
    return merged


def split_words(words: Sequence[str]) -> Flat:
    """Each is `key=value`, or as a sweep agent writes it: `--key=value`, `--flag`, or a JSON object."""
    given: Flat = {}
    for word in words:
        if word.startswith("{"):
            given |= _flattened(textfiles.parse_yaml(word, "the settings in braces"))
            continue
        key, equals, value = word.partition("=")
        if not (equals or word.startswith("--")) or word in ("--preset", "--config"):
            raise InputError(f"settings are written as key=value, and {word!r} is not.")
        key = key.removeprefix("--").replace("-", "_")
        is_from_python = word.startswith("--") or "WANDB_SWEEP_ID" in os.environ
        if not equals:
            given[key] = forms.FLAG
        else:
            given[key] = None if is_from_python and value == "None" else value
    return given


def apart(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Settings, and bare words."""
    named = [word for word in words if re.match(r"--|[a-z_.]+=", word)]
    return named, [word for word in words if word not in named]


def bare_as(key: str, words: Sequence[str]) -> list[str]:
    return [word if re.match(r"--|\{|.*=", word) else f"{key}={word}" for word in words]


def dotted(tree: Mapping[str, object], prefix: str = "") -> Flat:
    """A nested dictionary's values by dotted key."""
    flat: Flat = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key != forms.KEYWORDS:
            flat |= dotted(value, f"{key}.")
        elif isinstance(value, Path):
            flat[key] = str(value)
        elif isinstance(value, tuple) and not isinstance(value, Entry):
            flat[key] = list(value)
        else:
            # NumPy's and torch's scalars.
            flat[key] = value.item() if hasattr(value, "item") else value
    return flat


def text_of(value: object) -> str:
    return value.text() if isinstance(value, Entry) else str(value)


def read_yaml(path: Path) -> Flat:
    return dict(_flattened(textfiles.read_yaml(path)))


def in_braces(text: str, section: str) -> Flat:
    """The entries of `{key: value}`, by dotted key."""
    entries = _flattened(textfiles.parse_yaml(text, section), f"{section}.")
    return {key: None if forms.is_pythons_none(entry) else entry for key, entry in entries.items()}


def is_whole(entries: Mapping[str, object]) -> bool:
    """Whether a run wrote these settings: it names no preset, and gives even those that people never do."""
    rare = {"run.dir", "device", "precision", "wandb.entity", "wandb.timeout"}
    return rare <= entries.keys() and "preset" not in entries


def sweep_folder() -> str | None:
    """Each trial of a W&B sweep has its own."""
    sweep = re.sub(r"[^\w-]", "_", os.environ.get("WANDB_SWEEP_ID", ""))
    trial = re.sub(r"[^\w-]", "_", os.environ.get("WANDB_RUN_ID", ""))
    return f"runs/sweep-{sweep}/{trial}" if sweep and trial else None


def _flattened(tree: Entry, prefix: str = "") -> dict[str, Entry]:
    """A YAML file's entries by dotted key."""
    flat: dict[str, Entry] = {}
    for name, entry in tree.fields().items():
        key = prefix + name
        is_section = isinstance(entry.value, dict) and key != forms.KEYWORDS
        for its_key, inner in (_flattened(entry, f"{key}.") if is_section else {key: entry}).items():
            if flat.setdefault(its_key, inner) is not inner:
                raise inner.error(f"{its_key} is given twice.")
    return flat


def _config_file(path: Path) -> Flat:
    entries = read_yaml(path)
    if not entries:
        raise InputError(f"{path} holds no settings.")
    is_in_a_run = any(path.with_name(name).exists() for name in ("metrics.jsonl", "checkpoints"))
    if "run.dir" in entries and sweep_folder():
        # All trials share the file, so its folder is none of theirs.
        entries["run.dir"] = None
    elif is_in_a_run and path.name == "config.yaml" and is_whole(entries):
        # A run's own file goes on with that run, wherever its folder has been copied or moved to.
        has_moved = user_path(text_of(entries["run.dir"])).resolve() != path.parent.resolve()
        if has_moved:
            entries["run.dir"] = str(path.parent)
    return entries
