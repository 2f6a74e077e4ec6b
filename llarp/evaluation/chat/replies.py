"""Tells a model's answer from its reasoning, wherever the model runs."""

import re
from typing import NamedTuple

from llarp.evaluation.chat.plans import opens_with_its_plan, outlasts_an_episode, parse
from llarp_base.errors import RunError

_TAG_NAMES = "think", "thinking", "thought", "thoughts", "reasoning", "reflection", "analysis", "scratchpad"
_TAGS = [
    *((f"<{name}>", f"</{name}>") for name in _TAG_NAMES),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final"),
    # The same channels, from a server that drops their special tokens.
    ("assistantanalysis", "assistantfinal"),
]
_OPENING = "|".join(re.escape(opening) for opening, _ in _TAGS)
_CLOSING = "|".join(re.escape(closing) for _, closing in _TAGS)
_PAIR = "|".join(f"{re.escape(opening)}.*?{re.escape(closing)}" for opening, closing in _TAGS)
_FLAGS = re.IGNORECASE | re.DOTALL


class Reply(NamedTuple):
    text: str
    cut_off: bool = False
    """It reached the limit of tokens."""
    reasoned_apart: bool = False
    """It came with reasoning outside `text`."""
    may_begin_in_reasoning: bool = False
    """A chat template that we cannot see may have put the opening tag into the prompt."""


def answer_in(reply: Reply, reply_tokens: int) -> str:
    """The text without its reasoning. Reasoning that the limit cut short says nothing about the model."""
    answer = re.sub(_PAIR, "\n", reply.text, flags=_FLAGS)
    answer = re.sub(rf"\A.*(?:{_CLOSING})", "", answer, flags=_FLAGS)
    answer = re.sub(rf"(?:{_OPENING}).*", "", answer, flags=_FLAGS)
    if not reply.cut_off:
        return answer
    untagged = re.sub(f"{_OPENING}|{_CLOSING}", "", reply.text, flags=_FLAGS)
    reasoned = reply.reasoned_apart or untagged.split() != answer.split()
    may_be_reasoning = reply.may_begin_in_reasoning and not outlasts_an_episode(answer)
    if reasoned or may_be_reasoning or not answer.strip():
        raise RunError(
            f"a reply was cut off before the model had finished its answer, so there is no score. Raise "
            f"agent.reply_tokens from {reply_tokens}; a model that reasons needs some thousands."
        )
    # Prose that never came to an end may have been weighing the skills that it names.
    is_musing = parse(answer).skills and not (opens_with_its_plan(answer) or outlasts_an_episode(answer))
    return "" if is_musing else answer


def left_open(prompt_end: str) -> str:
    """The tag with which a chat template begins the model's reasoning for it, if any."""
    opening = re.search(_OPENING, re.sub(_PAIR, "", prompt_end, flags=_FLAGS), flags=_FLAGS)
    return opening[0] if opening else ""
