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
    ("assistant", "heat_reward = -abs(heat - 180)\ndoor_reward = -0.5 * door"),
]
_TERM = re.compile(rf"^[ \t`*-]*({NAME})[ \t]*=(?!=)([^#`\n]*)", re.MULTILINE)
_MOST_REPEATED = 1000
"""Characters of a reply that was refused."""


class Proposal(NamedTuple):
    reply: str
    reward: DesignedReward | None = None
    outcome: Outcome | None = None
    refusal: str = ""
    """Why the reply is no reward."""


def question(description: str, variables: Variables, shown: Sequence[Proposal]) -> Question:
    """Each of `shown` becomes an earlier turn. Given them all in one text, a small model answers in prose."""
    task = (
        f"Task: {description}\n"
        "A variable with old_ is from before the step. reward is the task's own.\n"
        f"Variables: {', '.join(variables.all)}.\n"
        "Write the reward."
    )
    messages = [("system", _RULES), *_EXAMPLE, ("user", task)]
    for proposal in shown:
        messages += [("assistant", _written(proposal)), ("user", _feedback(proposal))]
    return Question(messages)


def whole_lines(start: str, exchange: Exchange) -> str:
    """A formula that was cut off may parse, and mean something else."""
    reply = start + exchange.answer
    return reply.rpartition("\n")[0] if exchange.cut_off else reply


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


def _written(proposal: Proposal) -> str:
    if proposal.reward:
        return "\n".join(proposal.reward.lines())
    # Some servers refuse an empty turn.
    return proposal.reply.strip()[-_MOST_REPEATED:] or "(nothing)"


def _feedback(proposal: Proposal) -> str:
    if not proposal.outcome:
        return f"That is refused: {proposal.refusal}\nWrite the reward."
    lines = [f"An agent learned from that. In the true task it had {proposal.outcome}."]
    for name, means in proposal.outcome.terms.items():
        lines.append(f"As it learned, {name} paid {', then '.join(f'{x:.2g}' for x in means)} a step.")
    return "\n".join([*lines, "Write a different reward, which will do better."])
