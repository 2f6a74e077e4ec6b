"""Checkpoint files: safetensors with a JSON state and a checksum. See docs/formats.md."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from language_rearrangement import storage
from language_rearrangement.errors import InputError
from llarp.training import checkpoint_files

FORMAT_VERSION = 2
_KEPT = 2
_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, Tensor]


class _Damaged(Exception):
    pass


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def encode(checkpoint: Checkpoint) -> bytes:
    text = json.dumps({"format_version": FORMAT_VERSION, **checkpoint.state}).encode()
    tensors = {key: tensor.cpu().contiguous() for key, tensor in checkpoint.tensors.items()}
    tensors["state"] = _as_tensor(text)
    return safetensors.torch.save(tensors | {"sha256": _checksum(tensors)})


def decode(content: bytes, source: Path = Path("checkpoint")) -> Checkpoint:
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise _Damaged(error) from error
    if "sha256" not in tensors or not torch.equal(tensors.pop("sha256"), _checksum(tensors)):
        raise _Damaged("its checksum is wrong")
    state = storage.parse_versioned(tensors.pop("state").numpy().tobytes(), source, FORMAT_VERSION)
    # Views of the file's bytes may be unaligned, which can change how kernels round.
    return Checkpoint(state, {key: tensor.clone() for key, tensor in tensors.items()})


def save(folder: Path, updates: int, checkpoint: Checkpoint) -> None:
    storage.make_folder(folder)
    storage.write_atomically(checkpoint_files.path_of(folder, updates), encode(checkpoint))
    for old in [path for n, path in checkpoint_files.newest_first(folder).items() if n <= updates][_KEPT:]:
        old.unlink()


def newest_whole(folder: Path) -> bytes | None:
    """The newest checkpoint that is not damaged. Newer ones are set aside, or they would displace it."""
    damaged: dict[Path, Exception] = {}
    for path in checkpoint_files.newest_first(folder).values():
        try:
            decode(content := path.read_bytes(), path)
        except (_Damaged, OSError) as error:
            damaged[path] = error
            continue
        for newer, cause in damaged.items():
            _log.warning("Warning: %s is damaged (%s). Falling back to %s.", newer, cause, path.name)
            newer.replace(newer.with_suffix(".damaged"))
        return content
    if damaged:
        causes = "; ".join(f"{path.name}: {cause}" for path, cause in damaged.items())
        raise InputError(f"every checkpoint in {folder} is damaged ({causes}). Choose another run.dir.")
    return None


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(f"{key} {tensors[key].dtype} {list(tensors[key].shape)}".encode())
        digest.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return _as_tensor(digest.digest())
