"""From a Gymnasium id to an environment."""

import sys
import traceback
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import gymnasium

from language_rearrangement.envs import RearrangementEnv
from llarp.common.importing import look_in_working_folder
from llarp.envs.minigrid_pixels import with_pixels
from llarp_base.errors import InputError

_ATARI = "atari_preprocessing"
"""A keyword of ours."""
_PLUMBING = "llarp", "gymnasium", "importlib", "contextlib"


def names_in(env: str) -> list[str]:
    """The setting `env` may name several."""
    return [name.strip() for name in env.split(",")]


def make(name: str, kwargs: Mapping[str, Any] | None = None) -> gymnasium.Env[Any, Any]:
    if name.startswith(("BabyAI-", "MiniGrid-")):
        name = f"minigrid:{name}"
    elif name.startswith("ALE/"):
        name = f"ale_py:{name}"
    elif ":" in name:
        look_in_working_folder()
    # Gymnasium's own checker would fail first, and say less than ours.
    given: dict[str, Any] = {"disable_env_checker": True, **(kwargs or {})}
    try:
        env = _preprocessed(name, **given) if given.pop(_ATARI, False) else gymnasium.make(name, **given)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"cannot make {name}: install the package that provides it, or add its folder to PYTHONPATH. "
            f"({error.__cause__ or error})"
        ) from error
    except gymnasium.error.UnregisteredEnv as error:
        fix = "Write env=MODULE:ID to import a module first." * (":" not in name)
        if "gym" in sys.modules:
            fix = "It may be registered with the older gym. Register it with gymnasium."
        raise InputError(f"cannot make {name}: {error} {fix}") from error
    except Exception as error:  # Someone else's constructor can fail in any way.
        raise InputError(f"cannot make {name}: {with_traceback(error)}") from error
    if isinstance(env.unwrapped, RearrangementEnv) and "max_steps" not in given:
        # Gymnasium keeps this keyword for its TimeLimit, beneath which the benchmark's own limit would stay.
        env.unwrapped.allow_steps(given.get("max_episode_steps") or 0)
    return with_pixels(env)


def with_traceback(error: BaseException) -> str:
    """The error in a line, or with its whole traceback if it has passed through someone else's code."""
    cause: BaseException | None = error
    # Gymnasium raises a constructor's TypeError anew.
    while cause and "unexpected keyword argument" not in str(cause):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__))
        if any(module.partition(".")[0] not in _PLUMBING for module in modules):
            return "\n" + "".join(traceback.format_exception(error)).rstrip()
        cause = cause.__context__
    return f"{type(error).__name__}: {error!s:.400}"


def _preprocessed(
    name: str, frameskip: int = 4, max_episode_steps: int | None = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """The wrapper skips frames in the game's place, and keeps sprites that flicker between the last two."""
    if not name.startswith("ale_py:"):
        raise InputError(f"{name} is no game of ALE. Set env_kwargs.{_ATARI}=false.")
    if find_spec("cv2") is None:
        raise InputError(
            "Gymnasium's Atari preprocessing needs OpenCV. Run: pip install opencv-python-headless"
        )
    env = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(name, frameskip=1, **kwargs), frame_skip=frameskip
    )
    return gymnasium.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env
