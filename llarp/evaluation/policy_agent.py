"""A trained policy as an agent."""

import numpy as np
from PIL import Image

from language_rearrangement import InputError
from llarp import released
from llarp.envs.protocol import Env
from llarp.evaluation.agents import Turn
from llarp.policy.actor import Actor
from llarp.policy.policy import Policy

_TOP_CHOICES = 3


class PolicyAgent:
    """Samples its skills, as in training. Frames of another size are resized to its own."""

    def __init__(self, policy: Policy, env: Env) -> None:
        if not released.same_skills(policy.skills, env):
            raise InputError("the policy was trained with other skills than this environment's.")
        self._actor, self._size = Actor(policy, env.num_envs), (policy.settings.image_size,) * 2
        self.choices: dict[int, list[tuple[int, float]]] = {}
        """For each row of the last turn, its likeliest skills and their probabilities."""

    def act(self, turn: Turn) -> list[int]:
        observation = turn.observation
        if observation["image"].shape[1:3] != self._size:
            resized = [
                np.asarray(Image.fromarray(frame).resize(self._size)) for frame in observation["image"]
            ]
            observation = {**observation, "image": np.stack(resized)}
        decision = self._actor.observe(observation, turn.previous_skills, turn.frame_since)
        rows = dict(zip(turn.previous_skills, decision.log_probabilities_NA.cpu().numpy(), strict=True))
        self.choices = {
            row: [(int(s), round(float(np.exp(scores[s])), 3)) for s in np.argsort(-scores)[:_TOP_CHOICES]]
            for row, scores in rows.items()
        }
        return [int(np.argmax(s + turn.rngs[row].gumbel(size=len(s)))) for row, s in rows.items()]
