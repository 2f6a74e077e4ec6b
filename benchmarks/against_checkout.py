"""Training's steps a second, beside another checkout's. The two take turns, so both meet the same machine.

python benchmarks/against_checkout.py FOLDER UPDATES "settings there" "settings here"

A word in capitals, such as OMP_NUM_THREADS=1, is a variable of that side's environment.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_UP = 3


def take_turns(words: list[str]) -> None:
    """Trains, and after each update prints what it took and waits for a line."""
    import llarp

    began = time.perf_counter(), time.process_time()

    def wait(_policy: object, metrics: dict[str, float]) -> bool:
        nonlocal began
        print("turn", metrics["steps"], time.perf_counter() - began[0], time.process_time() - began[1])
        goes_on = sys.stdin.readline()
        began = time.perf_counter(), time.process_time()
        return not goes_on

    with tempfile.TemporaryDirectory() as folder:
        llarp.train([*words, f"run.dir={folder}/run", "run.eval_episodes=0"], callbacks=[wait])


def started(checkout: Path, settings: str) -> subprocess.Popen[str]:
    words = shlex.split(settings)
    variables = dict(word.split("=", 1) for word in words if word[0].isupper())
    return subprocess.Popen(
        [sys.executable, "-u", __file__, "--take-turns", *(word for word in words if not word[0].isupper())],
        env=os.environ | variables | {"PYTHONPATH": str(checkout.absolute())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def next_turn(trainer: subprocess.Popen[str]) -> list[float]:
    """Its steps so far, and this update's seconds by the clock and in its own process."""
    assert trainer.stdout
    return next([float(x) for x in line.split()[1:]] for line in trainer.stdout if line.startswith("turn "))


def main(other: Path, updates: int, words_there: str, words_here: str) -> None:
    trainers = {"there": started(other, words_there), "here": started(Path(__file__).parents[1], words_here)}
    turns = {name: [next_turn(trainer)] for name, trainer in trainers.items()}
    for _ in range(WARM_UP + updates - 1):
        for name, trainer in trainers.items():
            print(file=trainer.stdin, flush=True)
            turns[name].append(next_turn(trainer))
    speeds = {}
    for name, its in turns.items():
        trainers[name].communicate()
        steps = its[-1][0] - its[WARM_UP - 1][0]
        speeds[name], by_cpu = (steps / sum(turn[clock] for turn in its[WARM_UP:]) for clock in (1, 2))
        print(f"{name}: {speeds[name]:.0f} steps a second, and {by_cpu:.0f} for each second of its process")
    print(f"Here is {speeds['here'] / speeds['there']:.2f} times as fast.")


if __name__ == "__main__":
    if sys.argv[1] == "--take-turns":
        take_turns(sys.argv[2:])
    else:
        main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
