"""Loops that Numba compiles at their first call, and keeps on the disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function, fastmath: set[str] | bool = False) -> _Function:
    options: dict[str, Any] = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
    try:
        return cast(_Function, njit(cache=True, **options)(function))
    except RuntimeError:  # Numba has nowhere to write, as in a read-only container.
        return cast(_Function, njit(**options)(function))
