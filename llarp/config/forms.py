"""The ways to write a value that OmegaConf does not know, such as `a,b` and `5e4`. Nothing is evaluated."""

import json
import re
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from llarp_base import textfiles
from llarp_base.errors import InputError
from llarp_base.textfiles import Entry

FLAG = object()
"""The value of `--key` alone."""
KEYWORDS = "env_kwargs"
"""It goes to code that is not ours, so its values have no type to go by."""
_NULLS = "", "~", "null", "none"
_WORDS: dict[str, bool | None] = {"null": None, "NULL": None, "None": None}
_WORDS |= dict.fromkeys(("true", "True", "TRUE"), True) | dict.fromkeys(("false", "False", "FALSE"), False)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' ]\d{3})+")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_EXPECTED = {
    bool: "true or false",
    int: "a whole number, such as 50000",
    float: "a number, such as 50000, 0.5 or 3e-4",
    str: "a plain value",
    list: "a list of plain values, such as [a,b]",
    tuple: "a list of plain values, such as [a,b]",
    dict: "names with values, such as {size: 5}",
}


def plain_type(kind: Any) -> Any:
    """`list` for `list[str] | None`."""
    kind = _without_none(kind)
    return get_origin(kind) or kind


def expected(kind: Any, value: object) -> str:
    """Why OmegaConf has refused `value`."""
    if _is_null(_plain(value), plain_type(kind)):
        return "it needs a value."
    return f"it must be {_EXPECTED.get(plain_type(kind), kind)}."


def meant(value: object, key: str, kind: Any) -> object:
    """In a form that OmegaConf can convert to `kind`. A `ValueError` says what is wrong."""
    wanted = plain_type(kind)
    if value is FLAG:
        return True
    if _is_null(_plain(value), wanted):
        return None
    if wanted is dict:
        entries = _parsed(value) if isinstance(value, str) else value
        return untyped(entries, key) or None
    value = _plain(value)
    if wanted in (list, tuple):
        return [_item(item, key, kind) for item in _items(value)]
    if wanted is int and isinstance(value, str | float):
        return _whole(str(value).strip())
    if wanted is float and isinstance(value, str) and _JSON_NUMBER.fullmatch(value):
        return float(value)
    if wanted is bool and isinstance(value, str | int):
        return _truth(str(value).strip())
    return value


def listed(value: object, key: str) -> list[str]:
    """The names in a value that is written as a list, and otherwise none."""
    value = _plain(value)
    if not (isinstance(value, list | tuple) or (isinstance(value, str) and value.startswith("["))):
        return []
    try:
        return list(map(str, _items(value)))
    except ValueError as error:
        raise InputError(f"{key} cannot be {value!r:.200}: {error}") from error


def untyped(value: object, home: str) -> object:
    """An entry of the dictionary `home`. A plug-in's stays as it was typed, until its own class types it."""
    if home == KEYWORDS:
        return _as_in_json(value)
    return True if value is FLAG else _plain(value)


def in_braces(text: str, section: str) -> dict[str, object]:
    """The entries of `{key: value}`, by dotted key. A sweep agent writes Python's `None` there."""
    entries = flattened(textfiles.parse_yaml(text, section), f"{section}.")
    return {
        key: None if entry.value == "None" and not entry.is_quoted else entry
        for key, entry in entries.items()
    }


def flattened(tree: Entry, prefix: str = "") -> dict[str, Entry]:
    """A YAML file's entries by dotted key."""
    flat: dict[str, Entry] = {}
    for name, entry in tree.fields().items():
        key = prefix + name
        is_section = isinstance(entry.value, dict) and key != KEYWORDS
        for dotted, inner in (flattened(entry, f"{key}.") if is_section else {key: entry}).items():
            if flat.setdefault(dotted, inner) is not inner:
                raise inner.error(f"{dotted} is given twice.")
    return flat


def _without_none(kind: Any) -> Any:
    """A number that may be whole is a float."""
    if get_origin(kind) not in (Union, UnionType):
        return kind
    options = [option for option in get_args(kind) if option is not NoneType]
    return float if float in options else options[0]


def _item(item: object, key: str, kind: Any) -> object:
    """Of a list. A name stays text, even `null`."""
    (inner, *_) = get_args(_without_none(kind)) or (str,)
    if inner is str:
        return "null" if item is None else item
    return meant(item, key, inner)


def _plain(value: object) -> object:
    """Without its place in a file."""
    if not isinstance(value, Entry):
        return value
    if isinstance(value.value, dict):
        return {key: _plain(inner) for key, inner in value.value.items()}
    return list(map(_plain, value.value)) if isinstance(value.value, list) else value.value


def _is_null(value: object, wanted: type) -> bool:
    if not isinstance(value, str):
        return value is None
    return value == "null" if wanted is str else value.strip().lower() in _NULLS


def _parsed(text: str) -> Entry:
    is_yaml = re.match(r"""\s*[\[{"']""", text)
    return textfiles.parse_yaml(text, "it") if is_yaml else Entry(text, "")


def _as_in_json(value: object) -> object:
    """All is text but numbers, `_WORDS`, lists and dictionaries."""
    if isinstance(value, str):
        value = _parsed(value)
    if not isinstance(value, Entry):
        try:
            return json.loads(
                json.dumps(dict(value) if isinstance(value, Mapping) else value, allow_nan=False)
            )
        except TypeError:
            raise ValueError("it must be made of text, numbers, lists and dictionaries.") from None
    if isinstance(value.value, list):
        return list(map(_as_in_json, value.value))
    if isinstance(value.value, dict):
        return {key: _as_in_json(inner) for key, inner in value.value.items()}
    if value.value is None or value.is_quoted:
        return value.value
    if _JSON_NUMBER.fullmatch(value.value):
        return json.loads(value.value)
    return _WORDS.get(value.value, value.value)


def _items(value: object) -> list[object]:
    """`a,b`, `[a,b]` and `['a', 'b']` are all the same."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    text = value.strip()
    if text.startswith("[") and re.search(r"""[\[,]\s*["']""", text):
        return list(map(_plain, textfiles.parse_yaml(text, "it").items()))
    if text.startswith("[") != text.endswith("]"):
        raise ValueError("a bracket is unmatched. Put a list that has spaces in quotes.")
    names = text.removeprefix("[").removesuffix("]").split(",")
    return [name.strip() for name in names if name.strip()]


def _whole(text: str) -> int | str:
    """`5e4` and `64.0` are whole numbers too."""
    if _GROUPED.fullmatch(text):
        raise ValueError(f"write it without separators, as in {re.sub(r'[^0-9]', '', text)}.")
    is_whole_float = (
        not text.lstrip("-").isdecimal() and _JSON_NUMBER.fullmatch(text) and float(text) % 1 == 0
    )
    return int(float(text)) if is_whole_float else text


def _truth(word: str) -> str:
    """OmegaConf would take any number but 0 for true."""
    if not (word.isalpha() or word in ("0", "1")):
        raise ValueError(f"it must be {_EXPECTED[bool]}.")
    return word
