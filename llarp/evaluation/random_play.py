"""What random play scores in someone else's environment, to set beside an agent."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from llarp.evaluation import runner, statistics
from llarp.evaluation.agents import RandomAgent
from llarp.evaluation.animation import MakeEnv
from llarp.evaluation.runner import Case, Played
from llarp.evaluation.spec import UNSEEN_IMAGE_SIZE

_MOST_EPISODES = 20
_MOST_STEPS = 5000
"""Both are for one task. The episode that passes so many steps is its last."""


def scores(cases: Sequence[Case], make_env: MakeEnv) -> dict[str, dict[str, Any]]:
    """By split, on its first episodes."""
    found = {}
    for split in dict.fromkeys(case.split for case in cases):
        first = [case for case in cases if case.split == split][:_MOST_EPISODES]
        results: list[Played] = []
        with closing(make_env(first, 1, UNSEEN_IMAGE_SIZE)) as env:
            for _, played in runner.play(RandomAgent(env), env, first):
                results.append(played)
                if sum(len(one.skills) for one in results) >= _MOST_STEPS:
                    break
        found[split] = statistics.score(results) | {"return_ci95": statistics.return_interval(results)}
    return found
