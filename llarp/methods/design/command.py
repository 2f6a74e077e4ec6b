"""`llarp design`."""

from rich.console import Console

from llarp.methods.design.settings import PARTS, DesignSettings
from llarp.methods.settings import some_of
from llarp_base.errors import InputError


def run(settings: DesignSettings, console: Console) -> None:
    parts = some_of("run.only", settings.run.only, PARTS)
    if not (settings.env and settings.description):
        raise InputError('name the task and say what it asks, as in env=CartPole-v1 description="Keep ...".')
    if settings.agent.starts and settings.agent.endpoint:
        raise InputError("agent.starts is for a local model. With agent.endpoint, set agent.starts=null.")
    from llarp.methods.design.search import compare  # Slow to import, so the checks above come first.

    compare(settings, parts, console)
