"""What `policy.adapter`, `policy.head`, `policy.extensions` and `algorithm` can name. See docs/extending.md.

A name is built in, registered, or MODULE:NAME. Looking one up never imports a user's module, since the name
may come from a downloaded file. Only `import_modules` does, for what a user has asked for.
"""

import dataclasses
import importlib
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llarp.common.importing import look_in_working_folder
from llarp.config import schema, words
from llarp_base.errors import InputError, unknown

Maker = Callable[..., Any]
OwnSettings = dict[str, Any] | None
_LIBRARIES = "torch", "torchvision", "transformers", "timm", "peft"
"""Their modules are always imported, and are no parts."""
_MODULE = r"[^\W\d]\w*(\.\w+)*"


class Part(NamedTuple):
    """What is to be built. One with `Settings` gets them as its last argument."""

    maker: Maker
    own: tuple[object, ...] = ()

    def make(self, *arguments: object) -> Any:
        return self.maker(*arguments, *self.own)

    def is_a(self, kind: type) -> bool:
        return isinstance(self.maker, type) and issubclass(self.maker, kind)

    def needs(self, what: str) -> bool:
        """`patches` or `output_layer`, which must be known before the backbones are loaded."""
        return bool(getattr(self.maker, f"needs_{what}", False))


def built_in(name: str, *own: object) -> Part:
    """One of ours, as MODULE:NAME."""
    return Part(pkgutil.resolve_name(name), own)


class Registry:
    def __init__(self, setting: str, base: str, **ours: str) -> None:
        """`base` and each built-in part are given as MODULE:NAME, since importing them takes seconds."""
        self._setting = setting
        self._base = base
        self.built_in = ours
        self.caveats: dict[str, str] = {}
        """What a policy with such a part is, if it is not LLaRP."""
        self._registered: dict[str, Maker] = {}

    def add(self, name: str, maker: Maker) -> None:
        if name in self.built_in:
            raise InputError(f"{name!r} is a built-in choice of {self._setting}. Choose another name.")
        self._registered[name] = maker

    def __getitem__(self, name: str) -> Maker:
        if name in self._registered:
            return self._registered[name]
        if name in self.built_in:
            return built_in(self.built_in[name]).maker
        if re.fullmatch(rf"{_MODULE}:\w+", name):
            return self._from_module(name)
        error = unknown(self._setting, name, [*self.built_in, *self._registered])
        raise InputError(f"{error} One of your own is MODULE:NAME, or needs imports=MODULE to be registered.")

    def own_settings(self, name: str, given: OwnSettings, key: str) -> OwnSettings:
        """All of the part's `Settings`, checked and with their defaults, as they are saved under `key`."""
        kind = self._settings_class(name)
        if kind is None:
            if given:
                raise InputError(f"{key} is for a plug-in with a dataclass `Settings`, and {name} has none.")
            return None
        tree = schema.checked(kind, words.dotted(given or {}), f"{key}.")
        try:
            # The class may have checks of its own.
            schema.instance(kind, tree)
            # Not what it has made of them, which it would change again at every load.
            saved: dict[str, Any] = json.loads(json.dumps(tree))
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"{key} does not suit {name}: {error}") from error
        return saved or None

    def part(self, name: str, own: OwnSettings = None) -> Part:
        kind = self._settings_class(name)
        return Part(self[name], () if kind is None else (schema.build(kind, words.dotted(own or {})),))

    def make(self, name: str, *arguments: object, own: OwnSettings = None) -> Any:
        return self.part(name, own).make(*arguments)

    def _settings_class(self, name: str) -> type | None:
        kind = None if name in self.built_in else getattr(self[name], "Settings", None)
        return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None

    def _from_module(self, name: str) -> Maker:
        module, _, member = name.partition(":")
        if module not in sys.modules:
            raise InputError(
                f"{self._setting}={name} needs the module {module}, and a stored file never makes llarp "
                f"import one. If you trust it, add imports={module}, or in Python `import {module}` first."
            )
        if member in self._registered:
            return self._registered[member]
        # Unlike getattr, this cannot make a lazy module import another.
        found = vars(sys.modules[module]).get(member)
        base = pkgutil.resolve_name(self._base)
        is_a_part = isinstance(found, type) and issubclass(found, base)
        if not (found and is_a_part) or found.__module__.partition(".")[0] in _LIBRARIES:
            raise InputError(
                f"{self._setting} cannot be {name}: {module} neither registers {member}, nor has a "
                f"subclass of {base.__name__} of its own by that name."
            )
        maker: Maker = found
        return maker


ADAPTERS = Registry(
    "policy.adapter",
    "torch.nn:Module",
    mlp="llarp.policy.adapters.mlp:MLPAdapter",
    resampler="llarp.policy.adapters.resampler:Resampler",
)
DECODERS = Registry(
    "policy.head",
    "torch.nn:Module",
    tied="llarp.policy.decoders.tied:TiedDecoder",
    flat="llarp.policy.decoders.flat:FlatDecoder",
    words="llarp.policy.decoders.words:WordsDecoder",
    gaussian="llarp.policy.decoders.gaussian:GaussianDecoder",
    factored="llarp.policy.decoders.factored:FactoredDecoder",
)
EXTENSIONS = Registry("policy.extensions", "llarp.policy.extension:Extension")
OBJECTIVES = Registry("algorithm", "llarp.rl.ppo:PPO", ppo="llarp.rl.ppo:PPO", grpo="llarp.rl.grpo:GRPO")


def register_adapter(name: str, adapter: Maker) -> None:
    """Make `policy.adapter=name` use a module that is made from the policy's description."""
    if name in ("auto", "none"):
        raise InputError(f"{name!r} is a built-in choice of policy.adapter. Choose another name.")
    ADAPTERS.add(name, adapter)


def register_decoder(name: str, decoder: Maker) -> None:
    """Make `policy.head=name` use a module that is made from the policy's description."""
    DECODERS.add(name, decoder)


def register_extension(name: str, extension: Maker) -> None:
    """Make `policy.extensions=[name]` add a subclass of `Extension`."""
    if not name.isidentifier():
        raise InputError(f"an extension's name is that of its weights, so it cannot be {name!r}.")
    EXTENSIONS.add(name, extension)


def register_objective(name: str, objective: Maker) -> None:
    """Make `algorithm=name` use a subclass of `PPO`."""
    OBJECTIVES.add(name, objective)


def short_name(name: str) -> str:
    """NAME for MODULE:NAME. An extension's weights and settings go by it."""
    return name.rpartition(":")[2]


def extension_settings(names: Sequence[str], given: OwnSettings) -> OwnSettings:
    """`own_settings` of each extension, by its short name."""
    key = "policy.extension_settings"
    by_extension: dict[str, dict[str, object]] = {short_name(name): {} for name in names}
    for dotted, value in words.dotted(given or {}).items():
        extension, _, setting = dotted.partition(".")
        if extension not in by_extension:
            raise unknown(f"extension in {key}", extension, by_extension)
        by_extension[extension][setting] = value
    found = {
        short_name(name): EXTENSIONS.own_settings(
            name, by_extension[short_name(name)], f"{key}.{short_name(name)}"
        )
        for name in names
    }
    return {name: settings for name, settings in found.items() if settings} or None


def modules_of(names: Iterable[str]) -> list[str]:
    """The MODULE of each name that is MODULE:NAME."""
    return [name.partition(":")[0] for name in names if re.fullmatch(rf"{_MODULE}:\w+", name)]


def import_modules(modules: Iterable[str]) -> None:
    """They may be in the working folder."""
    for module in modules:
        if not re.fullmatch(_MODULE, module):
            raise InputError(f"{module!r} is no module's name. For my_parts.py, write my_parts.")
        look_in_working_folder()
        try:
            importlib.import_module(module)
        except (ImportError, SyntaxError) as error:
            raise InputError(f"cannot import {module}: {error}.") from error
