"""What a saved policy says of itself. Reading a folder's needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

from llarp.common.interface import Interface
from llarp.storage import hub, upgrade
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.storage import user_path

FORMAT_VERSION = 2


class SavedPolicy(NamedTuple):
    source: Path
    settings: dict[str, Any]
    """By dotted key, without `policy.`."""
    skills: list[tuple[str, str]]
    history: list[dict[str, Any]]
    weights: Callable[[], dict[str, Any]]
    digests: dict[str, str]
    """Of the local backbones that it was trained with."""
    revisions: dict[str, str]
    """The commits of those from the Hub."""
    scores: dict[str, Any] | None
    interface: Interface
    env_statistics: dict[str, Any]
    translation: dict[str, Any]


def check_replaceable(folder: Path) -> None:
    """A model of transformers has the same two names."""
    config = folder / "config.json"
    storage.check_replaceable(config, "a policy", lambda path: storage.has_keys(path.read_bytes(), "skills"))
    storage.check_replaceable(folder / "model.safetensors", "a policy", lambda _: config.exists())


def folder_of(path: Path) -> Path:
    """A policy's, given its weights or its run. Any other path is returned as it is."""
    if path.name == "model.safetensors":
        return path.parent
    return path / "policy" if (path / "policy").is_dir() else path


def read(path: str | Path) -> SavedPolicy:
    """`path` is a policy's folder, a run's, a checkpoint file, or `OWNER/NAME` on the Hub."""
    folder = hub.download(path) if isinstance(path, str) and hub.is_hub_id(path) else user_path(path)
    folder = folder_of(folder)
    if folder.is_file():
        return _from_checkpoint(folder)
    for needed in ("config.json", "model.safetensors"):
        if not (folder / needed).is_file():
            hint = " A run keeps its best only if run.validate_every is set." * (folder.name == "best")
            raise InputError(f"{folder} holds no saved policy: {needed} is missing.{hint}")
    file = folder / "config.json"
    config = storage.parse_versioned(file.read_bytes(), file, FORMAT_VERSION)
    return _from_config(config, folder, lambda: upgrade.policy_weights(_weights_in(folder), config))


def _weights_in(folder: Path) -> dict[str, Any]:
    import safetensors.torch  # Slow to import.

    try:
        return safetensors.torch.load_file(folder / "model.safetensors")
    except SafetensorError as error:
        raise InputError(f"the policy in {folder} is damaged: {error!r}.") from error


def _from_checkpoint(file: Path) -> SavedPolicy:
    from llarp.storage import checkpoint_format  # Slow to import.

    try:
        state, tensors = checkpoint_format.decode(file.read_bytes(), file)
    except checkpoint_format.Damaged as error:
        raise InputError(f"{file} is no checkpoint, or is damaged ({error}).") from error
    config = upgrade.checkpoint_policy(state, file, FORMAT_VERSION)
    return _from_config(config, file, lambda: checkpoint_format.under("weights/", tensors))


def _from_config(config: dict[str, Any], source: Path, weights: Callable[[], dict[str, Any]]) -> SavedPolicy:
    try:
        config = upgrade.policy_config(config, source)
        skills = [(str(verb), str(argument)) for verb, argument in config["skills"]]
        interface = Interface.of(config["interface"])
        return SavedPolicy(
            source,
            upgrade.policy_settings(dict(config["settings"]), upgrade.idle_parts(skills, interface)),
            skills,
            config["history"],
            weights,
            dict(config["contents"]),
            dict(config["revisions"]),
            config["scores"],
            interface,
            dict(config["env_statistics"]),
            dict(config["translation"]),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the policy in {source} is damaged: {error!r}.") from error
