"""The folder of `llarp train`, whose checkpoints say what it may go on with."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llarp.config import schema
from llarp.config.parsing import stored_train_settings
from llarp.config.schema import Role
from llarp.config.settings import TrainSettings, has_role
from llarp.storage import numbered, saved_policy, upgrade
from llarp.training import checkpoint_files
from llarp.training.run_folder import RunFolder
from llarp_base.errors import InputError

_RESULTS = "policies", "best", "validation", "eval"


class TrainingFolder(RunFolder):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings, lambda key: has_role(key, Role.FIXED))
        self.checkpoints = self.path / "checkpoints"
        self.policy = self.path / "policy"
        self.changes: list[str] = []
        """How the settings differ from those that the run had so far."""
        self.settings_so_far: dict[str, Any] = {}
        self.trains_past_its_end = False
        """Whether the run had finished, or was stopped and scored, and now gets more steps."""
        self._steps = 0

    def kept_policy(self, steps: int) -> Path:
        return self.path / "policies" / f"step-{steps}"

    def check_resumes(self, state: Mapping[str, Any], digests: Mapping[str, str]) -> None:
        """`state` is the checkpoint's. `digests` has one for each setting that names files."""
        settings = self._settings
        self._steps = state["progress"]["steps"]
        stored = upgrade.checkpoint_settings(state, self.path, assumed=schema.values(settings))
        before = schema.values(stored_train_settings(stored))
        self.settings_so_far = before
        changes = self._changes_from(before)
        for key, digest in state["contents"].items():
            if digests.get(key) == digest:
                changes.pop(key, None)
            else:
                changes.setdefault(key, f"what {key}={before[key]} holds has changed")
        self._refuse_fixed(changes)

        total = before["run.total_steps"]
        had_ended = self._steps >= total or (self.path / "eval/results.json").exists()
        self.trains_past_its_end = had_ended and self._steps < settings.run.total_steps
        if self._steps >= settings.run.total_steps:
            unused = [key for key in changes if has_role(key, Role.LEARNING) and key != "run.total_steps"]
            if unused := unused + ["run.total_steps"] * (settings.run.total_steps < total <= self._steps):
                raise InputError(
                    f"{self.path} has finished its {self._steps:,} steps, so this would train nothing: "
                    f"{'; '.join(changes[key] for key in unused)}. Choose another run.dir, or raise "
                    "run.total_steps."
                )
            # Its record stays that of the settings that trained it.
            self._settings = dataclasses.replace(
                stored_train_settings(before | {"run.dir": settings.run.dir}),
                wandb=settings.wandb,
            )
        self.changes = list(changes.values())

    def begin(self, updates: int | None = None) -> None:
        super().begin(updates)
        if not self._steps and self._stored is not None and self._changes_from(schema.values(self._stored)):
            # To W&B this is another run than the one that saved nothing.
            (self.path / "wandb/id").unlink(missing_ok=True)
        if 0 < self._steps < self._settings.run.total_steps and (self.path / "eval/results.json").exists():
            aside = numbered.set_aside(self.path / "eval", f"eval-{self._steps}")
            self.changes.append(f"the evaluation of the policy so far is now in {aside}")
        for path in self._of_another_run():
            self.changes.append(
                f"{path} is not of the run as it goes on, and is now {numbered.set_aside(path)}"
            )

    def _of_another_run(self) -> list[Path]:
        """What was made after the checkpoint under other settings, or with none, all results."""
        if not self._steps:
            return [self.path / name for name in _RESULTS if self._stored and (self.path / name).exists()]
        if not self.changes:
            return []
        kept = [path for path in self.path.glob("policies/step-*") if re.fullmatch(r"step-\d+", path.name)]
        # The latest policy is ahead if its own checkpoint is damaged.
        return [policy for policy in (*sorted(kept), self.policy) if _steps_of(policy) > self._steps]

    def _settings_from(self, stored: Mapping[str, object]) -> TrainSettings:
        return stored_train_settings(stored)

    def _has_saved(self) -> bool:
        return bool(checkpoint_files.newest_first(self.checkpoints)) or self.policy.exists()

    def _check_saved(self) -> None:
        if not checkpoint_files.newest_first(self.checkpoints):
            raise InputError(
                f"{self.path} has a policy but no checkpoint to go on from, by the name update-N.safetensors "
                "that it was saved under. Choose another run.dir."
            )


def _steps_of(policy: Path) -> int:
    with suppress(InputError, LookupError):
        return int(saved_policy.read(policy).history[-1]["steps"])
    return 0
