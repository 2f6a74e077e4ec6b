"""A reward from a frozen language model, which judges a whole rollout once it has been collected.

    reward_t = judge.weight · max(0, verdict_t - the best verdict that this step has had in the episode)

Two steps are the same if their skills are, and the hand before and after. So repeating a step, or undoing it
and doing it again, earns no more than doing it once. See `verdicts.py` for the verdict.

Shapes: T time, B environments.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device, to_host
from llarp.common.interface import Interface, Skill
from llarp.common.ranks import Ranks
from llarp.config.settings import TrainSettings
from llarp.envs.protocol import are_named
from llarp.rl.rollout import Rollout, Segment
from llarp.training.judge.prompt import Case, Step
from llarp.training.judge.verdicts import Verdicts
from llarp_base.errors import InputError

_RECALLED_STEPS = 32


@dataclass
class _Episode:
    earlier: list[Step] = field(default_factory=list)
    paid: dict[Step, float] = field(default_factory=dict)

    def pay(self, step: Step, verdict: float) -> float:
        before = self.paid.get(step, 0.0)
        self.paid[step] = max(before, verdict)
        return self.paid[step] - before


class Judge:
    def __init__(
        self, settings: TrainSettings, skills: Sequence[Skill], interface: Interface, ranks: Ranks
    ) -> None:
        if not are_named(skills, interface):
            raise InputError("the judge needs actions that have names. Leave out judge.model.")
        self._weight = settings.judge.weight
        self._skills = skills
        self._offers_texts = interface.offers_texts
        self._ranks = ranks
        self._verdicts = Verdicts(settings.judge, settings.device, settings.precision)
        self._episodes: dict[int, _Episode] = {}
        """The latest of each row, which may go on in the next rollout."""

    def add_rewards(self, rollout: Rollout) -> dict[str, float]:
        """Replaces its column `reward`, and returns metrics. Every rank must call this."""
        cases = []
        payees = []
        for segment, time, step in self._steps(rollout):
            if time == segment.time and segment.trajectory.forgotten + segment.start == 0:
                self._episodes[segment.row] = _Episode()
            episode = self._episodes[segment.row]
            cases.append(Case(segment.trajectory.text, episode.earlier, step))
            payees.append((episode, time, segment.row))
            episode.earlier = [*episode.earlier, step][-_RECALLED_STEPS:]

        asked_before = self._verdicts.questions
        rewards_TB = np.zeros(rollout["reward"].shape, np.float32)
        for case, verdict, (episode, time, row) in zip(cases, self._verdicts.of(cases), payees, strict=True):
            rewards_TB[time, row] = self._weight * episode.pay(case.step, verdict)
        rollout.columns["reward"] = rollout["reward"] + to_device(rewards_TB, rollout.device)

        own = float(rewards_TB.sum()), len(cases), self._verdicts.questions - asked_before
        total, steps, questions = map(sum, zip(*self._ranks.gather(own), strict=True))
        return {"judge_reward": total / steps, "judge_questions": questions}

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON values and tensors."""
        episodes = [(row, its.earlier, list(its.paid.items())) for row, its in self._episodes.items()]
        state = {"episodes": episodes, "hand_verbs": sorted(self._verdicts.hand_verbs)}
        return state, self._verdicts.snapshot()

    def restore(self, state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._episodes = {
            row: _Episode([Step(*step) for step in earlier], {Step(*step): best for step, best in paid})
            for row, earlier, paid in state["episodes"]
        }
        self._verdicts.hand_verbs = set(state["hand_verbs"])
        self._verdicts.restore(tensors)

    def _steps(self, rollout: Rollout) -> Iterator[tuple[Segment, int, Step]]:
        """Each with its time. Those of one row come in order."""
        spans = rollout.spans(rollout.segments)
        # No step follows a trajectory's last, as at a termination. The hand then counts as unchanged.
        columns = spans.steps["skill"], spans.steps["holding"].long(), spans.following["holding"].long()
        places = ((segment, offset) for segment in rollout.segments for offset in range(segment.length))
        for (segment, offset), (skill, *hand) in zip(places, to_host(torch.stack(columns, 1)), strict=True):
            yield segment, segment.time + offset, Step.of(*self._name(segment, offset, skill), *hand)

    def _name(self, segment: Segment, offset: int, skill: int) -> Skill:
        if not self._offers_texts:
            return self._skills[skill]
        taken = segment.trajectory.lines[segment.start + offset].taken
        assert taken
        return str(taken.name), ""
