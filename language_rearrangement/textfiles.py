"""Reads the text files that people write, and keeps track of where each value stands in them."""

import codecs
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from language_rearrangement.errors import InputError, blame, unknown

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH, MAX_YAML_VALUES = 48, 100_000
MAX_LINE_CHARACTERS = 1 << 20
_UNDECODED = re.compile("[\ud800-\udfff\0]")


class Entry(NamedTuple):
    """A YAML value. Scalars stay text, so that `no` or `1.10` can mean what its reader expects."""

    value: "dict[str, Entry] | list[Entry] | str | None"
    where: str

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
    """Numbered lines of UTF-8, or of UTF-16 with a byte-order mark."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20:,} MiB.")
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters."
                    )
                if not (line.isascii() and "\0" not in line) and _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.")
                yield number, line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is damaged UTF-16. Save it as UTF-8.") from error


def read_yaml(path: Path) -> Entry:
    text = "".join(line for _, line in lines(path, MAX_YAML_BYTES))
    left = MAX_YAML_VALUES

    def convert(node: yaml.Node, line: int, depth: int) -> Entry:
        nonlocal left
        where, left = f"{path}, line {line + 1}", left - 1
        if depth > MAX_YAML_DEPTH or left < 0:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            return Entry([convert(item, item.start_mark.line, depth + 1) for item in node.value], where)
        if not isinstance(node, yaml.MappingNode):
            with blame(where):
                # JSON writes an emoji as two escapes, which YAML leaves apart.
                joined = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return Entry(None if node.tag.endswith(":null") else joined, where)
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            name, entry = (
                convert(key, key.start_mark.line, depth + 1),
                convert(value, key.start_mark.line, depth + 1),
            )
            if key.tag.endswith(":merge"):
                for source in reversed(entry.items()):
                    merged |= source.fields()
            elif own.setdefault(name.text(), entry) is not entry:
                raise name.error(f"{name.text()!r} is given twice.")
        return Entry(merged | own, where)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return Entry(None, str(path)) if root is None else convert(root, root.start_mark.line, 0)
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
