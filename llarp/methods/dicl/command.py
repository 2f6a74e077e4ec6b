"""`llarp dicl`."""

from importlib.util import find_spec

from rich.console import Console

from llarp.methods.dicl.settings import PARTS, DiclSettings
from llarp.methods.settings import some_of
from llarp_base.errors import InputError

_NEEDS = {
    "matplotlib": "matplotlib",
    "mujoco": "'gymnasium[mujoco]'",
    "sklearn": "scikit-learn",
    "stable_baselines3": "stable-baselines3",
}


def run(settings: DiclSettings, console: Console) -> None:
    parts = some_of("run.only", settings.run.only, PARTS)
    sac = settings.sac
    if "sac" in parts and sac.interval and (sac.across or sac.simulated or sac.draws > 1):
        raise InputError(
            "sac.interval excludes sac.across, sac.simulated and sac.draws. Start from preset=pendulum."
        )
    if "sac" in parts and not (sac.across or sac.interval) and sac.context + sac.forecasts > sac.block:
        raise InputError("sac.context and sac.forecasts must fit into sac.block together.")
    if "sac" in parts and not (round(sac.alpha * sac.batch) and sac.synthetic_start < sac.steps):
        raise InputError("no synthetic transition would be used. Raise sac.alpha, sac.batch or sac.steps.")
    if missing := [package for module, package in _NEEDS.items() if not find_spec(module)]:
        raise InputError(f"this needs the extra [dicl]: pip install {' '.join(missing)}")
    from llarp.methods.dicl.comparison import compare  # Slow to import, so the checks above come first.

    compare(settings, parts, console)
