"""Finds Habitat's interpreter and assets, and says how to get whichever is missing."""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path, PurePosixPath
from shlex import quote

from language_rearrangement.worlds.habitat.pool import Launch
from llarp_base.errors import InputError
from llarp_base.storage import cache_folder, make_folder, user_path

SCENES = "replica_cad/configs/scenes"
SCENE_SUFFIX = ".scene_instance.json"
DATASET = "replica_cad/replicaCAD.scene_dataset_config.json"
ROBOT = "robots/hab_fetch/robots/hab_fetch.urdf"
SUCTION_ROBOT = "robots/hab_fetch/robots/hab_suction.urdf"
YCB = "objects/ycb/configs"
STAND_IN_MARK = "llarp-stand-ins.json"
_SURVEYED = "replica_cad", "robots/hab_fetch"

INSTALL_GUIDE = "https://github.com/facebookresearch/habitat-lab#installation"
_PROBE = """
import importlib.util as util, json, platform
missing = [name for name in ("numpy", "habitat_sim", "habitat") if util.find_spec(name) is None]
print(json.dumps([platform.python_version(), missing]))
"""


def find_python(given: str | None) -> tuple[str, str]:
    """The path and version of an interpreter that has Habitat."""
    name = given or os.environ.get("LLARP_HABITAT_PYTHON")
    fix = "Set habitat.python or LLARP_HABITAT_PYTHON to the python of Habitat's environment."
    if not name:
        raise InputError(f"Habitat needs an environment of its own, made as {INSTALL_GUIDE} says. {fix}")
    if (found := shutil.which(os.path.expanduser(name))) is None:
        raise InputError(f"there is no interpreter {name!r}. {fix}")
    try:
        printed = subprocess.run([found, "-c", _PROBE], capture_output=True, timeout=60, check=True).stdout
        version, missing = json.loads(printed.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise InputError(f"{name} does not run as a Python interpreter. {fix}") from error
    if missing:
        raise InputError(
            f"Habitat is not installed for {name}: it lacks {' and '.join(missing)}. "
            f"Install habitat-sim (with Bullet) and habitat-lab v0.3.4 as {INSTALL_GUIDE} says. {fix}"
        )
    return os.path.abspath(found), version


class Assets:
    """A folder laid out like Habitat's `data`: real ReplicaCAD, or exported stand-ins."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = user_path(folder).resolve()
        for needed in (DATASET, SCENES, ROBOT, YCB):
            if not (self.folder / needed).exists():
                raise InputError(
                    f"Habitat's assets are missing: there is no {self.folder / needed}. Point "
                    "habitat.data at them, or export stand-ins with\n"
                    f"  llarp episodes format=habitat out={quote(str(folder))}\n"
                    "or download the real ones, in Habitat's environment and with git-lfs installed, by\n"
                    "  python -m habitat_sim.utils.datasets_download --uids rearrange_task_assets "
                    f"--data-path {quote(str(folder))}"
                )
        self.stand_ins = (self.folder / STAND_IN_MARK).exists()

    def scene_names(self) -> list[str]:
        return sorted(scene_name(path.name) for path in (self.folder / SCENES).glob(f"*{SCENE_SUFFIX}"))

    def scene_path(self, scene: str) -> str:
        """The scene's file as a worker sees it."""
        relative = f"{SCENES}/{scene_name(scene)}{SCENE_SUFFIX}"
        if not (self.folder / relative).is_file():
            raise InputError(
                f"{self.folder} has no scene {scene_name(scene)!r}. Point habitat.data at ReplicaCAD, or "
                "export stand-ins for a file's scenes with\n"
                "  llarp episodes episodes=FILE format=habitat out=FOLDER"
            )
        return f"data/{relative}"

    def working_directory(self, cache: Path | None = None) -> Path:
        """A folder in which these assets are called `data`, as Habitat expects."""
        directory = (
            (cache or cache_folder()) / "habitat" / hashlib.sha256(bytes(self.folder)).hexdigest()[:16]
        )
        make_folder(directory)
        with suppress(FileExistsError):
            (directory / "data").symlink_to(self.folder)
        return directory

    def fingerprint(self, launch: Launch) -> str:
        """Changes with anything that a survey depends on."""
        files = sorted(
            file for part in _SURVEYED for file in (self.folder / part).rglob("*") if file.is_file()
        )
        stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
        code = launch.backend.read_bytes(), Path(launch.arguments["config"]).read_bytes()
        return hashlib.sha256(repr((stamps, code, launch.python)).encode()).hexdigest()


def scene_name(scene: str) -> str:
    """Official episodes name a scene by its file's path."""
    return PurePosixPath(scene).name.removesuffix(SCENE_SUFFIX)
