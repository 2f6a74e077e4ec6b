"""Starts and stops the process that mirrors a run's folder to W&B. Nothing it does can reach training."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from llarp.config.settings import WandbSettings
from llarp_base.errors import InputError

LOG = "wandb/mirror.log"
_log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, folder: Path, settings: WandbSettings) -> None:
        if re.search(r"[/\\#?%:]", settings.project or ""):
            raise InputError("wandb.project cannot hold any of /\\#?%:. Give a team as wandb.entity.")
        self._folder = folder
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if "disabled" in (self._settings.mode, os.environ.get("WANDB_MODE")):
            return
        try:
            (self._folder / LOG).parent.mkdir(exist_ok=True)
            with (self._folder / LOG).open("wb") as log:
                # With no terminal it cannot prompt, and its input closes however this process ends.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "llarp.training.wandb_mirror", str(self._folder)],
                    stdin=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            _log.warning("Warning: training goes on without W&B (%s).", error)

    def close(self) -> None:
        if (process := self._process) is None:
            return
        try:
            process.communicate(timeout=self._settings.timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()
        if process.returncode:
            _log.warning(
                "Warning: W&B failed or was too slow; see %s. The run is intact.", self._folder / LOG
            )
