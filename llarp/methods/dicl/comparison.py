"""DICL against plainer forecasters: of states, of returns, and of SAC's extra transitions."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from rich.console import Console

from llarp.common.devices import choose_device
from llarp.methods.dicl import accuracy, plots, sac, second_step
from llarp.methods.dicl.forecaster import Forecaster, numerals_of
from llarp.methods.dicl.replay import Rewinding
from llarp.methods.dicl.settings import DiclSettings, SacSettings
from llarp.methods.dicl.trajectories import Trajectory, make_env, trajectories
from llarp.methods.experiment import Experiment, begun
from llarp.methods.tables import Rows, gap_between, mean_of
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_PLOTS = "plots.png"
_OF_THE_MODEL = "forecast/*.json", "value.json", "sac/*.json"


def compare(settings: DiclSettings, parts: Sequence[str], console: Console) -> None:
    data = settings.data
    seed = settings.run.seed
    make = partial(Forecaster, settings.model, device=settings.device, precision=settings.precision)
    # What may be refused comes before the folder, which would hold a user to the wrong settings.
    short = trajectories(data, data.context + data.horizon, seed) if "forecast" in parts else []
    long = trajectories(data, data.context + data.rest, seed) if "value" in parts else []
    if "sac" in parts:
        env = make_env(settings.sac.env, "sac.env")
        (Rewinding(env, env) if settings.sac.simulated else env).close()
    longest = max((len(its.rewards_T) for its in short + long), default=0)
    numerals_of.cache_clear()  # An earlier call may have left a model whose files have changed since.
    sac_model = settings.sac.model or settings.model
    if "sac" in parts:
        numerals_of(sac_model, settings.device, settings.precision).check_room(settings.sac.context)
    if longest:
        numerals_of(settings.model, settings.device, settings.precision).check_room(longest)

    with begun(settings, console, _PLOTS) as experiment:
        has_parts = any(any(experiment.path.glob(parts)) for parts in _OF_THE_MODEL)
        if longest or not settings.sac.model:
            experiment.rests_on_tokens("model", settings.model, has_parts)
        if "sac" in parts and settings.sac.model:
            experiment.rests_on_model("sac.model", sac_model)
        if data.file and longest:
            with user_path(data.file).open("rb") as file:
                experiment.rests_on("data.file", hashlib.file_digest(file, "sha256").hexdigest())
        if data.policy_steps and longest and not data.file:
            played = experiment.once("trajectories", partial(_of_a_trained_policy, settings))
            short, long = (
                [
                    Trajectory(*(np.array(part[: len(gait.rewards_T)]) for part in its))
                    for gait, its in zip(gaits, played, strict=False)
                ]
                for gaits in (short, long)
            )
        tables = {}
        errors = {}
        quantiles = {}
        returns = {}
        if short:
            score = partial(accuracy.state_scores, context=data.context, horizon=data.horizon, make=make)
            scores = [experiment.once(f"forecast/{n}", partial(score, its)) for n, its in enumerate(short)]
            errors, quantiles = (
                {m: [s[m][key] for s in scores] for m in scores[0]} for key in ("error", "quantiles")
            )
            tables["Forecasts of states"] = _forecast_rows(errors, quantiles)
        if long:
            rewards_TN = np.transpose([trajectory.rewards_T for trajectory in long])
            missed = experiment.once(
                "value", partial(accuracy.return_errors, rewards_TN, data.context, make, data.paths)
            )
            tables["Forecasts of returns"] = _against(
                "mean reward so far", missed, "relative error, %", low=0
            )
        if "sac" in parts:
            returns = _sac_returns(settings, make(None).set_params(model=sac_model), experiment)
            tables["SAC"] = _sac_rows(returns, settings.sac)
        if errors or returns:
            experiment.write(_PLOTS, plots.as_png(errors, quantiles, returns))
        experiment.conclude(tables, ["In brackets: 95% intervals over trajectories, or over seeds for SAC."])


def _of_a_trained_policy(settings: DiclSettings) -> list[list[Any]]:
    data = settings.data
    seed = settings.run.seed
    plan = SacSettings(env=data.env, steps=data.policy_steps, block=50, batch=128)
    model = sac.train(plan, None, seed, str(choose_device(settings.device)))[0]
    steps = data.context + max(data.horizon, data.rest)
    played = trajectories(data, steps, seed, lambda state: model.predict(state, deterministic=True)[0])
    return [[part.tolist() for part in trajectory] for trajectory in played]


def _forecast_rows(errors: dict[str, Any], quantiles: dict[str, Any]) -> Rows:
    means = {name: list(map(fmean, theirs)) for name, theirs in errors.items()}
    rows = _against("persistence", means, "MSE", low=0)
    return {
        name: {
            "MSE, one step": mean_of([curve[0] for curve in errors[name]], low=0),
            **row,
            "KS": mean_of(list(map(accuracy.distance_from_uniform, quantiles[name])), low=0, high=1),
        }
        for name, row in rows.items()
    }


def _sac_rows(returns: dict[str, list[list[float]]], plan: SacSettings) -> Rows:
    areas = {name: [fmean(curve) for curve in curves] for name, curves in returns.items()}
    measure = f"mean return {'of tests' if plan.tests else 'while training'}"
    rows = _against("SAC", areas, measure)
    if plan.interval:
        del areas["SAC"]
        for name, row in _against(second_step.REAL, areas, measure).items():
            rows[name] |= row
    return rows


def _against(reference: str, samples: dict[str, list[float]], measure: str, low: float = -math.inf) -> Rows:
    return {
        name: {measure: mean_of(theirs, low)}
        | ({} if name == reference else {f"minus {reference}": gap_between(theirs, samples[reference])})
        for name, theirs in samples.items()
    }


def _sac_returns(
    settings: DiclSettings, forecaster: Forecaster, experiment: Experiment
) -> dict[str, list[list[float]]]:
    in_two_steps = settings.sac.interval > 0
    learn = sac.train_in_two_steps if in_two_steps else sac.train
    conditions: dict[tuple[str, str], Any] = (second_step if in_two_steps else sac).conditions(
        forecaster, settings.sac.point
    )
    if settings.sac.simulated:
        conditions["simulated", "simulated for the other action"] = sac.simulated

    def train(key: str, condition: Any, seed: int) -> list[float]:
        returns = learn(settings.sac, condition, seed, str(choose_device(settings.device)))[1]
        if not returns:
            raise InputError("no episode ended within sac.steps. Raise it, in another run.dir.")
        for episode, its_return in enumerate(returns):
            experiment.log({"seed": seed, "episode": episode, f"return/{key}": its_return})
        return returns

    found: dict[str, list[list[float]]] = {name: [] for _, name in conditions}
    for seed in range(settings.run.seed, settings.run.seed + settings.sac.seeds):
        for (key, name), condition in conditions.items():
            found[name].append(experiment.once(f"sac/{key}-{seed}", partial(train, key, condition, seed)))
    return found
