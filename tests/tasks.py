"""Small environments, one of each kind of observation and action. They register themselves."""

import gymnasium
import numpy as np
from gymnasium import spaces

_IMAGE = spaces.Box(0, 255, (16, 16, 3), np.uint8)


class Short(gymnasium.Env):
    """Two to four steps, each with a cue that the action should match."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 5)
        return self.cued()

    def step(self, action):
        reward = self.reward(action)
        self.left -= 1
        observation, info = self.cued()
        return observation, float(reward), self.left == 0, False, info

    def cued(self):
        self.cue = int(self.np_random.integers(2))
        return self.observe(), self.info()

    def reward(self, action):
        return action == self.cue

    def info(self):
        return {"steps_left": self.left}


class Robot(Short):
    """Everything at once. With `shown`, only that part has the cue."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        head=_IMAGE,
        wrist=_IMAGE,
        goal=spaces.Text(20),
        feedback=spaces.Text(20),
        arm=spaces.Dict(joints=spaces.Box(-1, 1, (3,))),
    )

    def __init__(self, shown=None):
        self.shown = shown

    def observe(self):
        cue = {key: self.cue * (self.shown in (None, key)) for key in ("head", "wrist", "feedback", "arm")}
        frames = {key: np.zeros(_IMAGE.shape, np.uint8) for key in ("head", "wrist")}
        for key, frame in frames.items():
            frame[:8] = 255 * cue[key]
        texts = {"goal": "match the cue", "feedback": ["left", "to the right"][cue["feedback"]]}
        return frames | texts | {"arm": {"joints": np.full(3, cue["arm"], np.float32)}}


class Doors(Short):
    """Text alone, and texts as actions."""

    action_space = observation_space = spaces.Text(40)

    def observe(self):
        return f"the {['red', 'blue'][self.cue]} door is lit"

    def info(self):
        commands = ["open red door", "open blue door", "open red door slowly", "wait"][: 2 + self.left % 3]
        return {"admissible_commands": list(map(str, self.np_random.permutation(commands)))}

    def reward(self, action):
        return action == f"open {['red', 'blue'][self.cue]} door"


class Dial(Short):
    action_space = spaces.Box(10, 14, (2,))
    observation_space = spaces.Box(0, 1, (1,))

    def observe(self):
        return np.array([self.cue], np.float32)

    def reward(self, action):
        assert self.action_space.contains(action)
        return 1 - abs(action[0] - (11 + 2 * self.cue))


class Switches(Short):
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 5])
    observation_space = spaces.Discrete(2)

    def observe(self):
        return self.cue

    def reward(self, action):
        assert self.action_space.contains(action)
        return (action[0] == self.cue) / 2 + (action[1] == 7) / 2


class Named(Short):
    """It fails at any skill that is not its own."""

    observation_space = spaces.Discrete(2)

    def __init__(self, skills):
        self.metadata = {"skills": skills}
        self.action_space = spaces.Discrete(len(skills))

    def observe(self):
        return self.cue

    def reward(self, action):
        return self.metadata["skills"][action] == "press"


for kind in (Robot, Doors, Dial, Switches):
    gymnasium.register(f"{kind.__name__}-v0", kind)
gymnasium.register("Bell-v0", Named, kwargs={"skills": ["wait", "press"]})
gymnasium.register("Lift-v0", Named, kwargs={"skills": ["press", "leave", "wait"]})
