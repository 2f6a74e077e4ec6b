"""The settings of `llarp train`, for which a preset may have to know the kind of environment."""

from llarp.common.interface import Interface
from llarp.config.parsing import train_settings
from llarp.config.settings import TrainSettings
from llarp.config.words import Given


def fitted_settings(given: Given) -> TrainSettings:
    return train_settings(given, _interface)


def _interface(settings: TrainSettings) -> Interface:
    """That of the first, since several must observe alike."""
    from llarp.envs.checked_env import translation_of  # Slow to import.
    from llarp.envs.contract import blaming
    from llarp.envs.making import names_in

    if not settings.env:
        return Interface()
    name = names_in(settings.env)[0]
    with blaming(name):
        return translation_of(name, settings.env_kwargs).interface
