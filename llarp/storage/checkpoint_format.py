"""A checkpoint as bytes: safetensors with a JSON state and a checksum. See docs/formats.md."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from llarp.storage import upgrade
from llarp_base import storage

FORMAT_VERSION = 5


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, Tensor]


class Damaged(Exception):
    pass


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def encode(checkpoint: Checkpoint) -> bytes:
    text = json.dumps({"format_version": FORMAT_VERSION, **checkpoint.state}).encode()
    # Copies, since an extension's buffers may share their memory, which safetensors refuses.
    tensors = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in checkpoint.tensors.items()
    }
    tensors["state"] = _as_tensor(text)
    return safetensors.torch.save(tensors | {"sha256": _checksum(tensors)})


def decode(content: bytes, source: Path = Path("checkpoint")) -> Checkpoint:
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise Damaged(error) from error
    if "sha256" not in tensors or not torch.equal(tensors.pop("sha256"), _checksum(tensors)):
        raise Damaged("its checksum is wrong")
    state = storage.parse_versioned(tensors.pop("state").numpy().tobytes(), source, FORMAT_VERSION)
    # Views of the file's bytes may be unaligned, which can change how kernels round.
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    return Checkpoint(state, upgrade.checkpoint(state, tensors))


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(f"{key} {tensors[key].dtype} {list(tensors[key].shape)}".encode())
        if tensors[key].numel():
            digest.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return _as_tensor(digest.digest())
