"""TextWorld's games as a Gymnasium environment. docs/environments.md has the commands."""

from pathlib import Path

import gymnasium
import textworld

_WANTED = textworld.EnvInfos(objective=True, admissible_commands=True, won=True)
_FOR_WINNING = 10


class Games(gymnasium.Env):
    """Each episode is one of the games in `folder`."""

    action_space = gymnasium.spaces.Text(200)
    observation_space = gymnasium.spaces.Dict(
        objective=gymnasium.spaces.Text(2000), feedback=gymnasium.spaces.Text(2000)
    )

    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*.z8"))
        if not self.files:
            raise FileNotFoundError(f"{folder} has no games. Make some with tw-make.")
        self.game = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.close()
        self.game = textworld.start(str(self.files[self.np_random.integers(len(self.files))]), _WANTED)
        self.score = 0
        state = self.game.reset()
        return self.observe(state, "The game begins.")

    def step(self, action):
        state, score, has_ended = self.game.step(action)
        reward = score - self.score + _FOR_WINNING * state.won
        self.score = score
        # A room's description is long, and its first line names it.
        observation, info = self.observe(state, state.feedback.strip().partition("\n")[0])
        return observation, reward, has_ended, False, info

    def observe(self, state, feedback):
        info = {"admissible_commands": state.admissible_commands, "success": state.won}
        return {"objective": state.objective, "feedback": feedback}, info

    def close(self):
        if self.game:
            self.game.close()
        self.game = None


gymnasium.register("TextWorld-v0", Games, max_episode_steps=50)
