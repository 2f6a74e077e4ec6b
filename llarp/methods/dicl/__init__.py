"""DICL: a frozen LLM forecasts a trajectory in context. See docs/methods.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llarp.methods.dicl.forecaster import Forecast, Forecaster

__all__ = ["Forecast", "Forecaster"]


def __getattr__(name: str) -> object:
    # `llarp dicl --help` should neither wait for torch nor need scikit-learn.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from llarp.methods.dicl import forecaster

    return getattr(forecaster, name)
