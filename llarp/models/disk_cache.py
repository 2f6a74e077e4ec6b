"""What a frozen model has computed, kept between runs. Losing any of it only costs time."""

import hashlib
import json
import os
from contextlib import suppress
from importlib.metadata import version

import torch
from torch import Tensor

from llarp.common.devices import described
from llarp.common.memory import bytes_from_environment
from llarp.storage.checkpoint_format import Checkpoint, Damaged, decode, encode
from llarp_base import storage
from llarp_base.errors import InputError, RunError

_LAYOUT = 5
"""Raise it when a change to the code changes what is stored."""


class DiskCache:
    """One file for each batch, since a result's last bits depend on its batch. The least recently used go."""

    def __init__(self, premises: object, device: torch.device, precision: str) -> None:
        """`premises` is all else that the results depend on, as JSON values."""
        self._most_bytes = bytes_from_environment("LLARP_PREFILL_CACHE_MB", 2 << 30)
        self._folder = storage.cache_folder() / "prefill"
        self._device = device
        libraries = {name: version(name) for name in ("torch", "transformers")}
        self._premises = [_LAYOUT, premises, libraries, described(device, precision)]

    def read(self, batch: object) -> dict[str, Tensor] | None:
        file = self._folder / self._name(batch)
        with suppress(OSError, Damaged, InputError):
            tensors = decode(file.read_bytes()).tensors
            os.utime(file)
            return {name: tensor.to(self._device) for name, tensor in tensors.items()}
        return None

    def write(self, batch: object, tensors: dict[str, Tensor]) -> None:
        if sum(tensor.nbytes for tensor in tensors.values()) > self._most_bytes:
            return
        with suppress(OSError, RunError):
            # The results follow from users' instructions, so they are for no other account to read.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_atomically(self._folder / self._name(batch), encode(Checkpoint({}, tensors)))
            self._trim()

    def _name(self, batch: object) -> str:
        key = json.dumps([self._premises, torch.get_num_threads(), batch])
        return f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"

    def _trim(self) -> None:
        files = {file: file.stat() for file in self._folder.glob("*.safetensors")}
        kept = 0
        for file in sorted(files, key=lambda file: -files[file].st_mtime_ns):
            kept += files[file].st_size
            if kept > self._most_bytes:
                file.unlink(missing_ok=True)
