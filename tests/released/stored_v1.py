"""Writes the files that later releases are held to, and holds what their tests must do in the same way.

Run it with a release on the path, never with the working tree:

    PYTHONPATH=RELEASE:tests python tests/released/stored_v1.py tests/released/v1
"""

import contextlib
import json
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from helpers import official_content, write_pickle

import llarp
from language_rearrangement import read_episodes
from language_rearrangement.goals import goal_tree

SMALL = "preset=smoke", "precision=fp32", "device=cpu", "run.eval_episodes=0", "ppo.num_envs=4"
SMALL += "policy.adapter_width=8", "policy.head_width=8"
RUN = *SMALL, "run.total_steps=480"
STOPPED_AFTER_UPDATES = 4
POLICIES = {
    "grounded": (),
    "flat": ("policy.head=flat",),
    "paper": ("policy.head=flat", "policy.own_state=false", "policy.vision=random:test_resnet"),
    "lstm": ("policy.core=lstm",),
    "lora": ("policy.lora_rank=2", "policy.prompt='Task: {instruction} Frames:'"),
}
EPISODE_FILES = "episodes.jsonl", "compact", "official.pickle"
METHODS = "rememberer", "kalm", "dicl"


def probabilities(folder):
    """At each step of two made-up episodes, which depend on no world."""
    policy = llarp.Policy.from_pretrained(folder, precision="fp32")
    actor, size, steps = llarp.Actor(policy, 2), policy.settings.image_size, []
    for step, previous in enumerate([(None, None), (6, 9), (33, 17), (12, 55)]):
        pixels = (np.arange(2 * size * size * 3) * (step + 3) // 7 % 256).astype(np.uint8)
        observation = {
            "image": pixels.reshape(2, size, size, 3),
            "instruction": ("Bring the apple to the sofa.", "Find a clamp."),
            "holding": np.array([step >= 2, 0]),
        }
        log_probabilities, _ = actor.observe(observation, dict(enumerate(previous)))
        steps.append(log_probabilities.exp().numpy())
    return np.array(steps)


def described(episodes):
    """Every field, as JSON values."""
    fields = "id", "split", "family", "instruction", "scene", "apartment", "objects", "start", "seed", "flaw"
    records = [
        {name: getattr(e, name) for name in (*fields, "recorded_subgoals")} | {"goal": goal_tree(e.goal)}
        for e in episodes
    ]
    return json.loads(json.dumps(records))


def _run(*words):
    assert llarp.main(list(words)) == 0


def _write_runs():
    from llarp.training.run_folder import RunFolder

    _run("train", *RUN, "run.dir=whole")
    shutil.move("whole/metrics.jsonl", "loss_curve.jsonl")
    shutil.rmtree("whole")
    log = RunFolder.log

    def log_and_stop(folder, record):
        log(folder, record)
        if record["update"] == STOPPED_AFTER_UPDATES:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(RunFolder, "log", log_and_stop):
        assert llarp.main(["train", *RUN, "run.dir=run"]) == 128 + signal.SIGTERM
    min(Path("run/checkpoints").iterdir()).unlink()


def _write_policies():
    Path("policies").mkdir()
    for name, words in POLICIES.items():
        # A high rate takes the weights far enough from their start for the inputs to matter.
        _run("train", *SMALL, *words, "run.total_steps=200", "ppo.learning_rate=0.03", "run.dir=whole")
        shutil.move("whole/policy", f"policies/{name}")
        shutil.rmtree("whole")
        np.save(f"policies/{name}.npy", probabilities(f"policies/{name}"))


def _write_episodes():
    few = "splits=[train,conditional_instructions]", "count=1"
    _run("episodes", *few, "format=jsonl", "out=episodes.jsonl")
    _run("episodes", *few, "format=compact", "out=compact")
    write_pickle(Path("official.pickle"), official_content(read_episodes("episodes.jsonl")))
    Path("episodes_read.json").write_text(json.dumps({f: described(read_episodes(f)) for f in EPISODE_FILES}))
    _run(
        "eval", "policy=run", "episodes=episodes.jsonl", "gif_episodes=0", "report_frames=0", "out=evaluation"
    )
    _run("episodes", "format=habitat", "out=stand_ins")
    with tarfile.open("stand_ins.tar.xz", "w:xz") as archive:
        archive.add("stand_ins")
    shutil.rmtree("stand_ins")


def write(folder):
    from llarp import schema, settings

    folder.mkdir()
    with contextlib.chdir(folder):
        _write_runs()
        _write_policies()
        _write_episodes()
        for method in METHODS:
            _run(method, "preset=smoke", f"run.dir={method}")
        presets = {n: schema.values(settings.train_settings([f"preset={n}"])) for n in settings.PRESETS}
        Path("presets.json").write_text(json.dumps(presets))
    # Nothing reads these again.
    for pattern in ("*.html", "*.png", "*.gif", ".lock"):
        for path in folder.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
