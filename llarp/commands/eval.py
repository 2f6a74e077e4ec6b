"""`llarp eval`."""

from rich.console import Console

from llarp.evaluation import animation
from llarp.evaluation.entrants import entrant_for
from llarp.evaluation.evaluate import evaluate
from llarp.ranks import joined
from llarp.settings import EvalSettings


def run(settings: EvalSettings, console: Console) -> None:
    with joined(settings.device, settings.rank_timeout) as ranks:
        console.quiet = ranks.rank > 0
        animation.check_format(settings.video)
        evaluate(settings, ranks, console, entrant_for(settings))
