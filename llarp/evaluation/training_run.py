"""What the folder of a run adds to a policy that is still in it: its settings, and its learning curve."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from llarp.config.schema import Role, roles
from llarp.config.settings import TrainSettings, has_role
from llarp.config.words import dotted
from llarp.evaluation import curve
from llarp.storage import upgrade
from llarp_base.storage import user_path

_SECTIONS = "ppo", "task", "run"


class TrainingRun(NamedTuple):
    folder: Path
    config: dict[str, Any]
    """Its `config.yaml`, with dotted keys in the sections of training. Empty if there is no such run."""

    def method_settings(
        self,
        of_policy: Mapping[str, Any],
        digests: Mapping[str, str],
        revisions: Mapping[str, str],
        history: Sequence[Mapping[str, Any]],
    ) -> dict[str, Any]:
        """What one method's seeds share, beyond their `history`. A local backbone goes by its digest."""
        settings = {f"policy.{key}": value for key, value in dotted(of_policy).items()} | dict(digests)
        settings |= {f"revisions.{key}": commit for key, commit in revisions.items()}
        unrecorded = upgrade.learning_settings(history, self.config)
        settings |= {key: value for key, value in unrecorded.items() if has_role(key, Role.LEARNING)}
        if history and history[-1].get("chosen_by_validation") and "run.total_steps" in self.config:
            settings["best_of_steps"] = self.config["run.total_steps"]
        return {key: value for key, value in settings.items() if roles(TrainSettings).get(key) != Role.NONE}

    def updates(self) -> list[curve.Update]:
        """A line that is damaged, or still being written, is left out."""
        updates = []
        with suppress(OSError):
            for line in (self.folder / "metrics.jsonl").read_bytes().splitlines():
                with suppress(ValueError, RecursionError):
                    updates.append(json.loads(line))
        return [u for u in updates if isinstance(u, dict) and isinstance(u.get("steps"), int)]

    def update_steps(self) -> int | None:
        """The most steps that one update took."""
        steps = [0, *(update["steps"] for update in self.updates())]
        return max((after - before for before, after in pairwise(steps)), default=None)

    def learning_curve(self, measure: str) -> list[curve.Point] | None:
        with suppress(LookupError, TypeError, ZeroDivisionError):
            updates = upgrade.metrics(self.updates(), self.config)
            return curve.of_updates(updates, updates[0]["envs"], measure)
        return None


def run_around(name: str | Path) -> TrainingRun:
    """`name` is a run's folder, or one of its policies, checkpoints or evaluations."""
    path = user_path(name).resolve()
    if path.name == "model.safetensors":
        path = path.parent
    if not (path / "config.yaml").is_file():
        if path.name in ("policy", "best", "eval"):
            path = path.parent
        elif path.parent.name in ("policies", "checkpoints", "validation"):
            path = path.parent.parent
    with suppress(OSError, TypeError, ValueError, RecursionError, yaml.YAMLError):
        tree = yaml.safe_load((path / "config.yaml").read_bytes())
        if isinstance(tree, dict):
            return TrainingRun(path, _with_sections_opened(json.loads(json.dumps(tree))))
    return TrainingRun(path, {})


def _with_sections_opened(tree: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, value in tree.items():
        if name in _SECTIONS and isinstance(value, dict):
            config |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            config[name] = value
    return config
