"""Reads the text files that people write, and keeps track of where each value stands in them."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import yaml

from llarp_base.errors import InputError, blame, unknown

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 48
MAX_YAML_VALUES = 100_000
MAX_LINE_CHARACTERS = 1 << 20
_ENDINGS = ".", "?", "!", "。", "？", "！"  # noqa: RUF001
_COMMENT = re.compile(r"[ \t]+(#.*)")


class Entry(NamedTuple):
    """A YAML value. Scalars stay text, so that `no` or `1.10` can mean what its reader expects."""

    value: "dict[str, Entry] | list[Entry] | str | None"
    where: str
    is_quoted: bool = False
    comment: str = ""
    """What follows an unquoted value on its line, from the `#` on."""
    in_brackets: bool = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with blame(self.where):
            yield

    def error(self, cause: object) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def text(self) -> str:
        if self.value is None:
            raise self.error("the value is missing.")
        if not isinstance(self.value, str):
            raise self.error("expected text. Put it in quotes if it begins with { or holds ': '.")
        return self.value

    def sentence(self) -> str:
        """Text that is refused if a comment reads like the rest of it."""
        text = self.text()
        goes_on = not text.endswith(_ENDINGS) and re.match(r"#[^\s#]|.*\{", self.comment)
        if goes_on or re.match(r"# ?\d", self.comment):
            raise self.error(
                f"YAML takes {self.comment[:60]!r} for a comment, which leaves {text[-60:]!r}. Put the text "
                "in quotes, or the comment on a line of its own."
            )
        return text

    def sentences(self) -> list["Entry"]:
        """`items`, which are refused if they read like one sentence that YAML has split at a comma."""
        for first, second in pairwise(self.items()):
            if self.in_brackets and not (first.is_quoted or second.is_quoted):
                one = first.text()
                other = second.text()
                are_alike = all(t[0].isupper() and t.count(" ") > 1 for t in (one, other))
                if not (one.endswith(_ENDINGS) or (are_alike and not other.endswith(_ENDINGS))):
                    raise first.error(
                        f"inside [ ], a comma ends the item, here after {one[-60:]!r}. Put each sentence in "
                        "quotes, or on its own line."
                    )
        return self.items()

    def items(self) -> list["Entry"]:
        """A single value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    def fields(self, allowed: Collection[str] | None = None) -> dict[str, "Entry"]:
        if not isinstance(self.value, dict | None):
            raise self.error("expected 'key: value' lines.")
        for key, entry in (self.value or {}).items():
            if allowed is not None and key not in allowed:
                raise entry.error(unknown("key", key, allowed))
        return self.value or {}


def lines(path: Path, most_bytes: int) -> Iterator[tuple[int, str]]:
    """Numbered lines of UTF-8 or UTF-16, with any line ending."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20:,} MiB.")
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters."
                    )
                yield number, line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8. Save the file as UTF-8.") from error


def read_yaml(path: Path) -> Entry:
    return parse_yaml("".join(line for _, line in lines(path, MAX_YAML_BYTES)), str(path))


def parse_yaml(text: str, path: str) -> Entry:
    """`path` is what messages call the text."""
    left = MAX_YAML_VALUES

    def convert(node: yaml.Node, line: int, depth: int) -> Entry:
        nonlocal left
        where = f"{path}, line {line + 1}"
        left = left - 1
        if depth > MAX_YAML_DEPTH or left < 0:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            items = [convert(item, item.start_mark.line, depth + 1) for item in node.value]
            return Entry(items, where, in_brackets=bool(node.flow_style))
        if isinstance(node, yaml.ScalarNode):
            with blame(where):
                # JSON writes an emoji as two escapes, which YAML leaves apart.
                joined = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            after = None if node.style else _COMMENT.match(text, node.end_mark.index)
            value = None if node.tag.endswith(":null") else joined
            return Entry(value, where, bool(node.style), after[1] if after else "")
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            name = convert(key, key.start_mark.line, depth + 1)
            entry = convert(value, key.start_mark.line, depth + 1)
            if key.tag.endswith(":merge"):
                for source in reversed(entry.items()):
                    merged |= source.fields()
            elif own.setdefault(name.text(), entry) is not entry:
                raise name.error(f"{name.text()!r} is given twice.")
        return Entry(merged | own, where)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return Entry(None, path) if root is None else convert(root, root.start_mark.line, 0)
    except RecursionError:
        raise InputError(
            f"{path} is beyond the limit of {MAX_YAML_DEPTH} levels or {MAX_YAML_VALUES:,} values."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces." if "\\t" in str(error.problem) else ""
        if "\xa0" in "".join(text.splitlines()[:line]):
            hint += " There is a non-breaking space at or before it; type a plain one."
        raise InputError(f"{path}, line {line}: this is not valid YAML ({error.problem}).{hint}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: YAML does not allow the control character there.") from error
