"""Crafter. After `pip install crafter`: llarp train env=examples.crafter_env:Crafter-v0"""

import crafter
import gymnasium
import numpy as np

GOAL = "Survive, and unlock as many achievements as you can."


class Crafter(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(len(crafter.constants.actions))
    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8),
        goal=gymnasium.spaces.Text(60, charset=GOAL),
    )

    def __init__(self):
        self.metadata = {
            "skills": [name.replace("_", " ").partition(" ")[::2] for name in crafter.constants.actions]
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game = crafter.Env(seed=int(self.np_random.integers(2**31)), length=None)
        return {"image": self.game.reset(), "goal": GOAL}, {}

    def step(self, action):
        image, reward, has_died, info = self.game.step(action)
        return {"image": image, "goal": GOAL}, reward, bool(has_died), False, info


# Crafter keeps its creatures in sets, so a seed fixes the world, but not which of them vanishes.
gymnasium.register("Crafter-v0", Crafter, max_episode_steps=10_000, nondeterministic=True)
