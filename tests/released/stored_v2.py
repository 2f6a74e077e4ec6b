"""Writes the files of the second release that later ones are held to.

Run it with that release on the path, never with the working tree:

    PYTHONPATH=RELEASE:tests python tests/released/stored_v2.py tests/released/v2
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
SMALL |= {"policy.adapter_width": 8, "policy.head_width": 8, "policy.reader": None}
TIED = {
    "policy.head": "tied",
    "policy.step_layers": 1,
    "policy.preamble": "In the house: {arguments}.",
    "policy.prompt": "Person: {instruction} Robot: the",
    "policy.history": True,
}
POLICIES = {
    "validity": TIED | {"policy.validity": True},
    "relevance": TIED | {"policy.relevance": True},
    "resampler": {"policy.head": "flat", "policy.tokens_per_frame": 3, "policy.vision": "random:test_vit"},
    "extension": {"policy.head": "flat", "policy.extensions": ["validity"]},
}
RUN = SMALL | TIED | {"policy.validity": True, "policy.relevance": True, "task.arrangements": 5}
# The planner's picks give validity and relevance examples from the first update on.
RUN |= {"run.total_steps": 420, "run.imitation_steps": 100}
STOPPED_AFTER_UPDATES = 4
EVALUATION = {"splits": ["train", "context"], "count": 2, "precision": "fp32"}
EVALUATION |= {"gif_episodes": 0, "report_frames": 0}


class NamedLikeOurs(llarp.Extension):
    """The manual's example has the name `validity`."""

    def __init__(self, policy):
        super().__init__()
        self.layer = torch.nn.Linear(policy.language.width, 1)


def _write_policies():
    for name, settings in POLICIES.items():
        policy, _ = llarp.train(SMALL | settings | {"run.total_steps": 1, "run.dir": "whole"})
        shutil.rmtree("whole")
        # Off their start, so that every weight and every constant has a say in the probabilities.
        for key, weight in policy.trained_parameters().items():
            if not key.endswith("moments_2C"):
                weight.data += 30 if key.endswith("examples_A") else 0.2 * torch.randn_like(weight)
        policy.save_pretrained(f"policies/{name}")
        np.save(f"policies/{name}.npy", probabilities(f"policies/{name}"))


def _write_runs():
    llarp.train(RUN | {"run.dir": "whole"})
    shutil.move("whole/metrics.jsonl", "loss_curve.jsonl")
    shutil.rmtree("whole")
    llarp.train(RUN | {"run.dir": "run"}, [lambda _, metrics: metrics["update"] == STOPPED_AFTER_UPDATES])
    min(Path("run/checkpoints").iterdir()).unlink()
    llarp.evaluate("run", EVALUATION, out="evaluation")


def write(folder):
    from llarp import schema, settings

    llarp.register_extension("validity", NamedLikeOurs)
    folder.mkdir()
    with contextlib.chdir(folder):
        _write_policies()
        _write_runs()
        presets = {n: schema.values(settings.train_settings([f"preset={n}"])) for n in settings.PRESETS}
        Path("presets.json").write_text(json.dumps(presets))
    for path in [*folder.rglob("*.html"), *folder.rglob(".lock")]:
        path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
