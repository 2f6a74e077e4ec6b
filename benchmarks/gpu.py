"""All that is worth measuring on a card, in about nine minutes and with no network. `make gpu` runs it.

python benchmarks/gpu.py FOLDER [--rehearse] [key=value ...]

Each stage is a process with a time limit. `gpu.json` is written again after each, so a stage that fails or
hangs costs no other. `--rehearse` runs the same stages on the CPU, with tiny models and no limits.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
FLAT = [
    "config=examples/paper_small.yaml",
    "policy.layers=null",
    "policy.image_size=224",
    "policy.head_width=512",
    "policy.cache_mb=2048",
    "ppo.env_groups=2",
    "ppo.rollout_steps=32",
    "ppo.epochs=1",
]
PAPER = [
    *FLAT,
    "policy.language=random:7b",
    "policy.vision=random:vit_base_patch16_224",
    "policy.adapter_width=4096",
    "task.pool=null",
    "ppo.num_envs=128",
    "ppo.micro_batch_tokens=4096",
    "device=cuda",
]
LEARNING = [
    "preset=llarp",
    "policy.step_layers=null",
    "ppo.num_envs=128",
    "ppo.env_groups=2",
    "policy.language=random:4x256x512x4x4",
    "policy.vision=random:resnet18:stage0",
    "policy.image_size=64",
    "ppo.learning_rate=1e-3",
    "ppo.rollout_steps=16",
    "task.pool=2000",
    "run.total_steps=50000",
    "run.validate_every=0",
    "run.eval_episodes=0",
    "wandb.mode=disabled",
    "device=cuda",
]
SEMLANG = [
    "config=examples/semlang.yaml",
    "world=builtin",
    "episodes=null",
    "policy.language=random:7b",
    "policy.vision=random:vit_large_patch14_clip_336",
    "ppo.wait_for_share=1",
    "device=cuda",
]
TINY = [
    "policy.language=random:tiny",
    "policy.image_size=32",
    "policy.adapter_width=32",
    "ppo.num_envs=4",
    "ppo.env_workers=2",
    "run.total_steps=300",
    "device=cpu",
]


def stages(scratch: Path, rehearses: bool, more: list[str]) -> list[tuple[str, int, list[str]]]:
    """Each one's name, its most seconds, and its arguments. The seconds add up to 550."""
    learning = [*LEARNING, *TINY * rehearses]
    paper = [*PAPER, *[*TINY, "policy.vision=random:test_vit"] * rehearses, *more]
    semlang = [*SEMLANG, *[*TINY, "policy.vision=random:test_vit", "ppo.rollout_steps=4"] * rehearses]
    bench = ["-m", "llarp", "bench", "train", "repeats=1"]
    speed = [str(ROOT / "benchmarks/speed.py")]
    late = "policy.step_layers=1" if rehearses else "policy.step_layers=6"
    return [
        ("tests", 75, ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/training/test_gpu.py"]),
        ("profile", 65, [*speed, str(scratch / "profile.json"), "--profile", *paper]),
        ("eager", 125, [*bench, *paper, f"out={scratch / 'eager.json'}"]),
        ("compiled", 115, [*speed, str(scratch / "compiled.json"), *paper, "compile=true"]),
        ("learning", 45, ["-m", "llarp", "train", *learning, f"run.dir={scratch / 'run'}"]),
        ("late_entry", 45, [*speed, str(scratch / "late_entry.json"), *paper, late]),
        ("semlang", 80, [*speed, str(scratch / "semlang.json"), *semlang]),
    ]


def figures(scratch: Path, stage: str) -> Any:
    """What a stage has left, even if it was cut short."""
    if stage == "learning" and (log := scratch / "run/metrics.jsonl").exists():
        lines = (json.loads(line) for line in log.read_text().splitlines(keepends=True) if line[-1] == "\n")
        return [{key: line.get(key) for key in ("steps", "success", "steps_per_second")} for line in lines]
    return json.loads(path.read_bytes()) if (path := scratch / f"{stage}.json").exists() else None


def main(folder: Path, rehearses: bool, more: list[str]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
    found = dict[str, Any]()
    with tempfile.TemporaryDirectory() as scratch, (folder / "gpu.log").open("w") as log:
        for name, seconds, arguments in stages(Path(scratch), rehearses, more):
            print(f"== {name}", file=log, flush=True)
            began = time.perf_counter()
            limit = None if rehearses else seconds
            try:
                command = [sys.executable, *arguments]
                done = subprocess.run(command, cwd=ROOT, env=variables, stdout=log, stderr=log, timeout=limit)
                outcome = "failed" if done.returncode else "ok"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            spent = time.perf_counter() - began
            found[name] = {"outcome": outcome, "seconds": spent, "figures": figures(Path(scratch), name)}
            (folder / "gpu.json").write_text(json.dumps({"rehearsal": rehearses, **found}, indent=1))
            print(f"{name}: {outcome}, in {spent:.0f} s", flush=True)
    print(f"The figures are in {folder / 'gpu.json'}, and what was printed in gpu.log.")
    return any(stage["outcome"] != "ok" for stage in found.values())


if __name__ == "__main__":
    words = [word for word in sys.argv[2:] if word != "--rehearse"]
    sys.exit(main(Path(sys.argv[1]), "--rehearse" in sys.argv, words))
