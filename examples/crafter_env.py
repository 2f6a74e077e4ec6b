"""Crafter. After `pip install crafter`: llarp train env=examples.crafter_env:Crafter-v0"""

import crafter
import gymnasium
from gymnasium import spaces

GOAL = "Survive, and unlock as many achievements as you can."
SKILLS = [name.replace("_", " ").partition(" ")[::2] for name in crafter.constants.actions]
IMAGE = spaces.Box(0, 255, (64, 64, 3), "uint8")


class Crafter(gymnasium.Env):
    metadata = {"skills": SKILLS, "render_modes": []}  # noqa: RUF012
    action_space = spaces.Discrete(len(SKILLS))
    observation_space = spaces.Dict(image=IMAGE, goal=spaces.Text(len(GOAL), charset=GOAL))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game = crafter.Env(seed=int(self.np_random.integers(2**31)), length=None)
        return {"image": self.game.reset(), "goal": GOAL}, {}

    def step(self, action):
        image, reward, has_died, info = self.game.step(action)
        return {"image": image, "goal": GOAL}, reward, bool(has_died), False, info


# Crafter keeps its creatures in sets, so a seed fixes the world, but not which of them vanishes.
gymnasium.register("Crafter-v0", Crafter, max_episode_steps=10_000, nondeterministic=True)
