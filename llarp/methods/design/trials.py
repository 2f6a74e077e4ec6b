"""Trains a policy on a reward by `llarp train`, and scores it on the true task by `llarp eval`."""

import hashlib
import io
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from llarp.cli import api
from llarp.envs.designed_reward import DesignedReward
from llarp.methods.design.settings import DesignSettings
from llarp.methods.experiment import Experiment
from llarp_base import storage
from llarp_base.errors import InputError

_STAGES = 4
"""Of a training run, in each of which a term's mean is taken."""


class Outcome(NamedTuple):
    success: float | None
    """None if the task is scored by its return."""
    own_return: float
    terms: dict[str, list[float]]
    """What each paid for a step, stage by stage."""

    @property
    def rank(self) -> tuple[float, float]:
        return self.success or 0.0, self.own_return

    def __str__(self) -> str:
        success = "" if self.success is None else f"{self.success:.0%} success and "
        return f"{success}a return of {self.own_return:.4g}"


def training(settings: DesignSettings, folder: str, seed: int, reward_file: str | None) -> dict[str, Any]:
    """The settings of `llarp train`."""
    ours = {
        "env": settings.env,
        "env_kwargs": settings.env_kwargs,
        "device": settings.device,
        "precision": settings.precision,
        "reward_file": reward_file,
        "run.dir": folder,
        "run.seed": seed,
        "run.eval_episodes": 0,
        "wandb.mode": "disabled",
        "config": None,  # It could change between two trials.
    }
    for key in settings.train or {}:
        if key in ours or key.partition(".")[0] in ours:
            raise InputError(f"train.{key} is set by `llarp design` itself. Leave it out.")
    return (settings.train or {}) | ours


def outcome_of(
    reward: DesignedReward | None, seed: int, settings: DesignSettings, experiment: Experiment
) -> Outcome:
    """Without a `reward` it learns from the task's own. One that is proposed again is not trained again."""
    content = reward.as_yaml().encode() if reward else b""
    home = f"trials/{hashlib.sha256(content).hexdigest()[:12] if reward else 'own_reward'}"
    name = f"{home}/seed-{seed}"

    def trial() -> dict[str, Any]:
        storage.make_folder(experiment.path / home)
        if reward:
            experiment.write(f"{home}/reward.yaml", content)
        folder = experiment.path / name
        file = str(experiment.path / home / "reward.yaml") if reward else None
        with redirect_stdout(io.StringIO()):
            policy, metrics = api.train(training(settings, str(folder), seed, file))
            # The winner is scored on other episodes than it was chosen on.
            episodes = {"count": settings.episodes, "seed": int(seed == settings.run.seed)}
            on_this_machine = {"device": settings.device, "precision": settings.precision}
            no_pictures = {"gif_episodes": 0, "report_frames": 0}
            summary = api.evaluate(policy, episodes | on_this_machine | no_pictures, out=str(folder / "eval"))

        scores = summary["splits"].values()
        success = fmean(score["success"] for score in scores) if summary["measure"] == "success" else None
        terms = {term: _by_stage(metrics, f"info/reward/{term}") for term in (reward.terms if reward else ())}
        outcome = Outcome(success, fmean(score["return"] for score in scores), terms)
        experiment.log({"return": outcome.own_return} | ({} if success is None else {"success": success}))
        return outcome._asdict()

    return Outcome(**experiment.once(name, trial))


def _by_stage(metrics: list[dict[str, float]], key: str) -> list[float]:
    means = [update[key] for update in metrics if key in update]
    return [float(stage.mean()) for stage in np.array_split(means, _STAGES) if len(stage)]
