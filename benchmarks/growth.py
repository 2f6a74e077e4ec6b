"""Time and peak memory of a short run as one thing grows: growth.py [CASE=SIZE ...].

A case is a setting of a run on the benchmark, or else a kind of `Growing`. The models are tiny, so that they
hide nothing. Each run has a process of its own.
"""

import resource
import subprocess
import sys
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces

import llarp

SIZES = {
    "ppo.num_envs": (24, 240),
    "run.total_steps": (4000, 40_000),
    "task.pool": (1000, 10_000),
    "actions": (100, 1000, 10_000),
    "named": (100, 1000, 10_000),
    "offered": (100, 1000, 4000),
    "instruction": (30, 300, 600),
    "text": (30, 100, 300),
}
SETTINGS = ["preset=smoke", "run.eval_episodes=0", "ppo.epochs=1", "device=cpu"]
ON_THE_BENCHMARK = ["ppo.num_envs=24", "run.total_steps=4000", "task.pool=1000"]
WORDS = [f"w{number}" for number in range(100)]


class Growing(gymnasium.Env):
    """`size` is the number of actions or offered texts, or else the steps of an episode.

    `actions` are numbered, and `named` ones have five verbs. An `instruction` changes at each step. So does
    a `text` of forty words, which stands in the sequence.
    """

    def __init__(self, case, size):
        self.case = case
        self.size = size
        self.steps = size if case in ("instruction", "text") else 30
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (32, 32, 3), np.uint8), instruction=spaces.Text(999)
        )
        self.action_space = spaces.Discrete(size if case in ("actions", "named") else 4)
        if case in ("offered", "text"):
            self.observation_space = spaces.Text(999)
            self.action_space = spaces.Text(99)
        if case == "named":
            self.metadata = {"skills": [(f"verb{n % 5}", f"thing{n // 5}") for n in range(size)]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        self.time += 1
        seen, info = self.observe()
        return seen, 0.0, False, self.time == self.steps, info

    def observe(self):
        info = {"success": False}
        if isinstance(self.action_space, spaces.Text):
            count = self.size if self.case == "offered" else 4
            pairs = self.np_random.choice(100**2, count, replace=False)
            commands = [f"move {WORDS[pair // 100]} to {WORDS[pair % 100]}" for pair in pairs]
            return self.words(40 if self.case == "text" else 4), info | {"admissible_commands": commands}
        image = self.np_random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        return {"image": image, "instruction": self.words(4) if self.case == "instruction" else "Go."}, info

    def words(self, count):
        return " ".join(self.np_random.choice(WORDS, count))


def settings_of(case, size):
    if "." in case:
        return [*ON_THE_BENCHMARK, f"{case}={size}"]
    steps = Growing(case, size).steps
    gymnasium.register("Growing-v0", Growing, max_episode_steps=steps, kwargs={"case": case, "size": size})
    lengths = f"ppo.rollout_steps={steps if case == 'instruction' else 30}", f"run.total_steps={4 * steps}"
    return ["env=Growing-v0", "ppo.num_envs=4", *lengths]


def measure(case, size):
    with tempfile.TemporaryDirectory() as folder:
        last = llarp.train([*SETTINGS, *settings_of(case, size), f"run.dir={folder}"]).metrics[-1]
    # Linux counts in KiB.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{case}={size}: {peak:,} MB, {1000 * last['seconds'] / last['steps']:.1f} ms a step")


if __name__ == "__main__":
    asked = sys.argv[1:] or [f"{case}={size}" for case, sizes in SIZES.items() for size in sizes]
    if len(asked) == 1:
        case, size = asked[0].split("=")
        measure(case, int(size))
    else:
        for one in asked:
            done = subprocess.run([sys.executable, __file__, one], capture_output=True, text=True)
            print((done.stderr if done.returncode else done.stdout).splitlines()[-1], flush=True)
