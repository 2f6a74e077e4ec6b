"""From a Gymnasium id to an environment. MiniGrid's cell codes are privileged, so they become pixels."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from language_rearrangement.envs import RearrangementEnv
from llarp.common.importing import look_in_working_folder
from llarp.envs.protocol import Array
from llarp_base.errors import InputError

_ATARI = "atari_preprocessing"
"""A keyword of ours."""
_TILE_PIXELS = 8
_WHOLE_GRID = {"FullyObsWrapper", "SymbolicObsWrapper"}
_MINIGRID_CODES = {"FlatObsWrapper", "OneHotPartialObsWrapper", *_WHOLE_GRID}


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
        raise InputError(f"cannot make {name}: {type(error).__name__}: {error!s:.400}") from error
    if isinstance(env.unwrapped, RearrangementEnv) and "max_steps" not in given:
        # Gymnasium keeps this keyword for its TimeLimit, beneath which the benchmark's own limit would stay.
        env.unwrapped.allow_steps(given.get("max_episode_steps") or 0)
    is_minigrid = any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)
    return MiniGridPixels(env) if is_minigrid else env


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


class MiniGridPixels(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Draws what the wrappers beneath give as codes, and brings back the mission if they have dropped it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._grid = env.unwrapped
        wrappers = {type(layer).__name__: layer for layer in layers(env)[:-1]}
        self._view = getattr(wrappers.get("ViewSizeWrapper"), "agent_view_size", self._grid.agent_view_size)
        space = env.observation_space
        shape = getattr(space.get("image") if isinstance(space, spaces.Dict) else space, "shape", None) or ()
        self._is_whole = bool(wrappers.keys() & _WHOLE_GRID) or (
            shape[:2] == (self._grid.width, self._grid.height) != (self._view,) * 2
        )
        is_drawn = any(name.startswith("RGBImg") for name in wrappers)
        has_codes = self._is_whole or shape[:2] == (self._view,) * 2 or wrappers.keys() & _MINIGRID_CODES
        self._draws = bool(has_codes) and not is_drawn
        self.draw_codes = partial(_drawn_view, None if self._is_whole else self._view)
        """For a dataset that has them."""

    def observation(self, observation: Any) -> Any:
        parts = dict(observation) if isinstance(observation, Mapping) else {"image": observation}
        # Like the cell codes, the compass is the simulator's state.
        parts.pop("direction", None)
        if not any(isinstance(part, str) for part in parts.values()):
            parts["mission"] = self._grid.mission
        if self._draws:
            usual = self._grid.agent_view_size
            self._grid.agent_view_size = self._view
            parts["image"] = self._grid.get_frame(tile_size=_TILE_PIXELS, agent_pov=not self._is_whole)
            self._grid.agent_view_size = usual
        return parts


def _drawn_view(view: int | None, codes: Array, pixels: int) -> Array:
    """The frame that MiniGrid draws of the agent's view, from that view's codes."""
    from minigrid.core.grid import Grid

    if view is None or np.shape(codes) != (view, view, 3):
        raise ValueError(
            f"their image is {np.shape(codes)}, which is neither the level's frame of {pixels} pixels, "
            "nor the codes of the agent's view that it is drawn from"
        )
    grid, is_visible = Grid.decode(codes)
    return np.asarray(grid.render(pixels // view, (view // 2, view - 1), 3, is_visible))


def layers(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """The wrappers from the outermost, and then the environment. An index into them is a depth."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def declaring_depth(stack: Sequence[gymnasium.Env[Any, Any]], key: str) -> int:
    """Of the layer that an entry of the metadata comes from. Those above it only hand it on."""
    entry = stack[0].metadata.get(key)
    return max(depth for depth, layer in enumerate(stack) if repr(layer.metadata.get(key)) == repr(entry))
