"""Keeps this machine's paths out of what is published. A file's own name stays, and its folders go."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from llarp_base.errors import InputError

_URL = r"\b[a-z][a-z0-9+.-]{0,30}://\w"
_PART = r"""[^\s/"'`,;:|<>()\[\]{}]+"""
_ABSOLUTE = rf"(?:/+{_PART}|~\w*)(?:/+{_PART})+|[A-Za-z]:[\\/]{_PART}(?:/{_PART})*"
_IN_TEXT = re.compile(
    rf"""{_URL}\S*|/path/to/\S*|(?<![^\s"'`=:,;|>*(\[{{\\“‘])(?P<path>{_ABSOLUTE})"""  # noqa: RUF001
)
"""A URL or an example, which stays, or an absolute path. One part is too few: `/no_think` is none."""
_FILES = "episodes", "episodes_file", "tasks", "reward_file"
_RECORDS = "history", "scores"


def public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Records lose their paths. Settings decide what the policy does, so a path in them is refused."""
    if config["contents"]:
        local = ", ".join(config["contents"])
        raise InputError(f"{local} is on this machine only, so no one else could load the policy.")
    settings = {key: value for key, value in config["settings"].items() if key not in config["revisions"]}
    for key, text in [*_texts(settings, "policy"), *_texts(config["skills"], "skills")]:
        if _is_path(text) or _without_absolute(text) != text:
            raise InputError(
                f"{key} has a path of this machine, which would be published: {text!r:.200}. "
                "Take its folders out of the policy's config.json, and load the policy again."
            )
    return {**config, **without_paths({key: config[key] for key in _RECORDS}, config["history"])}


def without_paths(tree: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Those that `history` has, and any other absolute one."""
    files = [run.get(key) for run in history for key in _FILES]
    paths = {file for file in files if file and _name(file) != file}
    paths |= {text for _, text in _texts(history, "history") if _is_path(text)}
    # Longest first, since one may be a folder of another.
    known = sorted(paths, key=lambda path: (-len(path), path))
    return {key: _hidden(value, known) for key, value in tree.items()}


def _hidden(value: object, known: Sequence[str]) -> object:
    """Without the `known` paths, and any other absolute one."""
    if isinstance(value, dict):
        return {_hidden(key, known): _hidden(inner, known) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(inner, known) for inner in value]
    if not isinstance(value, str):
        return value
    for path in known:
        # As a list of keywords is printed, and as it is.
        for spelled in (repr(path)[1:-1], path):
            value = re.sub(rf"(?<![\w/.-]){re.escape(spelled)}(?![\w-])", _name(path), value)
    return _without_absolute(value)


def _texts(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Every text in a tree, with its dotted key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts([name, inner], f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, str):
        yield key, value


def _is_path(text: str) -> bool:
    """Whether all of it is one, which may be relative or have spaces. `ALE/Pong-v5` and `yes/no` are not."""
    if re.match(_URL, text) or not _name(text) or _name(text) == text:
        return False
    is_anchored = re.match(rf"\.\.?[\\/]|{_ABSOLUTE}", text)
    has_a_suffix = re.fullmatch(r"[\w. /\\-]+\.[a-z][a-z0-9]*", text)
    return bool(is_anchored or has_a_suffix or os.path.exists(text))


def _without_absolute(text: str) -> str:
    return _IN_TEXT.sub(lambda found: _name(found[0]) if found["path"] else found[0], text)


def _name(path: str) -> str:
    """With either system's separators, since a policy may have been trained on the other."""
    return PureWindowsPath(path).name
