"""Policies on the Hugging Face Hub."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from llarp_base.errors import InputError


def is_hub_id(name: str) -> bool:
    """`mine/typo` is a wrong path, and no one's repository, if there is a folder `mine`."""
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?", name)
    return bool(found and found[1] != "runs" and not os.path.exists(found[1]))


def download(name: str) -> Path:
    """The folder, in the Hub's cache, of `OWNER/NAME` or `OWNER/NAME@REVISION`."""
    from huggingface_hub import hf_hub_download  # Slow to import.

    repository, _, revision = name.partition("@")
    with _explained(f"there is no folder {name}, and no such policy could be had from the Hub"):
        folder = Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent
        # A snapshot's folder is named after its commit, so all files are of that one.
        hf_hub_download(repository, "model.safetensors", revision=folder.name)
    return folder


class Repository(NamedTuple):
    """As it is at one commit."""

    name: str
    commit: str | None
    is_private: bool
    files: set[str]


def open_repository(name: str, token: str | None, *, private_if_new: bool) -> Repository:
    """Makes it if there is none. One that exists keeps its visibility."""
    from huggingface_hub import HfApi  # Slow to import.

    api = HfApi(token=token)
    with _explained(f"cannot push to {name}"):
        full_name = api.create_repo(name, private=private_if_new, exist_ok=True).repo_id
        info = api.model_info(full_name)
    return Repository(full_name, info.sha, bool(info.private), {f.rfilename for f in info.siblings or ()})


def read(repository: Repository, file: str, token: str | None) -> bytes | None:
    from huggingface_hub import hf_hub_download  # Slow to import.

    if file not in repository.files:
        return None
    with tempfile.TemporaryDirectory() as cache, _explained(f"cannot read {file} of {repository.name}"):
        path = hf_hub_download(
            repository.name, file, revision=repository.commit, token=token, cache_dir=cache
        )
        return Path(path).read_bytes()


def commit(repository: Repository, files: Mapping[str, bytes], token: str | None) -> str:
    """Returns the commit's URL. The Hub rejects it if the repository has changed since it was opened."""
    from huggingface_hub import CommitOperationAdd, HfApi  # Slow to import.

    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    with _explained(f"cannot push to {repository.name}"):
        made = HfApi(token=token).create_commit(
            repository.name,
            additions,
            commit_message="Add a policy for llarp",
            parent_commit=repository.commit,
        )
    return str(made.commit_url)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's failures share no base class.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == HTTPStatus.PRECONDITION_FAILED:
            raise InputError(f"{failure}: someone has committed to it meanwhile. Push again.") from error
        cause = " ".join(str(error).split())
        raise InputError(
            f"{failure}. Check the name, the network and `hf auth login`. ({cause:.400})"
        ) from error
