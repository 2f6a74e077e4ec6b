"""Goes back to a step of the simulator, and takes another action there. It is privileged."""

from typing import Any

import gymnasium
import numpy as np

from llarp.methods.dicl.forecaster import Floats
from llarp_base.errors import InputError


class Rewinding(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps the state before each step, of a MuJoCo environment or of one of classic control."""

    def __init__(self, env: gymnasium.Env[Any, Any], twin: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._twin: Any = twin.unwrapped
        self._twin.reset(seed=0)
        self._is_mujoco = hasattr(self._twin, "set_state")
        if not (self._is_mujoco or hasattr(self._twin, "state")):
            raise InputError("sac.env has no state that can be set. Give sac.simulated=false.")
        self._before: list[Any] = []

    def step(self, action: Any) -> Any:
        own: Any = self.unwrapped
        self._before.append(
            (own.data.qpos.copy(), own.data.qvel.copy()) if self._is_mujoco else np.copy(own.state)
        )
        return super().step(action)

    def instead(self, step: int, action: Floats) -> tuple[Floats, float, bool]:
        """The observation, reward and termination that `action` would have led to."""
        if self._is_mujoco:
            self._twin.set_state(*self._before[step])
        else:
            self._twin.state = self._before[step].copy()
        observation, reward, terminated, _, _ = self._twin.step(action)
        return observation, float(reward), terminated

    def close(self) -> None:
        self._twin.close()
        super().close()
