"""Why a policy took a step: each possible cause is taken away in turn, and the policy decides again.

With a the action that was taken, π the policy, and π' the same policy without the cause:

    effect = max(0, 1 - π'(a) / π(a))

That is how much less likely the action becomes, be it a skill, a text or numbers. Over sampled actions
its mean is the total variation distance between π and π': the share of actions that would have to change.

A cause is taken away so that what is left could have happened, since a policy also reacts to an odd input:

    a word     is left out of the instruction
    a sense    gives what it gave in another episode, from the start. A black frame is one that the policy has
               never seen, and a single strange frame would be sudden motion
    a step     is cut out, with what was observed, what was done, and what that did to the hand

Every other action stays as it was taken. Shapes: V versions of an episode, T steps.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from llarp.envs.protocol import Action, Array
from llarp.policy.actor import Actor
from llarp.policy.distributions import Categorical
from llarp.policy.model import LLaRP

LEAST_CITED = 0.25
"""Above what rounding alone can do to a policy in 8 or 16 bits."""
_MOST_CITED = 3
_ROWS_AT_ONCE = 64
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")
_SENSES = {"frames": ("image", "more_images"), "readings": ("vector",), "texts": ("text",)}
"""Each with its parts of an observation."""


class Step(NamedTuple):
    observation: Mapping[str, Any]
    """One row of a vector environment's."""
    action: Action

    def seeing(self, **parts: Any) -> "Step":
        return Step({**self.observation, **parts}, self.action)


Version = Sequence[Step | None]
"""Of an episode. A step that has been cut out is None."""


class Cause(NamedTuple):
    kind: str
    """`word`, `sense` or `step`."""
    number: int
    """Among those of its kind, from 0."""
    name: str
    effect: float


def causes(
    policy: LLaRP, steps: Sequence[Step], names: Sequence[str], by_sense: Mapping[str, Array]
) -> list[list[Cause]]:
    """All candidates, for each step. `names` are the actions', and `by_sense` is from `sense_effects`."""
    found: list[list[Cause]] = [[] for _ in steps]
    texts = [step.observation["instruction"] for step in steps]
    words = [(text, n, word) for text in dict.fromkeys(texts) for n, word in enumerate(words_of(text))]
    versions: list[Version] = [with_word(steps, text, number, "") for text, number, _ in words]
    versions += [without_step(steps, number) for number in range(len(steps) - 1)]
    of_words_VT, of_steps_VT = np.split(effects(policy, steps, versions), [len(words)])

    for now, its in enumerate(found):
        for (text, number, word), effect in zip(words, of_words_VT[:, now].tolist(), strict=True):
            if text == texts[now]:
                its.append(Cause("word", number, word, effect))
        for number, (sense, effect_T) in enumerate(by_sense.items()):
            its.append(Cause("sense", number, sense, float(effect_T[now])))
        for number, effect in enumerate(of_steps_VT[:now, now].tolist()):
            its.append(Cause("step", number, names[number], effect))
    return found


def sense_effects(policy: LLaRP, steps: Sequence[Step], others: Sequence[Sequence[Step]]) -> dict[str, Array]:
    """T for each sense that it has: the mean over `others`."""
    interface = policy.interface
    has = {"frames": interface.cameras, "readings": interface.vector, "texts": interface.has_text}
    found = {}
    for sense in filter(has.get, _SENSES):
        if sense == "frames" and policy.settings.blind:
            # No frame reaches it, and rounding must not pass for sight.
            found[sense] = np.zeros(len(steps))
        else:
            versions = [with_sense_of(other, steps, sense) for other in others]
            found[sense] = effects(policy, steps, versions).mean(axis=0)
    return found


def cited(its_causes: Sequence[Cause]) -> list[Cause]:
    """Those that an explanation names, the strongest first."""
    ranked = sorted(its_causes, key=lambda cause: -cause.effect)
    return [cause for cause in ranked[:_MOST_CITED] if cause.effect >= LEAST_CITED]


def sentence(its_causes: Sequence[Cause]) -> str:
    """It says what was measured, and nothing else."""
    if not (named := cited(its_causes)):
        return (
            f"Taking away any one word, sense or earlier step makes it under {LEAST_CITED:.0%} less likely."
        )
    first, *others = named
    parts = [f"{first.effect:.0%} less likely {_absence(first)}"]
    parts += [f"{cause.effect:.0%} {_absence(cause)}" for cause in others]
    return f"It is {', '.join(parts)}."


def _absence(cause: Cause) -> str:
    if cause.kind == "sense":
        return f"with another episode's {cause.name}"
    return f"without {cause.kind} {cause.number + 1} ({cause.name})"


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def with_word(steps: Sequence[Step], text: str, number: int, word: str) -> list[Step]:
    """Wherever the instruction is `text`, `word` takes the place of one of its words."""
    start, end = list(_WORD.finditer(text))[number].span()
    before, after = text[:start], text[end:]
    if not word:
        # One of the spaces around it goes too.
        before, after = (before[:-1], after) if before.endswith(" ") else (before, after.removeprefix(" "))
    edited = before + word + after
    return [
        step.seeing(instruction=edited) if step.observation["instruction"] == text else step for step in steps
    ]


def with_sense_of(other: Sequence[Step], steps: Sequence[Step], sense: str) -> list[Step]:
    """Where `other` has ended, its last observation stays."""
    parts = [part for part in _SENSES[sense] if part in steps[0].observation]
    lent = [other[min(now, len(other) - 1)].observation for now in range(len(steps))]
    return [step.seeing(**{part: its[part] for part in parts}) for step, its in zip(steps, lent, strict=True)]


def without_step(steps: Sequence[Step], number: int) -> Version:
    """If it filled or emptied the hand, that stays as it was until it next changes."""
    hand = steps[number].observation["holding"]
    later = steps[number + 1 :]
    undone = [s.seeing(holding=hand) for s in takewhile(lambda s: s.observation["holding"] != hand, later)]
    return [*steps[:number], None, *undone, *later[len(undone) :]]


def effects(policy: LLaRP, steps: Sequence[Step], versions: Sequence[Version]) -> Array:
    """VT. Each batch has the episode as it was, so that what is compared has been rounded alike."""
    found = [np.zeros((0, len(steps)))]
    for first in range(0, len(versions), _ROWS_AT_ONCE):
        log_p_VT = log_probabilities(policy, [steps, *versions[first : first + _ROWS_AT_ONCE]])
        found.append(1 - np.exp(np.minimum(log_p_VT[1:] - log_p_VT[0], 0)))
    return np.concatenate(found)


def log_probabilities(policy: LLaRP, versions: Sequence[Version]) -> Array:
    """VT, of each step's action, as the policy acts: a row for each version. NaN where there is no step."""
    actor = Actor(policy, len(versions))
    previous: list[Action | None] = [None] * len(versions)
    found_VT = np.full((len(versions), len(versions[0])), np.nan)
    for now, column in enumerate(zip(*versions, strict=True)):
        acting = {row: step for row, step in enumerate(column) if step}
        # A row that sits this step out is not read.
        stand_in = next(iter(acting.values()))
        observation = _batch([(step or stand_in).observation for step in column])
        decision = actor.observe(observation, {row: previous[row] for row in acting})
        # Of the action alone, and not of the reasoning before it.
        chooser = (
            Categorical(decision.log_probabilities_NA) if policy.layout.spells else decision.distribution
        )
        actions = torch.tensor([step.action for step in acting.values()], device=policy.device)
        found_VT[list(acting), now] = chooser.log_probability(actions).float().cpu().numpy()
        for row, step in acting.items():
            previous[row] = step.action
    return found_VT


def _batch(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    columns = {part: [row[part] for row in rows] for part in rows[0]}
    return {part: np.stack(its) if isinstance(its[0], np.ndarray) else its for part, its in columns.items()}
