"""The ways in which people save a text file, and junk to put into one."""

import codecs

from hypothesis import strategies as st

AS_SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}

_WORDS = (
    "any",
    "all",
    "sofa",
    "apple",
    "fruit",
    "fridge handle",
    "AND",
    "FORALL",
    "holding(X)",
    "in(X, left drawer handle)",
    "\ud800",
)
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(_WORDS),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(_WORDS), inner, max_size=2),
    max_leaves=5,
)


def with_junk(data, tree, value):
    """`tree` with one of its values, at any depth, replaced."""
    if not (isinstance(tree, dict | list) and tree) or not data.draw(st.integers(0, 5).map(bool)):
        return value
    key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(min(len(tree), 4))))
    tree[key] = with_junk(data, tree[key], value)
    return tree
