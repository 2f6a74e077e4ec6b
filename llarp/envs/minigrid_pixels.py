"""MiniGrid's cell codes are privileged, so they become pixels."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from llarp.envs.layers import layers
from llarp.envs.protocol import Array

_TILE_PIXELS = 8
_WHOLE_GRID = {"FullyObsWrapper", "SymbolicObsWrapper"}
_MINIGRID_CODES = {"FlatObsWrapper", "OneHotPartialObsWrapper", *_WHOLE_GRID}


def with_pixels(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Any other environment stays as it is."""
    is_minigrid = any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)
    return MiniGridPixels(env) if is_minigrid else env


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
        self.cells = 0 if self._is_whole else int(self._view)
        """A side of the agent's view. 0 if it sees the whole grid."""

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


def drawn_view(view: int, codes: Array, pixels: int) -> Array:
    """The frame that MiniGrid draws of the agent's view, from that view's codes."""
    from minigrid.core.grid import Grid

    if np.shape(codes) != (view, view, 3):
        raise ValueError(
            f"their image is {np.shape(codes)}, which is neither the level's frame of {pixels} pixels, "
            "nor the codes of the agent's view that it is drawn from"
        )
    grid, is_visible = Grid.decode(codes)
    return np.asarray(grid.render(pixels // view, (view // 2, view - 1), 3, is_visible))
