"""An environment's keywords. Their text may be a key or a password, so it stays on this machine."""

from collections.abc import Iterator, Mapping
from typing import Any

WITHHELD = "(withheld)"


def shareable(record: Mapping[str, Any]) -> dict[str, Any]:
    """The `env_kwargs` of a run's settings, its history or its results, as others may see them."""
    public = record.get("public_env_kwargs") or ()
    keywords = record.get("env_kwargs") or {}
    return {key: WITHHELD if has_text(x) and key not in public else x for key, x in keywords.items()}


def withholding(record: Mapping[str, Any]) -> dict[str, Any]:
    """The whole record, as others may see it."""
    return {**record, "env_kwargs": shareable(record)} if record.get("env_kwargs") else dict(record)


def without_secrets(value: Any, record: Mapping[str, Any]) -> Any:
    """A JSON value, less each text that repeats one which the record withholds. Keys are names, and stay."""
    if isinstance(value, dict):
        return {key: without_secrets(inner, record) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, record) for inner in value]
    if isinstance(value, str):
        withheld = [record["env_kwargs"][key] for key, x in shareable(record).items() if x == WITHHELD]
        return WITHHELD if any(text in value for text in _texts_in(withheld)) else value
    return value


def has_text(value: object) -> bool:
    if isinstance(value, list):
        return any(map(has_text, value))
    return not isinstance(value, int | float | None)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    elif isinstance(value, str) and value:
        yield value
