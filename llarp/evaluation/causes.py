"""Why an episode failed, if an installed package has a module `causes` that can tell."""

from collections.abc import Sequence

from language_rearrangement.task import Task
from llarp.config import installed

NO_PLAN = "no plan"
"""The agent had no skill to give."""


def cause_of_failure(skills: Sequence[object], ran_out: bool, task: Task | None) -> str:
    found = (module.cause_of_failure(skills, ran_out, task) for module in installed.modules("causes"))
    return next(found, "no known cause")
