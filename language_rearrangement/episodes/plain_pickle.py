"""Reads pickles of plain containers and numeric NumPy arrays, and nothing else.

The few NumPy globals that the official files name are answered by the stand-ins below, so a file
never calls into NumPy with arguments of its own choosing.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llarp_base.errors import InputError

MAX_FILE_BYTES = 4 << 30


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise InputError(f"it holds an array of type {code[:20]!r}; only numbers are allowed.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    values: NDArray[Any]

    def __init__(self, *_placeholder: object) -> None:
        pass

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes]) -> None:
        _, shape, dtype, fortran, data = state
        self.values = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if fortran else "C")


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, dtype.dtype).item()


_GLOBALS: dict[tuple[str, str], Callable[..., object]] = {
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy._core.multiarray", "scalar"): _scalar,
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _GLOBALS:
            raise InputError(
                f"it asks for {module}.{name}, and an episode file may only hold plain containers "
                "and NumPy arrays (pickle protocol 3 or 4). Nothing in it was run."
            )
        stand_in = _GLOBALS[module, name]
        # A fresh function, because a pickle can set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)


def load_plain_pickle(path: Path) -> object:
    """The file's content. Pass its arrays through `as_array`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise InputError("it is a Git LFS pointer. Run `git lfs pull`, or `llarp download`.")
            if not file.peek().startswith(pickle.PROTO):
                raise InputError("it is empty." if not file.peek() else "it is not a pickle.")
            return _Unpickler(file).load()
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"it is truncated or damaged ({error}). Download it again.") from error


def as_array(value: object) -> NDArray[Any]:
    return value.values if isinstance(value, _Array) else np.asarray(value)
