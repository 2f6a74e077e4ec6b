"""Writes a policy, with its card, into a folder or a repository on the Hub."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
from torch import Tensor

from llarp.common.keywords import WITHHELD, shareable, withholding
from llarp.storage import hub, model_card, saved_policy
from llarp.storage.card_edits import Card
from llarp.storage.local_paths import LocalPaths
from llarp.storage.model_card import Facts
from llarp_base import storage
from llarp_base.errors import InputError

_CARD = "README.md"
_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"


class Shareable(Protocol):
    folders: list[Path]
    scores: dict[str, Any] | None

    def config(self) -> dict[str, Any]: ...

    def saved_tensors(self) -> Mapping[str, Tensor]: ...


def save(policy: Shareable, path: str | Path) -> None:
    folder = storage.user_path(path)
    weights, config = _weights_and_config(policy)
    facts = model_card.facts_of(config)
    saved_policy.check_replaceable(folder)
    storage.make_folder(folder)

    files: dict[Path, bytes] = {folder / _CONFIG: _as_json(config), folder / _WEIGHTS: weights}
    card = _card_in(folder)
    if card is None:
        # A copy takes the author's edits along. A later stage of a run does not.
        earlier = _latest_card(policy.folders)
        is_copy = earlier is not None and earlier.facts.training == facts.training
        files[folder / _CARD] = _encoded(
            earlier.revised(facts) if earlier and is_copy else model_card.card(facts)
        )
    elif card.revised(facts) != card.text:
        files[folder / _CARD] = _encoded(card.revised(facts))
    storage.write_together(files)
    policy.folders.append(folder.resolve())


def push(policy: Shareable, name: str, private: bool | None, token: str | None) -> str:
    """Returns the commit's URL. Every check comes before the first file is sent."""
    weights, config = _weights_and_config(policy)
    paths = LocalPaths(config)
    config = paths.public_config()
    facts = model_card.facts_of(config)
    local = _latest_card(policy.folders)
    ours = Card(paths.hidden(local.revised(facts)) if local else model_card.card(facts), facts)
    try:
        ours.text.encode()
    except UnicodeError as error:
        raise InputError(f"the policy's {_CARD} is not UTF-8. Save the file as UTF-8.") from error

    repository = hub.open_repository(name, token, private_if_new=private is not False)
    _check_visibility(repository, private)
    their_config = hub.read(repository, _CONFIG, token)
    _check_replaceable(repository, their_config)
    their_card = hub.read(repository, _CARD, token)

    text = ours.text
    is_ours = True
    if their_card is not None:
        theirs = _card(their_card, their_config)
        was_ours = json.loads(their_config or "{}").get("card_digest") == _digest(their_card)
        if not ours.is_edited and theirs.is_edited:
            text = theirs.revised(facts)
            is_ours = was_ours
        elif not (was_ours or theirs.own_lines() <= set(text.splitlines())):
            raise InputError(
                f"{_CARD} of {repository.name} has lines that the policy's own {_CARD} lacks, and llarp did "
                "not push them. Copy them into the policy's, or delete that file on the Hub."
            )
    # A later push may replace the card only while it is still the one that was sent from a policy's folder.
    config["card_digest"] = _digest(_encoded(text)) if is_ours else None
    files = {_CONFIG: _as_json(config), _WEIGHTS: weights}
    if their_card is None or text != _decoded(their_card):
        files[_CARD] = _encoded(text)
    return hub.commit(repository, files, token)


def _weights_and_config(policy: Shareable) -> tuple[bytes, dict[str, Any]]:
    """Scores are tied to the weights that they are first saved with, and are left out with any others.

    A policy's folder is made to be shared, so it lacks the text in its environment's keywords.
    """
    # Copies, since buffers may share their memory, which safetensors refuses.
    tensors = {name: x.detach().contiguous().clone() for name, x in policy.saved_tensors().items()}
    weights = safetensors.torch.save(tensors)
    config = policy.config()
    if policy.scores:
        digest = _digest(weights)
        policy.scores.setdefault("weights_digest", digest)
        config["scores"] = policy.scores if policy.scores["weights_digest"] == digest else None
    if config["scores"]:
        notes = [_without_keywords(note, config["history"]) for note in config["scores"]["notes"]]
        config["scores"] = config["scores"] | {"notes": notes}
    config["history"] = list(map(withholding, config["history"]))
    return weights, config


def _without_keywords(note: str, history: Sequence[Mapping[str, Any]]) -> str:
    """Earlier releases wrote them into the notes on the scores."""
    for run in history:
        for key, shown in shareable(run).items():
            if shown == WITHHELD:
                note = note.replace(f"{key}={run['env_kwargs'][key]}", f"{key}={WITHHELD}")
    return note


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


def _latest_card(folders: Sequence[Path]) -> Card | None:
    return next(filter(None, map(_card_in, reversed(folders))), None)


def _card_in(folder: Path) -> Card | None:
    if not (folder / _CARD).exists():
        return None
    config = (folder / _CONFIG).read_bytes() if (folder / _CONFIG).exists() else None
    return _card((folder / _CARD).read_bytes(), config)


def _card(content: bytes, config: bytes | None) -> Card:
    """Without a config.json that says what was generated, every line counts as the author's."""
    facts = Facts()
    with suppress(ValueError, LookupError, TypeError):
        facts = model_card.facts_of(json.loads(config or "{}"))
    return Card(_decoded(content), facts)


def _decoded(content: bytes) -> str:
    """Bytes that are not UTF-8 come back as they were, since a card must never stop a run."""
    return content.decode(errors="surrogateescape").replace("\r\n", "\n")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _as_json(config: Mapping[str, Any]) -> bytes:
    return storage.as_json(config, indent=1).encode()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
