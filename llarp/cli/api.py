"""Training and evaluation from Python. Bad input raises `InputError`."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llarp.cli import eval as eval_command
from llarp.cli import train as train_command
from llarp.cli.fitting import fitted_settings
from llarp.common.kernel_caches import limit_kernel_caches
from llarp.common.terminal import plain_console
from llarp.config import schema
from llarp.config.parsing import eval_settings
from llarp.config.settings import EvalSettings, TrainSettings
from llarp.config.words import Given, overlaid, with_config_file

if TYPE_CHECKING:
    from llarp.policy.policy import Policy
    from llarp.training.trainer import Callback


class Trained(NamedTuple):
    policy: "Policy"
    metrics: list[dict[str, float]]
    """One for each update of the run. The last also has the final evaluation's scores, under `eval/`."""


def train(settings: Given | TrainSettings = (), callbacks: Sequence["Callback"] = ()) -> Trained:
    """As `llarp train`. The same call resumes a run.

    On Ctrl-C it saves a checkpoint and raises `KeyboardInterrupt`; on SIGTERM or SIGUSR1, `SystemExit`.
    Each `callback(policy, metrics)` is called after every update. It may add metrics, or return True to stop.
    """
    limit_kernel_caches()
    policy, metrics, exit_code = train_command.train_and_evaluate(
        fitted_settings(_given(settings)), plain_console(), callbacks
    )
    if exit_code:
        # Returning would pass for a finished run, and a loop over seeds would go on.
        raise KeyboardInterrupt if exit_code == 128 + signal.SIGINT else SystemExit(exit_code)
    return Trained(policy, metrics)


def evaluate(agent: object, settings: Given | EvalSettings = (), **more: object) -> dict[str, Any]:
    """As `llarp eval`, and returns what `results.json` holds. `more` has further settings.

    `agent` is a `Policy`, anything that `policy=` takes, or an agent of your own: see docs/extending.md.
    """
    limit_kernel_caches()
    is_named = isinstance(agent, str | Path)
    name = str(agent) if is_named else getattr(agent, "name_or_path", None)
    name = name or getattr(agent, "__name__", type(agent).__name__)
    chosen = eval_settings(overlaid(with_config_file(_given(settings)), more, {"policy": name}))
    return eval_command.score(chosen, plain_console(), None if is_named else agent)


def _given(settings: Given | TrainSettings | EvalSettings) -> Given:
    """A dataclass is checked like any other settings."""
    return schema.values(settings) if isinstance(settings, TrainSettings | EvalSettings) else settings
