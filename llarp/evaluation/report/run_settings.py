"""The settings that a report shows. It is made to be passed around, so it has no secret and no local path."""

from collections.abc import Mapping
from typing import Any

from llarp.common.keywords import shareable
from llarp.storage.local_paths import without_paths
from llarp_base.storage import as_json

_OF_A_RUN = "env", "episodes", "tasks", "reward_file", "seed", "steps"


def shown(summary: Mapping[str, Any]) -> dict[str, str]:
    """Those of the agent, and of the latest run that trained it, as text."""
    values: dict[str, Any] = {}
    changes = []
    for run in summary["training"][-1:]:
        values |= {key: run[key] for key in _OF_A_RUN if run.get(key) is not None}
        values |= {f"env_kwargs.{key}": value for key, value in shareable(run).items()}
        first, *changes = run.get("settings") or [{}]
        # The benchmark's do not reach someone else's environment.
        values |= {
            key: x
            for key, x in first.items()
            if not (run.get("env") and key.startswith(("task.", "habitat.")))
        }
    values |= summary.get("settings") or {}
    values.pop("step", None)

    texts = {key: _as_text(value) for key, value in values.items()}
    for stage in changes:
        for key in stage.keys() & texts.keys():
            texts[key] += f", and from step {stage['step']:,} {_as_text(stage[key])}"
    return without_paths(texts, [*summary["training"], values])


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else as_json(value, ensure_ascii=False)
