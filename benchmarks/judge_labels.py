"""The judge's verdicts against the privileged planner's subgoals, before any training.

    python benchmarks/judge_labels.py [MODEL ...] [--prompts next_step yes_no FILE] [--episodes 40]

Each episode of the training families is played twice: by the planner, and at random. A step is good if it
reaches a subgoal. One that ends the episode is left out, since success pays for it, and so is a failed
attempt, which the model is never asked about. Intervals are 95%, by resampling episodes.
"""

import argparse
import random
import time
from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

import llarp
from language_rearrangement import SKILLS, Episode, training_episodes
from language_rearrangement.task import Task, TaskOptions
from language_rearrangement.worlds.builtin.world import stage
from llarp.config.settings import JudgeSettings
from llarp.envs.protocol import Array
from llarp.training.judge.prompt import Case, Step
from llarp.training.judge.verdicts import NO_INSTRUCTION, Verdicts

MOST_STEPS = 10
RESAMPLES = 400
LEAST_VERDICT = 0.1
"""Precision and recall count a step as paid above this."""
llarp.register_reward("subgoals", lambda new_subgoals, **_: new_subgoals)


def play(episode: Episode, choose: Callable[[Task], int]) -> list[tuple[Case, bool]]:
    options = TaskOptions(reward="subgoals", max_steps=MOST_STEPS)
    task = Task(episode, stage(episode, episode.seed), episode.seed, options)
    labelled: list[tuple[Case, bool]] = []
    while True:
        skill = choose(task)
        held = task.state.held is not None
        reward, terminated, truncated = task.step(skill)
        if terminated or truncated:
            return labelled
        step = Step.of(SKILLS[skill].verb, SKILLS[skill].argument, held, task.state.held is not None)
        labelled.append((Case(episode.instruction, [case.step for case, _ in labelled], step), reward > 0))


def area_under_curve(scores: Array, is_good: Array) -> float:
    """How often a good step outranks another. A tie counts half."""
    good = is_good.sum()
    return float((rankdata(scores)[is_good].sum() - good * (good + 1) / 2) / (good * (~is_good).sum()))


class Labels:
    def __init__(self, count: int) -> None:
        rng = random.Random(0)
        players = Task.planner_skill, lambda _: rng.randrange(len(SKILLS))
        rows = [
            (case, is_good, number, player is not Task.planner_skill)
            for number, episode in enumerate(training_episodes(count, seed=1))
            for player in players
            for case, is_good in play(episode, player)
        ]
        hand_verbs = {case.step.verb for case, *_ in rows if case.step.changed_hand}
        rows = [row for row in rows if not row[0].step.has_failed(hand_verbs)]
        self.cases, *columns = zip(*rows, strict=True)
        self.is_good, numbers, self.is_random = map(np.array, columns)
        by_episode = [np.flatnonzero(numbers == number) for number in range(count)]
        draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
        self.resamples = [np.concatenate([by_episode[number] for number in draw]) for draw in draws]

    def interval(self, statistic: Callable[[Array], float]) -> str:
        low, high = np.nanpercentile(list(map(statistic, self.resamples)), [2.5, 97.5])
        return f"{statistic(np.arange(len(self.cases))):.2f} ({low:.2f} to {high:.2f})"

    def area(self, scores: Array) -> str:
        return self.interval(lambda some: area_under_curve(scores[some], self.is_good[some]))

    @np.errstate(invalid="ignore")
    def share(self, of: Array, among: Array) -> str:
        """A resample that has none to count among is left out."""
        both = of & among
        return self.interval(lambda some: both[some].sum() / among[some].sum()) if among.any() else "none"

    def describe(self, verdicts: Array) -> dict[str, str]:
        is_paid = verdicts > LEAST_VERDICT
        return {
            "AUC": self.area(verdicts),
            "precision": self.share(self.is_good, is_paid),
            "recall": self.share(is_paid, self.is_good),
            "recall in the planner's play": self.share(is_paid, self.is_good & ~self.is_random),
            "precision in random play": self.share(self.is_good, is_paid & self.is_random),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--prompts", nargs="+", default=["next_step", "yes_no"])
    parser.add_argument("--episodes", type=int, default=40)
    given = parser.parse_args()
    labels = Labels(given.episodes)
    cases = labels.cases
    print(f"{len(cases)} steps, of which {labels.is_good.sum()} are good.")
    is_named = [case.step.argument.lower() in case.instruction.lower() for case in cases]
    print("No model: the instruction has the skill's argument.", labels.describe(np.array(is_named)))

    for model in given.models:
        for prompt in given.prompts:
            verdicts = Verdicts(JudgeSettings(model=model, prompt=prompt), "auto", "auto")
            began = time.process_time()
            row = labels.describe(verdicts.of(cases))
            own = verdicts.probabilities(cases)
            usual = verdicts.probabilities([case._replace(instruction=NO_INSTRUCTION) for case in cases])
            row |= {
                "AUC of the probability": labels.area(own),
                "AUC of the ratio": labels.area(own / usual.clip(1e-38)),
            }
            print(model, prompt, row, f"{time.process_time() - began:.0f} s", flush=True)
            del verdicts  # Or else two models would be in memory.


if __name__ == "__main__":
    main()
