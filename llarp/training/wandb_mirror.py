"""Copies a run's folder to W&B as it grows, until standard input closes. See docs/training.md."""

import json
import os
import shlex
import shutil
import sys
import threading
import traceback
import uuid
from pathlib import Path
from typing import Any

import wandb
import yaml
from filelock import FileLock

from llarp.common.keywords import WITHHELD, withholding
from llarp.evaluation import results
from llarp_base import storage

_COLUMNS = {
    "success": ("split", "family", "instruction", "success", "steps", "cause", "skills"),
    "return": ("split", "instruction", "return", "steps", "skills"),
}
_POLL_SECONDS = 1.0
_SECTIONS = {
    "train": "success efficiency episode_reward episode_steps invalid_rate episodes familiarity",
    "losses": "loss policy_loss value_loss prior_loss demonstration_loss "
    "sight_loss validity_loss relevance_loss",
    "optimiser": "learning_rate entropy verb_entropy kl clip_fraction explained_variance",
    "speed": "steps_per_second collect_seconds update_seconds seconds memory_mb",
}
_OF_EPISODES = "success/", "train/success", "train/efficiency", "train/episode_reward", "train/episode_steps"
_SECTION_OF = {key: section for section, keys in _SECTIONS.items() for key in keys.split()}


def mirror(folder: Path) -> None:
    ended = threading.Event()

    def wait_for_the_end() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    run = _open_run(folder)
    last = False
    steps = 0
    episodes = 0
    is_warm = False
    envs_of_a_rank = run.config.get("ppo", {}).get("num_envs", 0)
    done = run.step if run.resumed else 0
    with (folder / "metrics.jsonl").open("rb") as metrics:
        unread = b""
        while not last:
            last = ended.wait(_POLL_SECONDS)
            *lines, unread = (unread + metrics.read()).split(b"\n")
            for record in map(json.loads, lines):
                steps = record["steps"]
                episodes += record.get("episodes", 0)
                is_warm = is_warm or episodes >= record.get("envs", envs_of_a_rank)
                if steps >= done:
                    media = _media(folder / "validation" / str(steps), "validation")
                    run.log(_in_sections(record, is_warm) | media, step=steps, commit=True)
    final = folder / "eval"
    if (final / "results.json").exists() and (summary := results.read_summary(final))["training"][-1][
        "steps"
    ] == steps:
        run.log({"steps": steps} | results.scores(summary, "eval") | _media(final, "eval"))
    run.finish()


def _run_id(folder: Path) -> str:
    """A folder that was moved stays the same run. A copy, whose original is still there, is a new one."""
    id_file = folder / "wandb/id"
    home_file = folder / "wandb/home"
    here = folder.resolve()
    home = Path(os.fsdecode(home_file.read_bytes())) if home_file.exists() else here
    if not id_file.exists() or (home.resolve() != here and (home / "wandb/id").exists()):
        storage.write_atomically(
            id_file, (not id_file.exists() and os.environ.get("WANDB_RUN_ID")) or uuid.uuid4().hex[:12]
        )
    storage.write_atomically(home_file, bytes(here))
    return id_file.read_text().strip()


def _open_run(folder: Path) -> Any:
    config = yaml.safe_load((folder / "config.yaml").read_bytes())
    if config.get("judge", {}).get("endpoint"):
        # A URL may hold a key.
        config["judge"]["endpoint"] = WITHHELD
    settings = config["wandb"]
    run_id = _run_id(folder)
    options: dict[str, Any] = {
        "id": run_id,
        # The client reads its own variable for whatever is None.
        "name": settings.get("name") or os.environ.get("WANDB_NAME") or folder.resolve().name,
        **{key: settings.get(key) for key in ("group", "tags", "notes")},
        "dir": folder,
        "project": settings["project"] or os.environ.get("WANDB_PROJECT") or "llarp",
        "entity": settings["entity"],
        "config": withholding(config),
        "allow_val_change": True,
        "settings": wandb.Settings(silent=True, console="off", init_timeout=settings["timeout"] / 2),
    }
    run = None
    if settings["mode"] == "auto" and os.environ.get("WANDB_MODE", "online") == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = wandb.init(mode="online", resume="allow", **options)
                print(f"W&B: {run.url}", flush=True)
        except Exception:  # The client's failures share no base class.
            traceback.print_exc()
            print("W&B cannot be reached, so it logs offline.", flush=True)
            wandb.teardown()
    if run is None:
        # Offline mode cannot resume. So the run is written whole, in place of its earlier part.
        earlier = list((folder / "wandb").glob(f"offline-run-*-{run_id}"))
        run = wandb.init(mode="offline", **options)
        for part in earlier:
            shutil.rmtree(part)
        print(
            f"W&B is offline. To upload: wandb sync {shlex.quote(os.path.relpath(Path(run.dir).parent))}",
            flush=True,
        )
    run.define_metric("*", step_metric="steps")
    for key in (*_SECTION_OF, "update", "imitation_steps", "envs"):
        run.define_metric(key, step_metric="steps", hidden=True)
    return run


def _in_sections(record: dict[str, Any], is_warm: bool) -> dict[str, Any]:
    """W&B makes a section of each prefix. The plain names stay, hidden, for sweeps and saved panels."""
    shown = record | {f"{_SECTION_OF[key]}/{key}": record[key] for key in record if key in _SECTION_OF}
    # The first episodes to end are those that succeed, so a few would start the curves at 100%.
    return {key: value for key, value in shown.items() if is_warm or not key.startswith(_OF_EPISODES)}


def _media(evaluation: Path, prefix: str) -> dict[str, Any]:
    if not (evaluation / "results.json").exists():
        return {}
    records = results.read_records(evaluation)
    episodes = [e | {"skills": ", ".join(e["skills"]), "return": sum(e["rewards"])} for e in records]
    columns = _COLUMNS[results.read_summary(evaluation)["measure"]]
    table = wandb.Table(columns=list(columns), data=[[e[key] for key in columns] for e in episodes])
    videos = {
        f"{prefix}/video": wandb.Video(str(gif), format="gif") for gif in evaluation.glob("episodes.gif")
    }
    return {f"{prefix}/episodes": table, **videos}


if __name__ == "__main__":
    # The mirror of a run that was killed may still be finishing.
    with FileLock(Path(sys.argv[1]) / "wandb/.lock"):
        mirror(Path(sys.argv[1]))
