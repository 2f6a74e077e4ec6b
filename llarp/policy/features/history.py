"""What an episode's own past says of each skill. It follows from the skills and the hand, in any environment.

The tied decoder gets the `FEATURES` skill by skill. With `policy.history_counts`, it also gets how many
skills of each verb have each, and the step's token gets MLP(those counts, hand_gain · ±1 for the hand).

Shapes: N steps, A skills, V verbs, F features.
"""

import torch
from torch import Tensor, nn

from llarp.policy.decoders.groups import numbered
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Feature
from llarp.policy.spans import Spans
from llarp.policy.steps import Steps

FEATURES = (
    "used",
    "used since the hand changed",
    "used since the verb changed",
    "has changed the hand",
    "latest of its verb",
    "was that when the hand filled",
    "was that when another verb was used, since the hand changed",
    "has the argument of the last skill",
    "has the argument of another verb's latest",
)
CHANGED_HAND = FEATURES.index("has changed the hand")
LATEST = FEATURES.index("latest of its verb")


class History(Feature):
    """Writes the column `history`, NAF: the `FEATURES`, each of which follows from its value a step ago."""

    skill_features = len(FEATURES)
    verb_A: Tensor
    argument_A: Tensor
    name_A: Tensor
    """Skills with equal verbs, equal arguments, or both, have equal numbers."""
    has_verb_A: Tensor
    has_argument_A: Tensor

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        verbs, arguments = zip(*policy.skills, strict=True)
        for name, buffer in {
            "verb_A": numbered(verbs),
            "argument_A": numbered(arguments),
            "name_A": numbered(policy.skills),
            "has_verb_A": torch.tensor(list(map(bool, verbs))),
            "has_argument_A": torch.tensor(list(map(bool, arguments))),
        }.items():
            self.register_buffer(name, buffer, persistent=False)

        self.verbs = policy.verbs
        self._hand_gain = policy.settings.hand_gain
        self.layers: nn.Module | None = None
        if policy.settings.history_counts:
            width = policy.settings.adapter_width
            self.summary_width = policy.verbs.count * len(FEATURES)
            self.layers = nn.Sequential(
                nn.Linear(self.summary_width + 1, width),
                nn.LayerNorm(width),
                nn.ReLU(),
                nn.Linear(width, policy.language.width),
            )

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        skills = len(self.verb_A)
        last_N = spans.steps["previous_skill"]
        is_last_NA = last_skill(spans.steps, skills)
        has_last_verb_NA = (self.verb_A[last_N, None] == self.verb_A) & self.has_verb_A
        holds_N1 = spans.steps["holding"][:, None]
        hand_changed_N1 = holds_N1 != spans.preceding["holding"][:, None]
        before_NAF = carried(spans, "history", is_last_NA.new_zeros(skills, len(FEATURES)))
        used, since_hand, since_verb, changed_hand, latest, at_filling, followed, *_ = before_NAF.unbind(2)

        used = used | is_last_NA
        since_hand = (since_hand | is_last_NA) & ~hand_changed_N1
        since_verb = (since_verb | is_last_NA) & has_last_verb_NA
        changed_hand = changed_hand | (is_last_NA & hand_changed_N1)
        latest = is_last_NA | (latest & ~has_last_verb_NA)
        at_filling = at_filling | (latest & hand_changed_N1 & holds_N1)
        followed = (followed | (latest & ~has_last_verb_NA)) & ~hand_changed_N1
        like_last = (self.argument_A[last_N, None] == self.argument_A) & self.has_argument_A
        of_own_verb_NA = _count_within(self.name_A, latest) * self.has_verb_A
        like_latest = (_count_within(self.argument_A, latest) > of_own_verb_NA) & self.has_argument_A

        features = used, since_hand, since_verb, changed_hand, latest, at_filling, followed
        history_NAF = torch.stack([*features, like_last, like_latest], dim=2)
        return {"history": history_NAF & (last_N >= 0)[:, None, None]}

    def embed(self, steps: Steps) -> Tensor | None:
        if self.layers is None:
            return None
        inputs = self.summarise(steps), self._hand_gain * signed_hand(steps)
        embedded_ND: Tensor = self.layers(torch.cat(inputs, dim=1))
        return embedded_ND

    def by_skill(self, steps: Steps, logits_NA: Tensor) -> Tensor:
        return steps["history"].float()

    def summarise(self, steps: Steps) -> Tensor:
        """The counts, on a scale that keeps small numbers apart: N(VF)."""
        return self.verbs.totals(steps["history"].float()).flatten(1).log1p()


def signed_hand(steps: Steps) -> Tensor:
    """N1: 1 if it is full, and else -1."""
    return 2.0 * steps["holding"][:, None] - 1


def last_skill(steps: Steps, skills: int) -> Tensor:
    """One-hot NA, and all false at an episode's start."""
    return steps["previous_skill"][:, None] == torch.arange(skills, device=steps["previous_skill"].device)


def carried(spans: Spans, name: str, first: Tensor) -> Tensor:
    """A column as it was one step ago. An episode starts with `first`."""
    if not spans.start_B.any():
        return first.expand(len(spans), *first.shape)
    goes_on = (spans.steps["previous_skill"] >= 0).view(-1, *[1] * first.ndim)
    return torch.where(goes_on, spans.preceding[name], first)


def _count_within(group_A: Tensor, is_marked_NA: Tensor) -> Tensor:
    """For each skill, how many of its group are marked."""
    group_NA = group_A.expand_as(is_marked_NA)
    return torch.zeros_like(group_NA).scatter_add_(1, group_NA, is_marked_NA.long()).gather(1, group_NA)
