"""Writes the files of the third release that later ones are held to.

Run it with that release on the path, never with the working tree:

    PYTHONPATH=RELEASE:tests python tests/released/stored_v3.py tests/released/v3
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from released.stored_v1 import probabilities

import llarp

SMALL = {"preset": "smoke", "precision": "fp32", "device": "cpu", "run.eval_episodes": 0, "ppo.num_envs": 4}
SMALL |= {"policy.adapter_width": 8, "policy.head_width": 8, "policy.learned_validity.width": 8}
ALL_FEATURES = {"policy.preamble": "In the house: {arguments}.", "policy.prompt": "{instruction} Robot: the"}
ALL_FEATURES |= dict.fromkeys(("policy.relevance", "policy.background", "policy.history_counts"), True)
FLAT = {"policy.head": "flat", "policy.step_layers": None}
FLAT |= {f"policy.{name}": False for name in ("replies", "trust", "history", "whereabouts", "validity")}
RUNS = {
    # The planner's picks give validity and relevance examples from the first update on.
    "llarp": ALL_FEATURES | {"run.total_steps": 420, "run.imitation_steps": 100},
    "words": FLAT | {"policy.head": "words", "policy.lora_rank": 2, "run.total_steps": 180},
    "gaussian": FLAT | {"env": "Pendulum-v1", "policy.head": "gaussian", "run.total_steps": 256},
    "demonstrated": FLAT | {"run.demonstrations": "dataset-v0", "ppo.demonstration_weight": 0.5},
}
RUNS["demonstrated"] |= {"run.total_steps": 240, "run.imitation_steps": 100}
STOPPED = {
    # That release turned off what Pendulum has no use for, and saved it as on.
    "idle": {"env": "Pendulum-v1", "policy.adapter": "auto"},
    # Beside validity, `auto` meant no adapter.
    "no_adapter": {"policy.adapter": "auto", "policy.trust": False, "policy.replies": False},
}
BRIEF = {
    "ppo.num_envs": 2,
    "ppo.rollout_steps": 4,
    "run.total_steps": 32,
    "policy.learned_validity.examples": 64,
}
POLICIES = "llarp", "words", "gaussian"
STOPPED_AFTER_UPDATES = 4
RECORDING = "record", "policy=planner", "count=3", "image_size=32"


def outputs(folder):
    """Probabilities, or for a Gaussian policy the density of some torques, at steps that need no world."""
    if Path(folder).name != "gaussian":
        return probabilities(folder)
    actor, steps = llarp.Actor(llarp.Policy.from_pretrained(folder, precision="fp32"), 2), []
    for step in range(4):
        vector = np.sin(np.arange(6, dtype=np.float32).reshape(2, 3) * (step + 1))
        observation = {"instruction": ("Swing up.",) * 2, "vector": vector, "holding": np.zeros(2)}
        observation["image"] = np.zeros((2, 32, 32, 3), np.uint8)
        previous = {row: np.array([0.3 * step - row], np.float32) if step else None for row in range(2)}
        decision = actor.observe(observation, previous)
        steps.append([decision.log_probability(torch.full((2, 1), x)).exp().numpy() for x in (-1.0, 0.2)])
    return np.array(steps).swapaxes(1, 2)


def _write_run(name):
    policy, _ = llarp.train(SMALL | RUNS[name] | {"run.dir": "whole"})
    shutil.move("whole/metrics.jsonl", f"loss_curves/{name}.jsonl")
    shutil.move("whole/config.yaml", f"loss_curves/{name}.yaml")
    shutil.rmtree("whole")
    if name in POLICIES:
        # Off their start, so that every weight and every constant has a say in the probabilities.
        for key, weight in policy.trained_parameters().items():
            if not key.endswith(("moments_2C", "variance_C")):
                weight.data += 30 if key.endswith("examples_A") else 0.2 * torch.randn_like(weight)
        policy.save_pretrained(f"policies/{name}")
        np.save(f"policies/{name}.npy", outputs(f"policies/{name}"))


def _write_stopped(name):
    settings = SMALL | BRIEF | STOPPED[name]
    llarp.train(settings | {"run.dir": "whole"})
    shutil.move("whole/metrics.jsonl", f"loss_curves/{name}.jsonl")
    shutil.rmtree("whole")
    llarp.train(settings | {"run.dir": name}, [lambda *_: True])


def write(folder):
    from llarp.config import parsing, presets, schema

    (folder / "loss_curves").mkdir(parents=True)
    with contextlib.chdir(folder):
        assert llarp.main([*RECORDING, "out=dataset-v0"]) == 0
        for name in RUNS:
            _write_run(name)
        for name in STOPPED:
            _write_stopped(name)
        stopping = [lambda _, metrics: metrics["update"] == STOPPED_AFTER_UPDATES]
        llarp.train(SMALL | RUNS["llarp"] | {"run.dir": "run"}, stopping)
        min(Path("run/checkpoints").iterdir()).unlink()
        values = {name: schema.values(parsing.train_settings([f"preset={name}"])) for name in presets.PRESETS}
        Path("presets.json").write_text(json.dumps(values))
    for path in folder.rglob(".lock"):
        path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
