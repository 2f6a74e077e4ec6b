"""What the model is asked, what it is told of earlier proposals, and how its reply is read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llarp.envs.designed_reward import NAME, DesignedReward, Variables
from llarp.envs.formulas import GRAMMAR
from llarp.evaluation.chat.protocol import Exchange, Question
from llarp.methods.design.trials import Outcome
from llarp_base.errors import InputError

_RULES = (
    "You design rewards for reinforcement learning. At each step the agent is paid the sum of your terms, "
    "and it learns to make that large. Reply with one to three terms and nothing else, each on a line of "
    f"its own, as name = formula. A formula may use the task's variables, and {GRAMMAR}."
)
# A small model needs an example of the form.
_EXAMPLE = [
    (
        "user",
        "Task: An oven must be heated to 180 degrees, with the door shut.\n"
        "Variables: heat, door, old_heat, old_door, action, reward, terminated.\n"
        "Write the reward.",
    ),
    ("assistant", "near = -abs(heat - 180)\nshut = -0.5 * door"),
]
_TERM = re.compile(rf"^[ \t`*-]*({NAME})[ \t]*=(?!=)([^#`\n]*)", re.MULTILINE)


class Proposal(NamedTuple):
    reply: str
    reward: DesignedReward | None = None
    outcome: Outcome | None = None
    refusal: str = ""
    """Why the reply is no reward."""


def question(description: str, variables: Variables, shown: Sequence[Proposal]) -> Question:
    lines = [
        f"Task: {description}",
        "A variable with old_ is from before the step. reward is the task's own.",
        f"Variables: {', '.join(variables.all)}.",
    ]
    if shown:
        lines += ["", *map(_report, shown), "Write a different reward, which will do better."]
    else:
        lines.append("Write the reward.")
    return Question([("system", _RULES), *_EXAMPLE, ("user", "\n".join(lines))])


def whole_lines(exchange: Exchange) -> str:
    """A formula that was cut off may parse, and mean something else."""
    return exchange.answer.rpartition("\n")[0] if exchange.cut_off else exchange.answer


def reward_in(reply: str, variables: Variables) -> DesignedReward:
    """Of its lines `name = formula`. Prose and code fences around them do not count."""
    terms: dict[str, str] = {}
    for name, formula in _TERM.findall(reply):
        if name in terms:
            raise InputError(f"it has the term {name} twice.")
        terms[name] = formula.strip()
    if not terms:
        raise InputError("it has no line of the form name = formula.")
    return DesignedReward(terms, variables)


def _report(proposal: Proposal) -> str:
    if not (proposal.reward and proposal.outcome):
        return f"This reply was refused:\n{proposal.reply.strip()[:200]}\nThe cause: {proposal.refusal}\n"
    lines = ["An agent was trained on this reward:"]
    lines += [f"{name} = {formula}" for name, formula in proposal.reward.terms.items()]
    for name, means in proposal.outcome.terms.items():
        lines.append(f"As it learned, {name} paid {', then '.join(f'{x:.2g}' for x in means)} a step.")
    lines.append(f"In the true task it then had {proposal.outcome}.\n")
    return "\n".join(lines)
