"""Gymnasium's MountainCar-v0, which here also reports its success: reaching the flag."""

import gymnasium
from gymnasium.envs.classic_control import MountainCarEnv


class MountainCar(MountainCarEnv):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, info | {"success": terminated}


gymnasium.register("MountainCarFlag-v0", MountainCar, max_episode_steps=200)
