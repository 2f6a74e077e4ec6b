"""The environment that a stored policy or evaluation names. Someone else's file never decides what code runs.

`MODULE:ID` imports a module, and an environment may take a keyword's text for a module, a file or an address.
"""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

from llarp.common.keywords import WITHHELD, has_text
from llarp.envs.making import names_in
from llarp.evaluation.training_run import run_around
from llarp_base import storage
from llarp_base.errors import InputError

Keywords = dict[str, Any] | None


def chosen(
    env: str | None, keywords: Keywords, stored: Mapping[str, Any], origin: str
) -> tuple[str | None, Keywords]:
    """The user's `env` and `keywords`, completed by the `env` and `env_kwargs` `stored` in `origin`."""
    stored_env = stored.get("env")
    stored_keywords = stored.get("env_kwargs") or {}
    if not (isinstance(stored_env, str | None) and isinstance(stored_keywords, dict)):
        raise InputError(f"{origin} is damaged: its env must be text, and its env_kwargs a mapping.")
    if not stored_env or (env and not _are_among(env, stored_env)):
        return env, keywords
    inherited = {key: value for key, value in stored_keywords.items() if key not in (keywords or {})}
    if missing := [f"env_kwargs.{key}=VALUE" for key, value in inherited.items() if value == WITHHELD]:
        raise InputError(f"{origin} withholds text for its environment. Add {' '.join(map(quote, missing))}")
    is_own = os.path.exists(_mark(run_around(origin).folder, stored_env, stored_keywords))

    unconfirmed = []
    modules = [name.rpartition(":")[0] for name in names_in(stored_env) if ":" in name]
    if not (env or is_own or all(module in sys.modules for module in modules)):
        unconfirmed.append(f"env={stored_env}")
    for key, value in inherited.items():
        if has_text(value) and not is_own:
            unconfirmed.append(f"env_kwargs.{key}={value}")
    if unconfirmed:
        raise InputError(
            f"{origin} names a module, or text for its environment, and either may run code. "
            f"If you trust it, add {' '.join(map(quote, unconfirmed))}"
        )
    return env or stored_env, (stored_keywords | (keywords or {})) or None


def with_withheld_text(run: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The latest entry of a policy's history. If the policy is still in its run, that has the text."""
    config = run_around(origin).config
    stored = run.get("env_kwargs")
    given = config.get("env_kwargs")
    if not (isinstance(stored, dict) and isinstance(given, dict) and config.get("env") == run.get("env")):
        return dict(run)
    return {**run, "env_kwargs": {k: given.get(k, x) if x == WITHHELD else x for k, x in stored.items()}}


def mark_as_own(run: Path, env: str, keywords: Keywords) -> None:
    """Notes that the user has named these for this run. Without the mark, `chosen` asks for them again."""
    with suppress(OSError):
        mark = _mark(run, env, keywords)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _mark(run: Path, env: str, keywords: Keywords) -> Path:
    """It is outside the run's folder, since all that is in there may be someone else's."""
    as_stored = json.loads(storage.as_json([str(run.resolve()), env, keywords or {}]))
    digest = hashlib.sha256(json.dumps(as_stored, sort_keys=True).encode()).hexdigest()
    return storage.cache_folder() / "own_runs" / digest


def _are_among(env: str, stored: str) -> bool:
    return all(any(_is_same(name, other) for other in names_in(stored)) for name in names_in(env))


def _is_same(env: str, other: str) -> bool:
    """Once its module is imported, an environment goes by its id alone as well."""
    return env in (other, other.rpartition(":")[2]) or other == env.rpartition(":")[2]
