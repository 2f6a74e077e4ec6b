"""The packages that add to the core, which works without them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_PACKAGES = "llarp.recipes", "llarp.methods.guided"


def modules(name: str) -> list[ModuleType]:
    """`PACKAGE.name`, for each of them that is installed and has such a module."""
    return [import_module(f"{package}.{name}") for package in _PACKAGES if _exists(f"{package}.{name}")]


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its package is missing.
        return False
