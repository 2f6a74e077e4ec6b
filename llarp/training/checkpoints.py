"""Saves a run's checkpoints, and finds the one to resume from."""

import logging
from pathlib import Path

from llarp.storage import numbered
from llarp.storage.checkpoint_format import Checkpoint, Damaged, decode, encode
from llarp.training import checkpoint_files
from llarp_base import storage
from llarp_base.errors import InputError

_KEPT = 2
_log = logging.getLogger(__name__)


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
        except (Damaged, OSError) as error:
            damaged[path] = error
            continue
        for newer, cause in damaged.items():
            _log.warning("Warning: %s is damaged (%s). Falling back to %s.", newer, cause, path.name)
            numbered.set_aside(newer, f"{newer.stem}.damaged")
        return content
    if damaged:
        causes = "; ".join(f"{path.name}: {cause}" for path, cause in damaged.items())
        raise InputError(f"every checkpoint in {folder} is damaged ({causes}). Choose another run.dir.")
    return None
