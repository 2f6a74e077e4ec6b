"""All that is worth measuring on a card, within ten minutes and with no network. `make gpu` runs it.

python benchmarks/gpu.py FOLDER [--rehearse] [key=value ...]

Each stage is a process with a time limit. `gpu.json` is written again after each, so a stage that fails or
hangs costs no other. `--rehearse` runs the same stages on the CPU, with tiny models and no limits.
"""

import json
import math
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import IO, Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
ON_ONE_CARD = [
    "world=builtin",
    "episodes=null",
    "policy.language=random:7b",
    "policy.vision=random:vit_base_patch16_224",
    "policy.image_size=224",
    "ppo.wait_for_share=1",
]
MANY = ["ppo.num_envs=256", "policy.cache_mb=16384"]
RUN = ["run.validate_every=0", "run.eval_episodes=0", "wandb.mode=disabled"]
LEARNING = [
    "preset=llarp_mlp",
    "task.families=[go_to]",
    "task.pool=200",
    "policy.language=random:4x256x512x4x4",
    "policy.layers=null",
    "policy.step_layers=null",
    "policy.own_state_gain=1",
    "policy.vision=random:resnet18:stage0",
    "policy.image_size=32",
    "ppo.rollout_steps=8",
    "run.total_steps=10000",
    "run.checkpoint_every=2",
    *RUN,
]
TINY = [
    "policy.language=random:tiny",
    "policy.vision=random:test_vit",
    "policy.image_size=32",
    "policy.adapter_width=32",
    "ppo.num_envs=4",
    "ppo.env_workers=2",
    "ppo.rollout_steps=4",
    "device=cpu",
]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
_MOST_APART = 0.15
"""Of the two learning runs' success, in any third of their steps."""


class Stage(NamedTuple):
    name: str
    most_seconds: int
    arguments: list[str]
    killed_at: Path | None = None
    """It is killed once there is a file here, and then started again."""


def stages(scratch: Path, rehearses: bool, more: list[str]) -> list[Stage]:
    """Their seconds add up to 570."""
    paper = [*ON_ONE_CARD, *TINY * rehearses, *more]
    many = MANY * (not rehearses)
    device = "device=cpu" if rehearses else "device=cuda"

    def speed(name: str, seconds: int, *words: str) -> Stage:
        return Stage(name, seconds, [*TORCHRUN, "benchmarks/speed.py", str(scratch / f"{name}.json"), *words])

    def race(name: str, seconds: int, *words: str) -> Stage:
        bench = ["-m", "llarp", "bench", "train", "repeats=1"]
        return Stage(name, seconds, [*bench, *words, f"out={scratch / name}.json"])

    return [
        Stage("tests", 70, ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/training/test_gpu.py"]),
        speed("paper", 45, "--profile", "preset=paper", *paper),
        speed("paper_256", 50, "preset=paper", *many, *paper),
        speed("paper_fast", 35, "preset=paper_fast", *paper),
        speed("paper_fast_256", 50, "preset=paper_fast", *many, *paper),
        Stage("on_the_cpu", 45, ["train.py", *LEARNING, "device=cpu", f"run.dir={scratch / 'on_the_cpu'}"]),
        Stage(
            "learning",
            60,
            [*TORCHRUN, "train.py", *LEARNING, device, f"run.dir={scratch / 'learning'}"],
            killed_at=scratch / "learning/policy",
        ),
        race("reference", 75, "preset=paper", *paper),
        speed("compiled", 140, "preset=paper", *paper, "compile=true"),
    ]


def run(stage: Stage, variables: dict[str, str], log: IO[str], most_seconds: float) -> str:
    """Its outcome. Whatever it has started ends with it."""
    deadline = time.perf_counter() + most_seconds
    for killed_at in [stage.killed_at, None] if stage.killed_at else [None]:
        process = psutil.Popen(
            [sys.executable, *stage.arguments], cwd=ROOT, env=variables, stdout=log, stderr=log
        )
        while process.poll() is None:
            is_late = time.perf_counter() > deadline
            if is_late or (killed_at and killed_at.exists()):
                for one in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        one.kill()
                process.wait()
                if is_late:
                    return "out of time"
                break
            time.sleep(0.05)
        else:
            return "failed" if process.returncode or killed_at else "ok"
    return "failed"


def figures(scratch: Path, stage: str) -> Any:
    """What a stage has left, even if it was cut short."""
    if (log := scratch / stage / "metrics.jsonl").exists():
        lines = (json.loads(line) for line in log.read_text().splitlines(keepends=True) if line[-1] == "\n")
        keys = "steps", "episodes", "success", "steps_per_second"
        return [{key: line.get(key) for key in keys} for line in lines]
    return json.loads(path.read_bytes()) if (path := scratch / f"{stage}.json").exists() else None


def compared(found: dict[str, Any]) -> dict[str, Any]:
    """The run that was killed must have every update once, and learn as the CPU's does."""
    curves = {name: found[name]["figures"] or [] for name in ("on_the_cpu", "learning")}
    ours, theirs = ([update["steps"] for update in curve] for curve in curves.values())
    if not ours or ours != theirs:
        return {"outcome": "failed", "figures": None}
    thirds = {name: success_by_third(curve) for name, curve in curves.items()}
    are_alike = all(abs(one - other) <= _MOST_APART for one, other in zip(*thirds.values(), strict=True))
    # Early on, only the episodes that were won have ended. So it must also end more of them than at first.
    first, *_, last = (update["episodes"] for update in curves["learning"])
    has_learned = thirds["learning"][-1] > 1 - _MOST_APART and last > 2 * first
    return {"outcome": "ok" if are_alike and has_learned else "failed", "figures": thirds}


def success_by_third(curve: list[dict[str, Any]]) -> list[float]:
    thirds = (curve[part * len(curve) // 3 : (part + 1) * len(curve) // 3] for part in range(3))
    return [
        fmean([update["success"] or 0 for update in third], [update["episodes"] for update in third])
        for third in thirds
    ]


def main(folder: Path, rehearses: bool, more: list[str]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
    found = dict[str, Any]()

    def keep(name: str, result: dict[str, Any]) -> None:
        found[name] = result
        (folder / "gpu.json").write_text(json.dumps({"rehearsal": rehearses, **found}, indent=1))
        print(f"{name}: {result['outcome']}", flush=True)

    with tempfile.TemporaryDirectory() as scratch, (folder / "gpu.log").open("w") as log:
        for stage in stages(Path(scratch), rehearses, more):
            print(f"== {stage.name}", file=log, flush=True)
            began = time.perf_counter()
            outcome = run(stage, variables, log, math.inf if rehearses else stage.most_seconds)
            spent = time.perf_counter() - began
            keep(
                stage.name,
                {"outcome": outcome, "seconds": spent, "figures": figures(Path(scratch), stage.name)},
            )
    keep("curves", compared(found))
    print(f"The figures are in {folder / 'gpu.json'}, and what was printed in gpu.log.")
    return any(stage["outcome"] != "ok" for stage in found.values())


if __name__ == "__main__":
    words = [word for word in sys.argv[2:] if word != "--rehearse"]
    sys.exit(main(Path(sys.argv[1]), "--rehearse" in sys.argv, words))
