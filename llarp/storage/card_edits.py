"""Brings a model card up to date, and keeps what its author has done to it.

The config.json beside a card says what was generated for it. Those lines are ours to replace, and
all others are the author's. What the author has deleted stays deleted.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llarp.storage import model_card
from llarp.storage.model_card import Facts

_EARLIER = "Edited rows of an earlier version of this table, which may not be true of these weights:"
_COMMENT = re.compile(r"<!-- llarp writes this card again .*? keep your edits\. -->")
_TABLE = re.compile(r"^\|.*(\n\|.*)+", re.MULTILINE)


class Card(NamedTuple):
    text: str
    facts: Facts
    """What was generated for it. They are empty if that is not known."""

    @property
    def is_edited(self) -> bool:
        return self.revised(self.facts) != model_card.card(self.facts)

    def own_lines(self) -> set[str]:
        """The author's."""
        generated = model_card.card(self.facts).splitlines()
        return set(self.revised(self.facts).splitlines()) - set(generated)

    def revised(self, new: Facts) -> str:
        old = self.facts
        text = _COMMENT.sub(model_card.COMMENT, self.text)
        if not any(old) and model_card.COMMENT not in text:
            return text  # Nothing says that any of it was generated.
        text = _replaced(text, old.metadata, new.metadata)
        text = _replaced(text, old.kind, new.kind)
        text = _replaced(text, old.terms, new.terms)
        if old.backbones != new.backbones:
            text = _with_table(text, model_card.BACKBONES, "", old.backbones, new.backbones)
        if old.training != new.training:
            text = _with_table(text, model_card.TRAINING, model_card.NOT_TRAINED, old.training, new.training)
        if (old.training, old.scores) == (new.training, new.scores):
            return _replaced(text, old.notes, new.notes)
        if old.notes:
            text = re.sub(rf"{re.escape(old.notes)}\s*", "", text, count=1)
        scores = f"{new.notes}\n\n{new.scores}".strip()
        heading = model_card.RETURNS if "| Return |" in (old.scores + scores) else model_card.SCORES
        return _with_table(text, heading, model_card.NOT_EVALUATED, old.scores, scores)


def _replaced(text: str, old: str, new: str) -> str:
    return text.replace(old, new, 1) if old else text


def _with_table(text: str, heading: Sequence[str], placeholder: str, old: str, new: str) -> str:
    """`new` takes the place of the table `old`, or of the sentence that stands for a table with no rows."""
    if placeholder and placeholder in text:
        before, _, after = text.partition(placeholder)
        return _joined(before, new, after)
    generated = [_cells(row) for row in old.splitlines()[2:]]
    table = _find_table(text, heading, generated)
    if table is None:
        return text
    its_heading, rule, *rows = table[0].split("\n")
    edited = [row for row in rows if _cells(row) not in generated]
    if edited or _cells(its_heading) != list(heading):
        new += "\n".join(["", "", _EARLIER, "", its_heading, rule, *edited])
    return _joined(text[: table.start()], new, text[table.end() :])


def _find_table(text: str, heading: Sequence[str], generated: list[list[str]]) -> re.Match[str] | None:
    """The one with the most `generated` rows, or else the first with these columns."""

    def likeness(table: re.Match[str]) -> tuple[int, bool]:
        rows = [_cells(row) for row in table[0].split("\n")]
        return sum(row in generated for row in rows), set(heading) <= set(rows[0])

    tables = [
        table for table in _TABLE.finditer(text) if not text.endswith(f"{_EARLIER}\n\n", 0, table.start())
    ]
    return max((table for table in tables if any(likeness(table))), key=likeness, default=None)


def _cells(row: str) -> list[str]:
    """An editor's padding and escapes change no cell."""
    return [cell.strip().replace("\\", "") for cell in row.strip().strip("|").split("|")]


def _joined(before: str, paragraphs: str, after: str) -> str:
    rest = after.lstrip(" ").lstrip("\n")
    return f"{before}{paragraphs}\n" + (f"\n{rest}" if rest else "")
