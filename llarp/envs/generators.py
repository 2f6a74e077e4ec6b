"""The global generators of `random`, NumPy and torch, from which many environments draw."""

import contextlib
import random
import secrets
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from llarp.envs.seeds import stream


class _States(NamedTuple):
    python: tuple[Any, ...]
    numpy: np.random.BitGenerator
    torch: Any
    """None until someone has imported torch, which takes seconds."""


class OwnGenerators:
    """One instance's states of them, so that no other instance, and no policy, changes what it draws."""

    def __init__(self) -> None:
        self._states = _current()._replace(numpy=np.random.MT19937())

    @contextlib.contextmanager
    def installed(self, seed: int | None = None) -> Iterator[None]:
        outside = _current()
        _install(self._states)
        try:
            if seed is not None:
                _seed(seed)
            yield
        finally:
            self._states = _current()
            _install(outside)


def after_fork() -> None:
    """Forked processes would all draw the same numbers while they make their environments."""
    _seed(secrets.randbits(32))
    if "torch" in sys.modules:
        # A fork has none of the threads of torch's pool, and would wait for them.
        sys.modules["torch"].set_num_threads(1)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    if "torch" in sys.modules:
        # Under one seed, torch's generator and NumPy's give the same bits.
        sys.modules["torch"].default_generator.manual_seed(int(stream(seed, "torch").integers(1 << 63)))


def _current() -> _States:
    torch = sys.modules.get("torch")
    return _States(random.getstate(), get_bit_generator(), torch.get_rng_state() if torch else None)


def _install(states: _States) -> None:
    random.setstate(states.python)
    set_bit_generator(states.numpy)
    if states.torch is not None:
        sys.modules["torch"].set_rng_state(states.torch)
