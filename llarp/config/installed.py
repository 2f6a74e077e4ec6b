"""The packages of additions that this installation has. The core works with any of them deleted.

Each has a module `settings`, whose class `Settings` extends the policy's, and a folder `presets`.
"""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from llarp.policy.features.settings import FeatureSettings

_PACKAGES = "recipes", "methods/guided"


def modules(name: str) -> list[ModuleType]:
    """That module of each package which has it."""
    found = [
        package for package in _PACKAGES if (Path(__file__).parents[1] / package / f"{name}.py").is_file()
    ]
    return [importlib.import_module(f"llarp.{package.replace('/', '.')}.{name}") for package in found]


if TYPE_CHECKING:
    PolicySettings = FeatureSettings
else:

    @dataclass(kw_only=True)
    class PolicySettings(*(module.Settings for module in modules("settings")), FeatureSettings):
        """`policy.*`."""
