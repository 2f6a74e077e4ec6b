"""Settings are dataclasses, which OmegaConf fills and checks as structured configs.

This adds what OmegaConf lacks: help texts, bounds, and errors that name the line and the fix.
"""

import dataclasses
import enum
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llarp.config import forms
from llarp.config.words import dotted
from llarp_base.errors import InputError, unknown
from llarp_base.textfiles import Entry

T = TypeVar("T")

MOST_SIZE = 16_384
"""Of a width, a batch or a number of environments."""


class Role(enum.Flag):
    """What a setting means to a run of training. One without a role of its own has its section's."""

    NONE = 0
    """It changes speed, memory or what is reported. Runs that differ in these alone are of one method."""
    LEARNING = enum.auto()
    """A policy's history keeps its value for each stage of the run."""
    FIXED = enum.auto()
    """The saved weights and the episodes in flight only make sense with it, so a run cannot change it."""


class Rules(NamedTuple):
    about: str = ""
    least: float = -math.inf
    most: float = math.inf
    choices: Collection[str] = ()
    is_prose: bool = False
    role: Role | None = None


class Field(NamedTuple):
    kind: Any
    rules: Rules


def setting(
    default: T,
    about: str,
    *,
    least: float = -math.inf,
    most: float = math.inf,
    choices: Collection[str] = (),
    is_prose: bool = False,
    role: Role | None = None,
) -> T:
    """A dataclass field with its help text and the values that it admits."""
    rules = Rules(about, least, most, choices, is_prose, role)
    return dataclasses.field(default=default, metadata={"rules": rules})


def section(kind: type[T], role: Role) -> T:
    """A dataclass field for nested settings."""
    return dataclasses.field(default_factory=kind, metadata={"rules": Rules(role=role)})


@cache
def roles(kind: type) -> Mapping[str, Role]:
    """By dotted key."""
    return {key: field.rules.role or Role.NONE for key, field in fields(kind).items()}


def fields(kind: type, prefix: str = "", role: Role | None = None) -> dict[str, Field]:
    """Every setting of a nested dataclass, by dotted key."""
    found: dict[str, Field] = {}
    for name, hint, own in _declared(kind):
        rules = own._replace(role=role) if own.role is None else own
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= fields(hint, f"{prefix}{name}.", rules.role)
        else:
            found[prefix + name] = Field(hint, rules)
    return found


def values(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Every setting's value, by dotted key."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            found |= values(value, f"{prefix}{field.name}.")
        else:
            found[prefix + field.name] = value
    return found


def build(kind: type[T], given: Mapping[str, object]) -> T:
    """The defaults of `kind`, with the values `given` by dotted key."""
    return instance(kind, checked(kind, given))


def checked(kind: type, given: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """All values for `kind`, converted and nested as its sections are. Messages put `prefix` before a key."""
    known = fields(kind)
    config = _structured(kind)
    for key, value in _with_sections_opened(given, known):
        if key in known and known[key].rules.is_prose and isinstance(value, Entry) and value.comment:
            value.sentence()
        with _blamed(value):
            _update(config, key, value, known, prefix)
    missing = OmegaConf.missing_keys(config) & known.keys()
    if missing:
        raise InputError(f"{prefix}{min(missing)} needs a value.")
    tree = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    return {name: tree[name] for name, _, _ in _declared(kind)}


def instance(kind: type[T], tree: Mapping[str, Any]) -> T:
    """From what `checked` has returned."""
    arguments = {}
    for name, hint, _ in _declared(kind):
        is_section = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        arguments[name] = instance(hint, tree[name]) if is_section else _plain_text(tree[name])
    return kind(**arguments)


def _declared(kind: type) -> list[tuple[str, Any, Rules]]:
    hints = get_type_hints(kind)
    given = [field for field in dataclasses.fields(kind) if field.init]
    return [(field.name, hints[field.name], field.metadata.get("rules", Rules())) for field in given]


def _structured(kind: type) -> DictConfig:
    try:
        config: DictConfig = OmegaConf.structured(kind)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"OmegaConf cannot take {kind.__qualname__}, at {error.full_key}: {cause}."
        ) from error
    OmegaConf.set_readonly(config, False)
    # A default is text too.
    for key, default in dotted(cast(dict[str, object], OmegaConf.to_container(config))).items():
        if "${" in str(default):
            OmegaConf.update(config, key, _literal(default), merge=False)
    return config


def _with_sections_opened(
    given: Mapping[str, object], known: Mapping[str, Field]
) -> Iterator[tuple[str, object]]:
    """A section may be empty, or come whole in braces, as a sweep agent writes it."""
    sections = {key[: dot.start()] for key in known for dot in re.finditer(r"\.", key)}
    for key, value in given.items():
        is_in_braces = isinstance(value, str) and value.startswith("{")
        is_of_a_plugin = key in known and forms.plain_type(known[key].kind) is dict and key != forms.KEYWORDS
        if is_in_braces and (key in sections or is_of_a_plugin):
            yield from forms.in_braces(str(value), key).items()
        elif key not in sections or (value.value if isinstance(value, Entry) else value) is not None:
            yield key, value


def _update(config: DictConfig, key: str, value: object, known: Mapping[str, Field], prefix: str) -> None:
    home = _home_of(key, known, prefix)
    field = known[home]
    # Whether an entry of a plug-in's settings is a truth value shows when its own class gets it.
    is_for_a_plugin = key != home != forms.KEYWORDS
    if value is forms.FLAG and not (is_for_a_plugin or forms.plain_type(field.kind) is bool):
        raise InputError(f"--{prefix}{key} needs a value. Settings are written as key=value.")
    try:
        if key == home:
            meant = forms.meant(value, key, field.kind)
        else:
            others = OmegaConf.select(config, home)
            entries = cast(dict[str, object], OmegaConf.to_object(others)) if others else {}
            meant = entries | {key.removeprefix(f"{home}."): forms.untyped(value, home)}
        OmegaConf.update(config, home, _literal(meant), merge=False)
        converted = OmegaConf.select(config, home)
    except (OmegaConfBaseException, ValueError, OverflowError, RecursionError) as error:
        shown = value.value if isinstance(value, Entry) else value
        shown = shown if isinstance(shown, str | int | float | None) else type(shown).__name__
        cause = forms.expected(field.kind, value) if isinstance(error, OmegaConfBaseException) else error
        raise InputError(f"{prefix}{key} cannot be {shown!r:.200}: {cause}") from error
    for item in converted if OmegaConf.is_list(converted) or OmegaConf.is_tuple(converted) else [converted]:
        _check(prefix + key, field.rules, item)


def _literal(value: object) -> object:
    """Escaped, since OmegaConf would resolve `${…}` and take `???` for a missing value."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\\*\?\?\?", value):
        return f"\\{value}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def _plain_text(value: Any) -> Any:
    """OmegaConf returns `???` in a class of its own, which YAML cannot write."""
    if isinstance(value, dict):
        return {key: _plain_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain_text, value))
    return "".join(value) if isinstance(value, str) else value


def _home_of(key: str, known: Mapping[str, Field], prefix: str) -> str:
    """The setting itself, or the dictionary that it is an entry of."""
    if key in known:
        return key
    for name, field in known.items():
        if key.startswith(f"{name}.") and forms.plain_type(field.kind) is dict:
            return name
    # A setting given without its section is nearer to its full name than spelling alone suggests.
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(list(known))}
    namesakes = [by_last_part[part] for part in get_close_matches(key.rpartition(".")[2], by_last_part, 1)]
    nearest = get_close_matches(key, known, 1, 0.85) or namesakes or get_close_matches(key, known, 1)
    hint = "".join(f" Did you mean {prefix + name!r}?" for name in nearest)
    listing = f"It has: {', '.join(known)}." if prefix else "--help lists them all."
    raise InputError(f"unknown setting {prefix + key!r}.{hint} {listing}")


def _check(key: str, rules: Rules, value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key} must be a finite number, not {value}.")
    if isinstance(value, int | float):
        if value < rules.least:
            raise InputError(f"{key} must be at least {rules.least}, not {value}.")
        if value > rules.most:
            raise InputError(f"{key} must be at most {rules.most:,}, not {value}.")
    elif rules.choices and value not in (None, *rules.choices):
        raise unknown(key, value, rules.choices)


def _blamed(value: object) -> AbstractContextManager[None]:
    return value.blamed() if isinstance(value, Entry) else nullcontext()
