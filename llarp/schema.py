"""Builds settings dataclasses from YAML files and `key=value` words, with errors that name the fix."""

import dataclasses
import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from language_rearrangement import textfiles
from language_rearrangement.errors import InputError, unknown
from language_rearrangement.storage import user_path
from language_rearrangement.textfiles import Entry

T = TypeVar("T")

Given = Mapping[str, object] | Sequence[str]
"""Settings by dotted key or in nested dictionaries, or as a command's `key=value` words."""

_TEXT = (str, str | None)
_WHOLE = (int, int | None)


def setting(
    default: T,
    about: str,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    choices: Collection[str] = (),
) -> T:
    """A dataclass field with its help text and the values that it admits."""
    metadata = {"about": about, "least": least, "most": most, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """(dotted key, field, value) of every setting in a nested dataclass."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def values(settings: Any) -> dict[str, Any]:
    return {key: value for key, _, value in leaves(settings)}


def split_words(words: Sequence[str]) -> dict[str, str]:
    for word in words:
        if "=" not in word:
            raise InputError(f"settings are written as key=value, and {word!r} is not.")
    return {key: value for key, _, value in (word.partition("=") for word in words)}


def apart(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Settings, and bare words."""
    named = [word for word in words if re.match(r"[a-z_.]+=", word)]
    return named, [word for word in words if word not in named]


def bare_as(key: str, words: Sequence[str]) -> list[str]:
    return [word if "=" in word else f"{key}={word}" for word in words]


def with_config_file(given: Given) -> dict[str, object]:
    if isinstance(given, str):
        given = shlex.split(given)
    typed = _dotted(given if isinstance(given, Mapping) else split_words(given))
    if (config := typed.pop("config", None)) is None:
        return typed
    if not (from_file := read_yaml(user_path(str(config)))):
        raise InputError(f"{config} holds no settings.")
    return from_file | typed


def _dotted(tree: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in _dotted(value).items()}
        else:
            plain = (
                list(value) if isinstance(value, tuple) else value.item() if hasattr(value, "item") else value
            )
            flat[key] = str(plain) if isinstance(plain, Path) else plain
    return flat


def presets_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def take_preset(given: dict[str, object], presets: Mapping[str, Path]) -> tuple[str, dict[str, object]]:
    """Removes the key `preset`, and returns that preset's name and settings. One may start from another."""
    name = entry.text() if isinstance(entry := given.pop("preset", "cpu"), Entry) else str(entry)
    with entry.blamed() if isinstance(entry, Entry) else nullcontext():
        if name not in presets:
            raise unknown("preset", name, presets)
    own = read_yaml(presets[name])
    return name, (take_preset(own, presets)[1] if "preset" in own else {}) | own


def read_yaml(path: Path) -> dict[str, Any]:
    """A settings file's entries by dotted key."""
    flat: dict[str, Entry] = {}
    for key, entry in textfiles.read_yaml(path).fields().items():
        section = entry.value if isinstance(entry.value, dict) else None
        for dotted, inner in (
            {key: entry}.items() if section is None else ((f"{key}.{k}", e) for k, e in section.items())
        ):
            if flat.setdefault(dotted, inner) is not inner:
                raise inner.error(f"{dotted} is given twice.")
    return flat


def build(schema: type[T], given: Mapping[str, Any]) -> T:
    """`schema`'s defaults, with the values `given` by dotted key converted and checked."""
    fields = {key: field for key, field, _ in leaves(schema())}
    config = OmegaConf.structured(schema)
    for key, value in given.items():
        with value.blamed() if isinstance(value, Entry) else nullcontext():
            if _plain(value) is None and any(known.startswith(f"{key}.") for known in fields):
                continue
            if key not in fields:
                raise _unknown_setting(key, list(fields))
            _set(config, key, _plain(value), fields[key])
    return cast(T, OmegaConf.to_object(config))


def _plain(value: Any) -> Any:
    if not isinstance(value, Entry):
        return value
    return list(map(_plain, value.value)) if isinstance(value.value, list) else value.value


def _set(config: Any, key: str, value: Any, field: dataclasses.Field[Any]) -> None:
    try:
        OmegaConf.update(config, key, _convert(value, field.type), merge=False)
        converted = OmegaConf.select(config, key, throw_on_missing=True)
    except (OmegaConfBaseException, yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        shown = value if isinstance(value, str | int | float | None) else type(value).__name__
        raise InputError(f"{key} cannot be {shown!r:.200}: {str(error).splitlines()[0]}") from error
    _check(key, field.metadata, converted)


def _convert(value: Any, kind: object) -> Any:
    if isinstance(value, str):
        if kind in _TEXT and value != "null":
            # OmegaConf would otherwise take this for an interpolation.
            return value.replace("${", r"\${")
        # YAML would read 010 as eight.
        value = int(value) if value.isdecimal() else yaml.safe_load(value)
    if kind in _WHOLE and isinstance(value, str | float) and float(value).is_integer():
        return int(float(value))
    if kind == list[str] | None and isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) or "${" in str(item) or item == "???" for item in items):
        raise ValueError("it must be a plain value, or a list of them.")
    return value


def _check(key: str, rules: Mapping[str, Any], value: Any) -> None:
    if isinstance(value, int | float):
        if not math.isfinite(value):
            raise InputError(f"{key} must be a finite number, not {value}.")
        if value < rules["least"]:
            raise InputError(f"{key} must be at least {rules['least']}, not {value}.")
        if value > rules["most"]:
            raise InputError(f"{key} must be at most {rules['most']}, not {value}.")
    elif rules["choices"] and value not in (None, *rules["choices"]):
        raise unknown(key, value, rules["choices"])


def _unknown_setting(key: str, keys: list[str]) -> InputError:
    # A setting given without its section is nearer to its full name than spelling alone suggests.
    last_parts = {known.rpartition(".")[2]: known for known in keys}
    nearest = get_close_matches(key, keys, 1, 0.85) or [
        last_parts[part] for part in get_close_matches(key.rpartition(".")[2], last_parts, 1)
    ]
    hint = "".join(f" Did you mean {known!r}?" for known in nearest or get_close_matches(key, keys, 1))
    return InputError(f"unknown setting {key!r}.{hint} --help lists them all.")
