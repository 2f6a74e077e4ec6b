"""Named settings. A preset is a YAML file whose first line says what it is, and may start from another.

Its sections that are named in `KINDS` hold further settings, for environments of that kind.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

from llarp.common.interface import Interface
from llarp.config import installed, words
from llarp_base.errors import unknown
from llarp_base.textfiles import Entry


def presets_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


_GROUPS = {
    "The paper's adapter, frozen model and MLP decoder; only `paper` has nothing else": presets_in(
        Path(__file__).parent
    )
} | {
    module.PRESETS_ARE: presets_in(Path(str(module.__file__)).with_name("presets"))
    for module in installed.modules("settings")
}
PRESETS = {name: path for group in _GROUPS.values() for name, path in group.items()}
"""Those of `llarp train`."""
DEFAULT = "llarp" if "llarp" in PRESETS else "llarp_mlp"
DEFAULT_WITH_ENV = "any_env"
KINDS: dict[str, Callable[[Interface], object]] = {
    "with_numbers_as_actions": lambda interface: interface.centre,
    "with_a_camera": lambda interface: interface.cameras,
    "with_texts_as_actions": lambda interface: interface.offers_texts,
}


def read(name: object, presets: Mapping[str, Path] = PRESETS) -> words.Flat:
    """`name` is as it was typed or written."""
    text = words.text_of(name)
    if text not in presets:
        with name.blamed() if isinstance(name, Entry) else nullcontext():
            raise unknown("preset", text, presets)
    own = words.read_yaml(presets[text])
    base = read(own.pop("preset"), presets) if "preset" in own else {}
    return words.overlaid(base, own)


def for_interface(preset: words.Flat, interface: Interface | None) -> words.Flat:
    """With the sections that apply in place of them all. None does before the environment is known."""
    found = {key: value for key, value in preset.items() if key.partition(".")[0] not in KINDS}
    for kind in (kind for kind, applies in KINDS.items() if interface and applies(interface)):
        found |= {key.partition(".")[2]: x for key, x in preset.items() if key.startswith(f"{kind}.")}
    return found


def listing() -> str:
    """For `--help`."""
    lines = ["presets:"]
    for title, group in _GROUPS.items():
        lines.append(f"  {title}")
        for name, path in group.items():
            first_line = path.read_text("utf-8").partition("\n")[0]
            lines.append(f"    {name:<15}{first_line.removeprefix('# ')}")
    return "\n".join(lines)
