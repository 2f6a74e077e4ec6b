"""From a value as it was typed, written or passed to one of its setting's type. Nothing is evaluated."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from llarp_base import textfiles
from llarp_base.errors import InputError
from llarp_base.textfiles import Entry

FLAG = object()
"""The value of `--key` alone."""
KEYWORDS = "env_kwargs"
"""It goes to code that is not ours, so its values have no type to go by."""
_NULLS = "", "~", "null", "none"
_TRUE = "true", "yes", "y", "on", "1"
_FALSE = "false", "no", "n", "off", "0"
_IN_JSON = re.compile(r"null|NULL|true|True|TRUE|false|False|FALSE|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_EXPECTED = {
    bool: "true or false",
    int: "a whole number, such as 50000",
    float: "a number, such as 50000, 0.5 or 3e-4",
    str: "a plain value",
    list: "a list of plain values, such as [a,b]",
    dict: "names with values, such as {size: 5}",
}


def admits(kind: Any, wanted: type) -> bool:
    """`list[str] | None` admits `list`."""
    return any(wanted in (option, get_origin(option)) for option in _options(kind))


def converted(value: Any, kind: Any) -> Any:
    """`value` is `plain`. A `ValueError` says what is wrong with it."""
    options = _options(kind)
    if kind is Any or (type(value) in options and not isinstance(value, str)):
        return value
    if value in (None, "null") or (str not in options and str(value).strip().lower() in _NULLS):
        if NoneType not in options:
            raise ValueError("it needs a value.")
        return None
    *others, last = (option for option in options if option is not NoneType)
    for option in others:
        with suppress(ValueError):
            return _as(value, option)
    return _as(value, last)


def plain(value: object) -> Any:
    """A copy, without the places in a file."""
    if isinstance(value, Entry):
        value = value.value
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return True if value is FLAG else value


def as_in_json(value: object) -> Any:
    """For `KEYWORDS`: all is text but numbers, truth values, null, lists and dictionaries."""
    if isinstance(value, str):
        is_yaml = re.match(r"""\s*[\[{"']""", value)
        value = textfiles.parse_yaml(value, "it") if is_yaml else Entry(value, "")
    if not isinstance(value, Entry):
        try:
            return json.loads(json.dumps(plain(value), allow_nan=False))
        except TypeError:
            raise ValueError("it must be made of text, numbers, lists and dictionaries.") from None
    if isinstance(value.value, list):
        return list(map(as_in_json, value.value))
    if isinstance(value.value, dict):
        return {key: as_in_json(inner) for key, inner in value.value.items()}
    if value.value is None or is_pythons_none(value):
        return None
    is_text = value.is_quoted or not _IN_JSON.fullmatch(value.value)
    return value.value if is_text else json.loads(value.value.lower())


def is_pythons_none(entry: Entry) -> bool:
    """A sweep agent writes it."""
    return entry.value == "None" and not entry.is_quoted


def listed(value: object, key: str) -> list[str]:
    """The names in a value that is written as a list, and otherwise none."""
    given = plain(value)
    try:
        return list(map(str, _items(given))) if str(given).startswith("[") else []
    except ValueError as error:
        raise InputError(f"{key} cannot be {given!r:.200}: {error}") from error


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _as(value: Any, kind: Any) -> Any:
    wanted = get_origin(kind) or kind
    inner = get_args(kind)
    if wanted is dict and isinstance(value, dict):
        return {key: converted(entry, inner[1] if inner else Any) for key, entry in value.items()}
    if wanted in (list, tuple) and not isinstance(value, dict):
        items = _items(value)
        kinds = (
            inner if wanted is tuple and inner and ... not in inner else (inner[:1] or (Any,)) * len(items)
        )
        if len(kinds) != len(items):
            raise ValueError(f"it must be a list of {len(kinds)} values.")
        return wanted(map(_item, items, kinds))

    if not isinstance(value, list | dict):
        text = str(value)
        if wanted is str:
            return text
        if wanted is Literal and text in map(str, inner):
            return next(choice for choice in inner if str(choice) == text)
        if wanted is bool and (word := text.strip().lower()) in _TRUE + _FALSE:
            return word in _TRUE
        if wanted is int and re.fullmatch(r"[1-9]\d{0,2}([.,' ]\d{3})+", text.strip()):
            raise ValueError(f"write it without separators, as in {re.sub(r'[^0-9]', '', text)}.")
        with suppress(ValueError):
            if wanted is float:
                return float(text)
            if wanted is int and float(text).is_integer():
                # `5e4` and `64.0` are whole numbers too.
                return int(float(text) if re.search("[.eE]", text) else text)
    raise ValueError(f"it must be {_EXPECTED.get(wanted, kind)}.")


def _item(item: object, kind: Any) -> Any:
    """Of a list. A name stays text, even `null`."""
    return _as("null" if item is None else item, str) if kind is str else converted(item, kind)


def _items(value: object) -> list[Any]:
    """`a,b`, `[a,b]` and `['a', 'b']` are all the same."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    text = value.strip()
    if text.startswith("[") and re.search(r"""[\[,]\s*["']""", text):
        return list(map(plain, textfiles.parse_yaml(text, "it").items()))
    if text.startswith("[") != text.endswith("]"):
        raise ValueError("a bracket is unmatched. Put a list that has spaces in quotes.")
    names = text.removeprefix("[").removesuffix("]").split(",")
    return [name.strip() for name in names if name.strip()]
