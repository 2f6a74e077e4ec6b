"""`llarp train env=ID` beside Stable-Baselines3's default PPO, which gets twice the steps.

    python benchmarks/known_answers.py [ID:STEPS ...] [--seeds 0 1 2] [--only llarp] [--set KEY=VALUE ...]

STEPS are Stable-Baselines3's. It needs `pip install stable-baselines3 gymnasium[mujoco]`. Both policies play
the same episodes through one loop, once sampling their actions and once taking the likeliest.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

import llarp

TASKS = "CartPole-v1:20000", "InvertedPendulum-v5:30000", "Hopper-v5:200000"
EPISODES = 20
Player = tuple[Callable[[int], object], Callable[[Any, bool], Any]]
"""What starts an episode from a seed, and what gives an action, greedily or not."""


def ours(env: str, steps: int, seed: int, more: list[str]) -> Player:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet = [f"run.dir={folder}", "run.eval_episodes=0", "wandb.mode=disabled"]
        policy, _ = llarp.train(
            [f"env={env}", f"run.total_steps={steps // 2}", f"run.seed={seed}", *quiet, *more]
        )
    return policy.reset, lambda observation, greedy: policy.act(observation, greedy=greedy)


def theirs(env: str, steps: int, seed: int, _more: list[str]) -> Player:
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
    return lambda _: None, lambda observation, greedy: model.predict(observation, deterministic=greedy)[0]


def mean_return(name: str, player: Player, greedy: bool) -> float:
    start, act = player
    returns = np.zeros(EPISODES)
    with gymnasium.make(name) as env:
        for episode in range(EPISODES):
            observation, _ = env.reset(seed=10_000 + episode)
            start(episode)
            has_ended = False
            while not has_ended:
                observation, reward, terminated, truncated, _ = env.step(act(observation, greedy))
                returns[episode] += float(reward)
                has_ended = terminated or truncated
    return round(float(returns.mean()), 1)


def main() -> None:
    trainers = {"llarp": ours, "sb3": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=trainers)
    parser.add_argument("--set", nargs="+", default=[])
    given = parser.parse_args()
    for task in given.tasks:
        env, _, steps = task.rpartition(":")
        for seed in given.seeds:
            for name in [given.only] if given.only else trainers:
                began = time.process_time()
                player = trainers[name](env, int(steps), seed, given.set)
                row = {
                    "env": env,
                    "trainer": name,
                    "seed": seed,
                    "cpu_seconds": round(time.process_time() - began),
                }
                row |= {"sampled": mean_return(env, player, False), "greedy": mean_return(env, player, True)}
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
