"""`llarp eval`."""

import sys
from typing import Any

from rich.console import Console

from llarp.config.settings import EvalSettings
from llarp.evaluation import animation
from llarp.evaluation.agent_specs import spec_for
from llarp.evaluation.evaluate import evaluate
from llarp.training.distributed import joined
from llarp_base.errors import InputError


def run(settings: EvalSettings, console: Console) -> None:
    score(settings, console)


def score(settings: EvalSettings, console: Console, agent: object = None) -> dict[str, Any]:
    _check_not_sharded(agent)
    with joined(settings.device, settings.rank_timeout) as ranks:
        console.quiet = ranks.rank > 0
        animation.check_format(settings.video)
        return evaluate(settings, ranks, console, spec_for(settings, agent, ranks))


def _check_not_sharded(agent: object) -> None:
    """Its layers are gathered through the group of ranks that made it, which has been left since."""
    # Someone else's agent may not need torch, and nothing is sharded unless this has been imported.
    if "llarp.models.sharding" in sys.modules:
        from torch.distributed.tensor import DTensor

        from llarp.policy.policy import Policy

        if isinstance(agent, Policy) and any(isinstance(weight, DTensor) for weight in agent.parameters()):
            raise InputError(
                "a sharded policy cannot play after the call that trained it. Give its folder, as in "
                f"llarp.evaluate({agent.name_or_path!r}, shard=True)."
            )
