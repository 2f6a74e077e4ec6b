"""Settings are dataclasses. Each field has a help text and bounds, and errors name the line and the fix."""

import copy
import dataclasses
import enum
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_type_hints

from llarp.config import forms, words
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


def fields(kind: Any, prefix: str = "", role: Role | None = None) -> dict[str, Field]:
    """Every setting of a nested dataclass, by dotted key."""
    found: dict[str, Field] = {}
    for name, hint, own in _declared(kind):
        rules = own._replace(role=role) if own.role is None else own
        if dataclasses.is_dataclass(hint):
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
    found = _defaults(kind, known)
    for key, value in _with_sections_opened(given, known):
        if key in known and known[key].rules.is_prose and isinstance(value, Entry) and value.comment:
            value.sentence()
        with value.blamed() if isinstance(value, Entry) else nullcontext():
            home = _home_of(key, known, prefix)
            found[home] = _converted(key, value, home, found.get(home), known[home].kind, prefix)
            for item in found[home] if isinstance(found[home], list | tuple) else [found[home]]:
                _check(prefix + key, known[home].rules, item)
    if missing := known.keys() - found.keys():
        raise InputError(f"{prefix}{min(missing)} needs a value.")
    return _nested(kind, found)


def instance(kind: type[T], tree: Mapping[str, Any]) -> T:
    """From what `checked` has returned."""
    arguments = {}
    for name, hint, _ in _declared(kind):
        is_section = dataclasses.is_dataclass(hint)
        arguments[name] = instance(hint, tree[name]) if is_section else copy.deepcopy(tree[name])
    return kind(**arguments)


def _declared(kind: Any) -> list[tuple[str, Any, Rules]]:
    hints = get_type_hints(kind)
    given = [field for field in dataclasses.fields(kind) if field.init]
    return [(field.name, hints[field.name], field.metadata.get("rules", Rules())) for field in given]


def _defaults(kind: Any, known: Mapping[str, Field]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(default):
            found |= values(default, f"{field.name}.")
        elif default is not dataclasses.MISSING:
            found[field.name] = default
    # `rate: float = 1` gives 1.0, as it will once it has been saved and read again.
    floats = {key for key, field in known.items() if field.kind in (float, float | None)}
    return {key: float(x) if key in floats and isinstance(x, int) else x for key, x in found.items()}


def _nested(kind: Any, flat: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        name: _nested(hint, flat, f"{prefix}{name}.")
        if dataclasses.is_dataclass(hint)
        else flat[prefix + name]
        for name, hint, _ in _declared(kind)
    }


def _with_sections_opened(
    given: Mapping[str, object], known: Mapping[str, Field]
) -> Iterator[tuple[str, object]]:
    """A section may be empty, or come whole in braces, as a sweep agent writes it."""
    for key, value in given.items():
        is_section = key not in known and any(name.startswith(f"{key}.") for name in known)
        is_of_a_plugin = key in known and forms.admits(known[key].kind, dict) and key != forms.KEYWORDS
        if isinstance(value, str) and value.startswith("{") and (is_section or is_of_a_plugin):
            yield from words.in_braces(value, key).items()
        elif not is_section or forms.plain(value) is not None:
            yield key, value


def _converted(key: str, value: object, home: str, before: Any, kind: Any, prefix: str) -> Any:
    """The new value of the setting `home`. If that is a dictionary, `key` may be one of its entries."""
    # Whether an entry of a plug-in's settings is a truth value shows when its own class gets it.
    is_for_a_plugin = key != home != forms.KEYWORDS
    if value is forms.FLAG and not (is_for_a_plugin or forms.admits(kind, bool)):
        raise InputError(f"--{prefix}{key} needs a value. Settings are written as key=value.")
    try:
        meant = forms.as_in_json(value) if home == forms.KEYWORDS else forms.plain(value)
        if key != home:
            meant = (before or {}) | {key.removeprefix(f"{home}."): meant}
        # No entries are the same as none, so that two runs do not differ by that.
        return forms.converted(None if meant == {} and kind == dict[str, Any] | None else meant, kind)
    except (ValueError, RecursionError) as error:
        shown = value.value if isinstance(value, Entry) else value
        shown = shown if isinstance(shown, str | int | float | None) else type(shown).__name__
        raise InputError(f"{prefix}{key} cannot be {shown!r:.200}: {error}") from error


def _home_of(key: str, known: Mapping[str, Field], prefix: str) -> str:
    """The setting itself, or the dictionary that it is an entry of."""
    if key in known:
        return key
    for name, field in known.items():
        if key.startswith(f"{name}.") and forms.admits(field.kind, dict):
            return name
    # A setting given without its section is nearer to its full name than spelling alone suggests.
    by_last_part = {name.rpartition(".")[2]: name for name in reversed(list(known))}
    namesakes = [by_last_part[part] for part in get_close_matches(key.rpartition(".")[2], by_last_part, 1)]
    nearest = get_close_matches(key, known, 1, 0.85) or namesakes or get_close_matches(key, known, 1)
    hint = "".join(f" Did you mean {prefix + name!r}?" for name in nearest)
    listing = f"It has: {', '.join(known)}." if prefix else "--help-all lists them."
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
