"""Which files a policy's frozen models are: a commit for each from the Hub, a digest for each local one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from llarp.models import vc1
from llarp.models.adapters import base_of, is_adapter
from llarp.models.checks import loading
from llarp.models.encoders import split_stage, timm_repository
from llarp.models.preprocessing import LIBRARY, Preprocessing, preprocessing_of
from llarp.models.random_weights import is_random
from llarp.models.settings import OWN, BackboneSettings
from llarp.storage import digests
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_CONFIG = ("config.json",)
_WEIGHTS = "model.safetensors", "pytorch_model.bin"


class Identity(NamedTuple):
    digests: dict[str, str]
    """By setting, such as `policy.language`."""
    revisions: dict[str, str]
    """By setting, such as `language`. A PEFT folder's base has a key such as `language_base`."""

    def commit(self, key: str) -> str | None:
        return self.revisions.get(key) or self.revisions.get(f"{key}_base")


class _Repository(NamedTuple):
    name: str
    revision: str | None
    files: tuple[str, ...]
    """It has one of them."""


def identify(settings: BackboneSettings, trained_with: Identity | None = None) -> Identity:
    """The backbones that a policy was `trained_with`, or an error. What that leaves open is the newest."""
    recorded = trained_with or Identity({}, {})
    found = Identity(local_digests(settings), hub_revisions(settings, recorded.revisions))
    check_same(settings, found, recorded)
    return found


def check_same(settings: BackboneSettings, found: Identity, trained_with: Identity) -> None:
    for key, name in settings.backbones().items():
        setting = f"policy.{key}"
        if trained_with.digests.get(setting) not in (None, found.digests.get(setting)):
            raise InputError(
                f"the files of {setting}={name} have changed since this policy was trained, or are gone. "
                "Put back those that it was trained with, or train a new policy."
            )
        # With a file of its own, VC-1 did not come from the Hub, whatever the cache held then.
        if key == "vision" and settings.vision_file and "policy.vision_file" in trained_with.digests:
            continue
        if (commit := trained_with.commit(key)) not in (None, found.commit(key)):
            raise InputError(
                f"this policy was trained with commit {commit} of a model on the Hub, and {setting}={name} "
                "is not that. Give that model, and move any local folder that has its name."
            )


def local_digests(settings: BackboneSettings) -> dict[str, str]:
    """A digest for each setting that names a model on this machine."""
    found = {}
    for key, name in settings.backbones().items():
        if not name or (key, name) == ("vision", OWN):
            continue
        if digest := digest_of(name, f"policy.{key}", preprocessing_of(settings)):
            found[f"policy.{key}"] = digest
    return found


def digest_of(name: str, setting: str, preprocessing: Preprocessing) -> str | None:
    path, stages = split_stage(name.removeprefix("local-dir:"))
    with loading("model", name, setting):
        places = dict.fromkeys([user_path(path), user_path(base_of(path).name)])
        digest = digests.of_model(*places, counts=preprocessing.is_digested)
    return f"{digest}:stage{'+'.join(map(str, stages))}" if digest and stages else digest


def hub_revisions(settings: BackboneSettings, recorded: Mapping[str, str]) -> dict[str, str]:
    """A commit for each model that comes from the Hub: the `recorded` one, or else the newest."""
    found = {}
    for key, name in (settings.language_models() | {"vision": settings.vision}).items():
        if not name or is_random(name) or (key, name) == ("vision", OWN):
            continue
        setting = f"policy.{key}"
        with loading("vision model" if key == "vision" else "language model", name, setting):
            repository = _vision_repository(settings) if key == "vision" else _language_repository(name)
        if repository:
            place = f"{key}_base" if is_adapter(name) else key
            found[place] = _commit(repository, recorded.get(place), setting)
    return found


def identify_one(name: str, setting: str) -> dict[str, str]:
    """The `commit` and the `digest` of a transformers model outside a policy, as far as it has them."""
    if is_random(name):
        return {}
    found = {"digest": digest} if (digest := digest_of(name, setting, LIBRARY)) else {}
    if repository := _language_repository(name):
        found["commit"] = _commit(repository, None, setting)
    return found


def _language_repository(name: str) -> _Repository | None:
    base = base_of(name)
    return None if user_path(base.name).exists() else _Repository(base.name, base.revision, _CONFIG)


def _vision_repository(settings: BackboneSettings) -> _Repository | None:
    name = split_stage(settings.vision)[0]
    if name in vc1.ARCHITECTURES:
        return None if settings.vision_file else _Repository(vc1.repository(name), None, (vc1.FILE,))
    if user_path(name.removeprefix("local-dir:")).is_dir():
        return None
    if "/" in name.removeprefix("timm/") or name.startswith(("hf-hub:", "hf_hub:")):
        repository, _, revision = re.sub(r"^hf.hub:", "", name).partition("@")
        return _Repository(repository, revision or None, _CONFIG)
    # For a model that it knows by name, timm fetches the weights alone.
    if known := timm_repository(name):
        return _Repository(known, None, _WEIGHTS)
    if not preprocessing_of(settings).needs_commit:
        return None
    raise InputError(
        f"timm has no weights of {name} on the Hub, so no commit could be recorded. Give a folder from "
        f"timm's save_for_hf as policy.vision, or random:{name}."
    )


def _commit(repository: _Repository, recorded: str | None, setting: str) -> str:
    kind = "vision model" if setting == "policy.vision" else "language model"
    for_a_copy = "policy.vision_file" if repository.files == (vc1.FILE,) else setting
    try:
        with loading(kind, repository.name, for_a_copy):
            return _snapshot(repository, recorded or repository.revision).name
    except InputError as error:
        if recorded is None:
            raise
        raise InputError(
            f"this policy was trained with {setting} at commit {recorded}, which is not in the Hub's cache "
            f"and could not be fetched: {error}"
        ) from error


def _snapshot(repository: _Repository, revision: str | None) -> Path:
    """Its folder in the Hub's cache, which is named after its commit."""
    *others, last = repository.files
    for file in others:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(repository.name, file, revision=revision)).parent
    return Path(hf_hub_download(repository.name, last, revision=revision)).parent
