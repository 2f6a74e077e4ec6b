"""Training with the judge's reward, beside its controls. Success is the only true reward.

    python benchmarks/judge_controls.py [--seeds 1 2 3] [--set KEY=VALUE ...]

At each update two controls pay what the judge did in the run of the same seed: spread evenly, or in its very
amounts at random steps. Two more keep the judge's rules, and put something simple in its model's place.
The planner's dense reward is privileged. Every policy is scored on the same 200 new episodes in new layouts.
Intervals are 95%, over episodes and seeds. The settings were chosen on seed 0.
"""

import argparse
import contextlib
import io
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
import torch

import llarp
from language_rearrangement.envs import RearrangementVectorEnv
from llarp.envs.protocol import Array
from llarp.evaluation.statistics import wilson_interval, with_seeds
from llarp.training.judge.verdicts import Verdicts

SUCCESS = 10.0
EPISODES = 200
TRAINING_EPISODE_STEPS = 12
TASKS = str(Path(__file__).with_name("judge_tasks.yaml"))
TRAINING = {
    "preset": "llarp_mlp",
    "policy.blind": True,
    "policy.image_size": 16,
    "policy.vision": "random:resnet18:stage0",
    "tasks": TASKS,
    "task.pool": 100,
    "task.reward": "success",
    "task.patience": None,  # It goes by the planner's subgoals, so a fixed limit takes its place.
    "ppo.num_envs": 32,
    "ppo.rollout_steps": 16,
    "ppo.minibatches": 4,
    "ppo.prior_share": 0.5,
    "ppo.anneal": False,
    "run.total_steps": 16_000,
    "run.eval_episodes": 0,
    "wandb.mode": "disabled",
}
ROWS: dict[str, dict[str, object]] = {
    "the model's": {
        "judge.model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "judge.weight": 1.5,
        "algorithm": "noting",
    },
    "none": {},
    "constant": {"algorithm": "constant"},
    "shuffled": {"algorithm": "shuffled"},
    "every step alike": {"judge.model": "random:tiny", "judge.weight": 1.5},
    "word match": {"judge.model": "random:tiny", "judge.weight": 1.5},
    "the planner's": {"task.reward": "paper"},
}
USUAL_VERDICT = 0.4
"""About what the model gives a good step."""
STAND_INS = {
    "every step alike": lambda _, cases: [USUAL_VERDICT for _ in cases],
    "word match": lambda _, cases: [USUAL_VERDICT * (c.step.argument in c.instruction) for c in cases],
}


class Noting(llarp.PPO):
    """Plain PPO, which keeps what the judge paid for each step of each update."""

    paid: ClassVar[list[Array]] = []

    def update(self, rollout: llarp.Rollout, *more: Any) -> dict[str, float]:
        added = rollout["reward"] - SUCCESS * rollout["terminated"]
        self.paid.append(added[rollout["acted"] > 0].cpu().numpy())
        return super().update(rollout, *more)


class Constant(llarp.PPO):
    updates = 0

    def amounts(self, paid: Array, steps: int, rng: np.random.Generator) -> Array:
        return np.full(steps, paid.mean())

    def update(self, rollout: llarp.Rollout, optimiser: Any, rng: np.random.Generator) -> dict[str, float]:
        # Two runs can be an update apart in length.
        paid = Noting.paid[min(self.updates, len(Noting.paid) - 1)]
        self.updates += 1
        added = torch.zeros_like(rollout["reward"])
        # A generator of its own leaves PPO the minibatches of the other rows.
        amounts = self.amounts(paid, rollout.steps, rng.spawn(1)[0])
        added[rollout["acted"] > 0] = torch.from_numpy(amounts).to(added)
        rollout.columns["reward"] = rollout["reward"] + added
        return super().update(rollout, optimiser, rng)


class Shuffled(Constant):
    def amounts(self, paid: Array, steps: int, rng: np.random.Generator) -> Array:
        return np.resize(rng.permutation(paid), steps)


def success_of(settings: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        short = partial(RearrangementVectorEnv, max_steps=TRAINING_EPISODE_STEPS)
        with patch("llarp.envs.rearrangement.RearrangementVectorEnv", short):
            policy, _ = llarp.train(settings | {"run.dir": f"{folder}/run"})
        quiet = {"gif_episodes": 0, "report_frames": 0}
        scores = llarp.evaluate(policy, tasks=TASKS, count=EPISODES, out=f"{folder}/eval", **quiet)
    return float(scores["splits"]["small_move"]["success"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[])
    given = parser.parse_args()
    llarp.register_reward("success", lambda success, **_: SUCCESS * success)
    for objective in (Noting, Constant, Shuffled):
        llarp.register_objective(objective.__name__.lower(), objective)

    successes: dict[str, list[float]] = {name: [] for name in ROWS}
    for seed in given.seeds:
        Noting.paid.clear()
        for name, own in ROWS.items():
            began = time.process_time()
            changes = dict(word.split("=", 1) for word in given.set)
            with patch.object(Verdicts, "of_the_model", STAND_INS.get(name, Verdicts.of_the_model)):
                successes[name].append(success_of(TRAINING | own | changes | {"run.seed": seed}))
            print(
                f"seed {seed}, {name}: {successes[name][-1]:.1%} in {time.process_time() - began:.0f} s",
                flush=True,
            )

    for name, by_seed in successes.items():
        mean = fmean(by_seed)
        low, high = with_seeds(mean, wilson_interval(mean * EPISODES, EPISODES), by_seed)
        print(f"{name}: {mean:.1%} ({low:.1%} to {high:.1%})")


if __name__ == "__main__":
    main()
