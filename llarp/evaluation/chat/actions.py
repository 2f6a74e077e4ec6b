"""The actions that an answer names, in any environment. `plans.py` reads the benchmark's more closely."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from llarp.common.interface import Interface
from llarp.envs.actions import checked_action
from llarp.envs.protocol import Action
from llarp.evaluation.chat.plans import Plan

_PLAN_KEY = re.compile(r'"executable_plan"\s*:\s*')
_LIST = re.compile(r"\[[^\[\]]*\]")


def executable_plan(answer: str, names: Sequence[str]) -> Plan | None:
    """From JSON with `action_id` and `action_name` for each step. A name outranks its id."""
    numbers = {name.lower(): number for number, name in enumerate(names)}
    for key in reversed(list(_PLAN_KEY.finditer(answer))):
        with suppress(ValueError, RecursionError):
            steps, _ = json.JSONDecoder().raw_decode(answer, key.end())
            if isinstance(steps, list) and any(isinstance(s, dict) and "action_id" in s for s in steps):
                found = [_skill(step, numbers, len(names)) for step in steps]
                return Plan([skill for skill in found if skill is not None], found.count(None))
    return None


def named_in(answer: str, names: Sequence[str]) -> Plan:
    """Each whole name, in order. The longest comes first, so "open door" is not read as "open"."""
    numbers = {" ".join(name.lower().split()): number for number, name in enumerate(names) if name.strip()}
    pattern = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    found = re.findall(rf"(?<!\w)(?:{pattern})(?!\w)", " ".join(answer.lower().split())) if numbers else []
    return Plan([numbers[name] for name in found], 0)


def numbers_in(answer: str, interface: Interface) -> list[Action]:
    """The last list in brackets that is an action."""
    for listed in reversed(_LIST.findall(answer)):
        with suppress(ValueError):
            return [checked_action(json.loads(listed), interface, 0)]
    return []


def _skill(step: object, numbers: dict[str, int], count: int) -> int | None:
    if not isinstance(step, dict):
        return None
    name = " ".join(str(step.get("action_name")).lower().split())
    its_id = str(step.get("action_id"))
    is_known = its_id.isdecimal() and int(its_id) < count
    return numbers.get(name, int(its_id) if is_known else None)
