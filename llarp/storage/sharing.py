"""Writes a policy, with its card, into a folder or onto the Hub. An edited card is never touched."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from torch import Tensor

from llarp.common.keywords import withholding
from llarp.storage import hub, local_paths, model_card, saved_policy
from llarp_base import storage
from llarp_base.errors import InputError

_CARD = "README.md"
_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_log = logging.getLogger(__name__)


class Shareable(Protocol):
    name_or_path: str | None
    scores: dict[str, Any] | None

    def config(self) -> dict[str, Any]: ...

    def saved_tensors(self) -> Mapping[str, Tensor]: ...


def save(policy: Shareable, path: str | Path) -> None:
    folder = storage.user_path(path)
    files = _files(*_weights_and_config(policy))
    saved_policy.check_replaceable(folder)
    storage.make_folder(folder)
    if _has_an_edited_card(folder):
        del files[_CARD]
        _warn_that_the_card_stays(str(folder))
    storage.write_together({folder / name: content for name, content in files.items()})


def push(policy: Shareable, name: str, private: bool | None, token: str | None) -> str:
    """Returns the commit's URL. Every check comes before the first file is sent."""
    weights, config = _weights_and_config(policy)
    files = _files(weights, local_paths.public_config(config))
    repository = hub.open_repository(name, token, private_if_new=private is not False)
    _check_visibility(repository, private)
    their_config = hub.read(repository, _CONFIG, token)
    _check_replaceable(repository, their_config)
    if model_card.is_edited(hub.read(repository, _CARD, token), their_config):
        del files[_CARD]
        _warn_that_the_card_stays(repository.name)
    url = hub.commit(repository, files, token)

    if policy.name_or_path:
        origin = saved_policy.folder_of(storage.user_path(policy.name_or_path))
        if _has_an_edited_card(origin):
            command = f"hf upload {repository.name} {origin / _CARD} {_CARD}"
            _log.warning("Warning: your edited card is not pushed. Check it for paths, then run: %s", command)
    return url


def _files(weights: bytes, config: Mapping[str, Any]) -> dict[str, bytes]:
    return {
        _CONFIG: storage.as_json(config, indent=1).encode(),
        _CARD: model_card.card(config).encode(errors="replace"),
        _WEIGHTS: weights,
    }


def _weights_and_config(policy: Shareable) -> tuple[bytes, dict[str, Any]]:
    """Scores are tied to the weights that they are first saved with, and are left out with any others.

    A policy's folder is made to be shared, so it lacks the text in its environment's keywords.
    """
    # Copies, since buffers may share their memory, which safetensors refuses.
    tensors = {name: x.detach().contiguous().clone() for name, x in policy.saved_tensors().items()}
    weights = safetensors.torch.save(tensors)
    config = policy.config()
    if policy.scores:
        digest = hashlib.sha256(weights).hexdigest()
        policy.scores.setdefault("weights_digest", digest)
        config["scores"] = policy.scores if policy.scores["weights_digest"] == digest else None
    config["history"] = list(map(withholding, config["history"]))
    return weights, config


def _check_visibility(repository: hub.Repository, private: bool | None) -> None:
    if private is not None and private != repository.is_private:
        visibility = "private" if repository.is_private else "public"
        raise InputError(
            f"{repository.name} exists and is {visibility}, so nothing was pushed with private={private}. "
            "Change its visibility in its settings on the Hub, or choose another name."
        )


def _check_replaceable(repository: hub.Repository, config: bytes | None) -> None:
    """A model of transformers has the same two names."""
    with suppress(ValueError):
        if config is not None and storage.has_keys(config, "skills"):
            return
    if taken := sorted(repository.files & {_CONFIG, _WEIGHTS}):
        raise InputError(
            f"{repository.name} holds something that is not a policy of llarp's, and the push would replace "
            f"its {' and '.join(taken)}. Choose another name."
        )


def _has_an_edited_card(folder: Path) -> bool:
    card, config = (
        file.read_bytes() if file.is_file() else None for file in (folder / _CARD, folder / _CONFIG)
    )
    return model_card.is_edited(card, config)


@cache
def _warn_that_the_card_stays(place: str) -> None:
    """Once, since a run saves at every checkpoint."""
    _log.warning(
        "Warning: %s of %s was edited, so it stays as it is. Its figures may be out of date.", _CARD, place
    )
