"""Named settings. A preset is a YAML file whose first line says what it is, and may start from another."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from llarp.config import words
from llarp_base.errors import unknown
from llarp_base.textfiles import Entry

DEFAULT = "llarp"
_HERE = Path(__file__).parent
_FOLDERS = {
    "LLaRP with the tied decoder": _HERE / "tied",
    "Skills as words, and a VLM's own eyes": _HERE / "vlm",
    "The paper's architecture": _HERE / "paper",
    "The paper's baselines, with the tied decoder": _HERE / "baselines",
    "The guided agent, which has a second model and hand-written rules, and is not LLaRP": (
        _HERE.parents[1] / "methods/guided/presets"
    ),
}


def presets_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


PRESETS = {name: path for folder in _FOLDERS.values() for name, path in presets_in(folder).items()}
"""Those of `llarp train`."""


def read(name: object, presets: Mapping[str, Path] = PRESETS) -> words.Flat:
    """`name` is as it was typed or written."""
    text = words.text_of(name)
    if text not in presets:
        with name.blamed() if isinstance(name, Entry) else nullcontext():
            raise unknown("preset", text, presets)
    own = words.read_yaml(presets[text])
    base = read(own.pop("preset"), presets) if "preset" in own else {}
    return words.overlaid(base, own)


def listing() -> str:
    """For `--help`."""
    lines = []
    for title, folder in _FOLDERS.items():
        presets = presets_in(folder)
        if presets:
            lines.append(f"  {title}")
        for name, path in presets.items():
            first_line = path.read_text("utf-8").partition("\n")[0]
            lines.append(f"    {name:<19}{first_line.removeprefix('# ')}")
    return "\n".join(["presets:", *lines])
