"""Which files of a folder are a run's own checkpoints. Any other, even a copy of one, is left alone."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open


def path_of(folder: Path, updates: int) -> Path:
    return folder / f"update-{updates:08d}.safetensors"


def newest_first(folder: Path) -> dict[int, Path]:
    """By their number of updates."""
    numbered = {
        int(found[1]): path
        for path in folder.glob("update-*.safetensors")
        if (found := re.fullmatch(r"update-([0-9]{8}|[1-9][0-9]{8,})\.safetensors", path.name))
    }
    return {n: numbered[n] for n in sorted(numbered, reverse=True) if _updates_in(numbered[n]) in (n, None)}


def _updates_in(path: Path) -> int | None:
    """None if it is damaged."""
    try:
        with safe_open(path, framework="numpy") as file:
            return int(json.loads(file.get_tensor("state").tobytes())["progress"]["updates"])
    except (SafetensorError, OSError, ValueError, LookupError, TypeError):
        return None
