"""A YAML file of a user's own families, wordings and splits. See docs/benchmark.md."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from language_rearrangement.catalogue import CATEGORIES, HELD_OUT_CATEGORIES, PLACE_NAMES, TRAINING_CATEGORIES
from language_rearrangement.episodes.families import Family, builtin_families
from language_rearrangement.episodes.generator import Generated
from language_rearrangement.episodes.record import Episode
from language_rearrangement.episodes.scenes import Scenes
from language_rearrangement.episodes.splits import AGGREGATES, SPLITS, TRAINING_FAMILIES, Split
from language_rearrangement.episodes.written_family import WrittenFamily, read_family
from llarp_base.errors import InputError, unknown
from llarp_base.storage import user_path
from llarp_base.textfiles import Entry, read_yaml

_T = TypeVar("_T")
_CATEGORIES = {"training": TRAINING_CATEGORIES, "held_out": HELD_OUT_CATEGORIES, "all": CATEGORIES}
_SLOT_OR_NAME = re.compile(rf"\{{\w+\}}|\b(?:{'|'.join(CATEGORIES + PLACE_NAMES)})\b", re.IGNORECASE)
_LAYOUTS = {"new": True, "training": False}


class TaskFile:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        parts = read_yaml(self.path).fields(("families", "training", "splits"))
        if not any(part.value for key, part in parts.items() if key != "families"):
            raise InputError(f"{self.path} must list its families under 'training' or 'splits'.")
        none = Entry(None, "")
        self._own = {name: read_family(name, e) for name, e in parts.get("families", none).fields().items()}
        self._families: dict[str, Family] = builtin_families() | {
            n: own.family for n, own in self._own.items()
        }
        self.training = TRAINING_FAMILIES | self._weights(parts.get("training", none))
        """The nine training families, and the file's. A weight of 0 leaves one out."""
        self.training = {name: weight for name, weight in self.training.items() if weight}
        if not self.training:
            raise parts["training"].error("every family has the weight 0.")
        self.splits = {
            name: self._split(name, entry) for name, entry in parts.get("splits", none).fields().items()
        }
        self._check_training(parts.get("training", none))

    def training_episodes(
        self, count: int, scenes: Scenes, seed: int = 0, name_held_out: bool = False
    ) -> Sequence[Episode]:
        split = SPLITS["train"]._replace(families=self.training, names_held_out=name_held_out)
        return Generated(f"training/{seed}", "train", split, count, scenes, self._families)

    def evaluation_episodes(self, split: str, count: int, seed: int, scenes: Scenes) -> Sequence[Episode]:
        if split not in (known := SPLITS | self.splits):
            raise unknown("split", split, known)
        return Generated(f"{split}/{seed}", split, known[split], count, scenes, self._families)

    def where(self, family: str) -> str:
        return self._own[family].where if family in self._own else str(self.path)

    def own_training_samples(self, count: int, scenes: Scenes) -> Iterable[Episode]:
        for name in (name for name in self.training if name in self._own):
            split = SPLITS["train"]._replace(families={name: 1})
            yield from Generated(f"training/{name}", "(training)", split, count, scenes, self._families)

    def _weights(self, entry: Entry) -> dict[str, float]:
        """From a list of names, or from names with their weights."""
        listed = (
            {e.text(): e._replace(value="1") for e in entry.items()}
            if not isinstance(entry.value, dict)
            else entry.value
        )
        weights = {}
        for name, weight in listed.items():
            if name not in self._families:
                raise weight.error(unknown("family", name, self._families))
            with weight.blamed():
                weights[name] = _number(weight.value)
        return weights

    def _split(self, name: str, entry: Entry) -> Split:
        if name in (*SPLITS, *AGGREGATES, "training"):
            raise entry.error(f"{name!r} is a split of the benchmark. Choose another name.")
        fields = entry.fields(("families", "layouts", "categories", "seen"))
        if not any((weights := self._weights(fields.get("families", entry._replace(value=None)))).values()):
            raise entry.error("a split needs 'families'.")
        if not _choice(fields.get("seen"), {"false": False, "true": True}):
            for family in weights:
                if (shared := self._shared_wording([family], self.training)) is not None:
                    raise entry.error(
                        f"{name} would leak into training, which also has {shared!r}. Reword it, or write "
                        "'seen: true' if the split is meant to test what was trained."
                    )
        return Split(
            weights,
            None,
            _choice(fields.get("layouts"), _LAYOUTS),
            _choice(fields.get("categories"), _CATEGORIES),
        )

    def _check_training(self, training: Entry) -> None:
        held_out = [name for name in builtin_families() if name not in TRAINING_FAMILIES]
        for name in self.training:
            own: WrittenFamily | None = self._own.get(name)
            entry = training.value.get(name, training) if isinstance(training.value, dict) else training
            if (own.like if own else name) in held_out:
                raise entry.error(
                    f"{name} is one of the benchmark's evaluation tasks, so it would leak into training."
                )
            if (shared := self._shared_wording([name], held_out)) is not None:
                raise entry.error(f"{shared!r} is one of the benchmark's evaluation wordings. Reword it.")
            if own and (named := sorted(own.categories & set(HELD_OUT_CATEGORIES))):
                raise entry.error(
                    f"{name} names the held-out category {named[0]!r}, so it would leak into training."
                )

    def _shared_wording(self, some: Iterable[str], others: Iterable[str]) -> str | None:
        theirs = {self._gist(name, wording) for name in others for wording in self._families[name].wordings}
        pairs = ((name, wording) for name in some for wording in self._families[name].wordings)
        return next((wording for name, wording in pairs if self._gist(name, wording) in theirs), None)

    def _gist(self, family: str, wording: str) -> tuple[str, ...]:
        """Wordings are the same if only case, punctuation, articles, or the objects and places differ."""
        if family not in self._own or self._own[family].like:
            wording = re.sub(r"\{(?:description|need|side)\}", "described", wording)
        marked = _SLOT_OR_NAME.sub(" 0 ", wording).casefold()
        words = "".join(" " if unicodedata.category(c)[0] == "P" else c for c in marked).split()
        return tuple(word for word in words if word not in ("a", "an", "the"))


def _number(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1e9:
        raise InputError("a weight must be a number, 0 or more.")
    return number


def _choice(entry: Entry | None, choices: Mapping[str, _T]) -> _T:
    """The first is the default."""
    if entry is None:
        return next(iter(choices.values()))
    if entry.text().lower() not in choices:
        raise entry.error(unknown("value", entry.text(), choices))
    return choices[entry.text().lower()]
