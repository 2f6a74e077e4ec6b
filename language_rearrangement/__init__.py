"""The Language Rearrangement benchmark. Importing it registers `LanguageRearrangement-v0`."""

import gymnasium

from language_rearrangement.catalogue import MAX_STEPS, SKILLS
from language_rearrangement.episodes.generator import evaluation_episodes, training_episodes
from language_rearrangement.episodes.reading import read_episodes
from language_rearrangement.episodes.record import Episode
from language_rearrangement.episodes.splits import AGGREGATES, SPLITS
from language_rearrangement.rewards import register_reward
from llarp_base.errors import InputError

__all__ = [
    "AGGREGATES",
    "MAX_STEPS",
    "SKILLS",
    "SPLITS",
    "Episode",
    "InputError",
    "evaluation_episodes",
    "read_episodes",
    "register_reward",
    "training_episodes",
]

gymnasium.register(
    "LanguageRearrangement-v0",
    entry_point="language_rearrangement.envs:RearrangementEnv",
    vector_entry_point="language_rearrangement.envs:RearrangementVectorEnv",
)
