"""The folder of `llarp train`, whose checkpoints say what it may go on with."""

import dataclasses
import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from llarp.config import schema, words
from llarp.config.parsing import stored_train_settings
from llarp.config.schema import Role
from llarp.config.settings import TrainSettings, has_role
from llarp.storage import saved_policy
from llarp.training import checkpoint_files
from llarp.training.run_folder import RunFolder
from llarp_base import storage
from llarp_base.errors import InputError

_RESULTS = "policies", "best", "validation", "eval"
_log = logging.getLogger(__name__)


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
        before = self._settings_of(state)
        self.settings_so_far = before
        changes = self._changes_from(before)
        for key, digest in state.get("contents", {}).items():
            if digests.get(key) == digest:
                changes.pop(key, None)
            else:
                changes.setdefault(key, f"what {key}={before[key]} holds has changed")
        self._refuse_fixed(changes)

        total = before.get("run.total_steps", settings.run.total_steps)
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
                stored_train_settings(schema.values(settings) | before | {"run.dir": settings.run.dir}),
                wandb=settings.wandb,
            )
        self.changes = list(changes.values())

    def begin(self, updates: int | None = None) -> None:
        super().begin(updates)
        if not self._steps and self._stored is not None and self._changes_from(schema.values(self._stored)):
            # To W&B this is another run than the one that saved nothing.
            (self.path / "wandb/id").unlink(missing_ok=True)
        if 0 < self._steps < self._settings.run.total_steps and (self.path / "eval/results.json").exists():
            aside = self.move_aside("eval", f"eval-{self._steps}")
            self.changes.append(f"the evaluation of the policy so far is now in {aside}")
        if self._steps and self.changes:
            self._move_lost_updates_aside()
        for name in _RESULTS:
            # Without a checkpoint, they are of a run that this one does not continue.
            if not self._steps and self._stored is not None and (self.path / name).exists():
                aside = self.move_aside(name, f"{name}-earlier")
                self.changes.append(f"An earlier run's {name}/ is now {aside}.")

    def move_aside(self, name: str, stem: str) -> Path:
        """Rename a part of the folder to `stem`, with a number if that is taken."""
        with storage.writing(self.path):
            return (self.path / name).rename(self._free_place(stem))

    def _free_place(self, stem: str) -> Path:
        names = (self.path / (f"{stem}-{number}" if number else stem) for number in count())
        return next(path for path in names if not path.exists())

    def _move_lost_updates_aside(self) -> None:
        """Policies that were kept after the checkpoint will not come out the same under other settings."""
        for kept in sorted(self.path.glob("policies/step-*")):
            steps = kept.name.removeprefix("step-")
            if steps.isdecimal() and int(steps) > self._steps:
                aside = self.move_aside(f"policies/{kept.name}", f"policies/earlier-{kept.name}")
                self.changes.append(f"a policy from after the checkpoint is now in {aside}")
        # The latest policy is one of them if its own checkpoint is damaged.
        with suppress(InputError, LookupError), storage.writing(self.path):
            latest = saved_policy.read(self.policy).history[-1]["steps"]
            if latest > self._steps:
                aside = shutil.copytree(self.policy, self._free_place(f"policies/earlier-step-{latest}"))
                self.changes.append(f"a policy from after the checkpoint is now in {aside}")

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

    def _settings_of(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Earlier releases kept them in config.yaml alone, and the policy's also with the policy."""
        if "settings" in state:
            return schema.values(stored_train_settings(state["settings"]))
        if self._stored is not None:
            return schema.values(self._stored)
        _log.warning("Warning: %s is lost or damaged, so these settings are taken on trust.", self._config)
        with suppress(InputError):
            return words.dotted(saved_policy.read(self.policy).settings, "policy.")
        return {}
