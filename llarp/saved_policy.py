"""What a saved policy's folder says of it. Reading that needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from language_rearrangement import storage
from language_rearrangement.errors import InputError
from language_rearrangement.storage import user_path

FORMAT_VERSION = 1


class SavedPolicy(NamedTuple):
    settings: dict[str, Any]
    skills: list[tuple[str, str]]
    history: list[dict[str, Any]]
    weights: Path
    contents: dict[str, str]
    """The digests of the local backbones that it was trained with."""


def check_replaceable(folder: Path) -> None:
    """A model of transformers has the same two names."""
    config = folder / "config.json"
    storage.check_replaceable(config, "a policy", lambda path: storage.has_keys(path.read_bytes(), "skills"))
    storage.check_replaceable(folder / "model.safetensors", "a policy", lambda _: config.exists())


def read(path: str | Path) -> SavedPolicy:
    """`path` is a policy's folder, or a run's."""
    folder = user_path(path)
    if (folder / "policy").is_dir():
        folder /= "policy"
    config_path, weights_path = folder / "config.json", folder / "model.safetensors"
    for needed in (config_path, weights_path):
        if not needed.is_file():
            raise InputError(f"{folder} holds no saved policy: {needed.name} is missing.")
    config = storage.parse_versioned(config_path.read_bytes(), config_path, FORMAT_VERSION)
    try:
        skills = [(str(verb), str(argument)) for verb, argument in config["skills"]]
        history, contents = list(map(dict, config.get("history", []))), dict(config.get("contents", {}))
        return SavedPolicy(dict(config["settings"]), skills, history, weights_path, contents)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the policy in {folder} is damaged: {error!r}.") from error
