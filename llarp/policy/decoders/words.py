"""The words decoder: the model's own output layer spells the skill, under a mask of what can become one.

With h the hidden state at which a step is decided, and h_f that just before a fork f (`policy/spelling.py`):

    p(token | f) = softmax, over the tokens of f, of logit(token | h_f) / temperature
                   - (copy_bonus + w · LayerNorm(h_f)) · unnamed(token)
    log π(a)     = Σ_{f on a's way} log p(a's token | f)
                   + reasoning_weight · Σ_k log p(free token k | all before it)
    entropy      = Σ_{f on a's way} H(p(· | f))              on average over a, that is the entropy of π
    V            = MLP(LayerNorm(h))

The second term is there with `policy.words.copy_bonus`. Of the skills that go on with that token, take the
one with the fewest tokens, past its first, that the instruction lacks: `unnamed` counts those. Like a pointer
network's gate, it lets a model of few layers choose a thing that training never had. w is learned, from 0.

Only the forks on the way of the chosen skill are computed. So in `log_probabilities_NA`, a branch that was
not taken is shared evenly by its skills, and `is_exact_NA` marks the others. Scoring computes every fork.

Shapes: N steps, M choices of a token, K tokens of a fork, A skills, S of them that pass a fork, V vocabulary,
D model width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from llarp.common.devices import to_device
from llarp.models.attention import Integers
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.distributions import Categorical, Distribution, divergence_of, entropy_of
from llarp.policy.layers import output_layer, trunk
from llarp.policy.layout import Choice, Line
from llarp.policy.spans import Spans
from llarp.policy.spelling import Fork


class _Made(NamedTuple):
    """Choices of one kind: at forks, or while reasoning."""

    step_M: Tensor
    log_probabilities_MK: Tensor


@dataclass
class Spelled(Categorical):
    """Its entropy and divergence are summed over each answer's choices."""

    log_probabilities_NA: Tensor
    is_exact_NA: Tensor
    of_reasoning_N: Tensor
    entropy_N: Tensor
    made: list[_Made]

    def log_probability(self, action_N: Tensor) -> Tensor:
        return super().log_probability(action_N) + self.of_reasoning_N

    def entropy(self) -> Tensor:
        return self.entropy_N

    def divergence(self, other: Self) -> Tensor:
        total_N = torch.zeros_like(self.entropy_N)
        for (step_M, own_MK), (_, others_MK) in zip(self.made, other.made, strict=True):
            total_N = total_N.index_add(0, step_M, divergence_of(own_MK, others_MK))
        return total_N

    def without(self, forbidden_NA: Tensor) -> Distribution:
        """A forbidden skill has no spelling."""
        return self


class Unspelled(Distribution):
    """While it acts, no answer stands in the sequence yet. A `Speller` goes on from there."""


class WordsDecoder(nn.Module):
    needs_output_layer = True
    barred_V: Tensor
    """Minus infinity for the special tokens, which reasoning may not use."""

    def __init__(self, policy: PolicyDescription) -> None:
        super().__init__()
        language = policy.language
        self.settings = policy.settings.words
        self._logits = language.logits
        self._all_logits = language.backbone.logits
        width = policy.settings.head_width
        self.critic = nn.Sequential(
            nn.LayerNorm(language.width), trunk(language.width, width), output_layer(width, 1, gain=0.1)
        )
        self.copy = None if self.settings.copy_bonus is None else output_layer(language.width, 1, gain=0)
        barred_V = torch.zeros(language.tokeniser.embeddings)
        markers = set(language.tokeniser.markers.values()) - set(policy.layout.after_reasoning[:1])
        barred_V[[token for token in markers if token < len(barred_V)]] = -torch.inf
        self.register_buffer("barred_V", barred_V, persistent=False)

    def forward(self, hidden: Tensor, tokens_ND: Tensor, spans: Spans) -> Decision:
        """`hidden` has a row for each step, and then one for each of `spans.choices`."""
        hidden_ND = hidden[: len(tokens_ND)]
        # The same numbers, with a share of the gradient.
        values_N = self.critic(hidden_ND.detach().lerp(hidden_ND, self.settings.critic_share))[:, 0]
        lines = spans.lines
        is_answered = any(line.taken for line in lines)
        skills = self.spelled(lines, spans.choices, hidden[len(lines) :]) if is_answered else Unspelled()
        return Decision(skills, values_N, hidden=hidden_ND)

    def at_forks(self, hidden_MD: Tensor, forks: Sequence[Fork], lines: Sequence[Line]) -> Tensor:
        """MK: log p(token | f), and minus infinity past a fork's last token. Each fork has its line."""
        token_MK = _padded([fork.tokens for fork in forks])
        tokens, place_MK = np.unique(token_MK.clip(0), return_inverse=True)
        logits_MK = self._logits(hidden_MD, tokens.tolist()).gather(1, to_device(place_MK, hidden_MD.device))
        logits_MK = logits_MK / self.settings.temperature
        if self.copy is not None:
            unnamed_MK = _padded(
                [fork.least(line.unnamed_A) for fork, line in zip(forks, lines, strict=True)]
            )
            gate_M1 = self.settings.copy_bonus + self.copy(layer_norm(hidden_MD, hidden_MD.shape[1:]))
            logits_MK = logits_MK - gate_M1 * to_device(unnamed_MK, hidden_MD.device)
        return logits_MK.masked_fill(to_device(token_MK < 0, hidden_MD.device), -torch.inf).log_softmax(dim=1)

    def while_reasoning(self, hidden_MD: Tensor) -> Tensor:
        """MV."""
        return (self._all_logits(hidden_MD) + self.barred_V).log_softmax(dim=1)

    def spelled(self, lines: Sequence[Line], choices: Sequence[Choice], hidden_MD: Tensor) -> Spelled:
        """`hidden_MD` comes before each choice."""
        device = hidden_MD.device
        is_allowed_NA = _padded([line.is_allowed_A for line in lines]) > 0
        log_probabilities_NA = to_device(np.where(is_allowed_NA, 0, -np.inf).astype(np.float32), device)
        shared_NA = torch.zeros_like(log_probabilities_NA)
        entropy_N = hidden_MD.new_zeros(len(lines))
        of_reasoning_N = hidden_MD.new_zeros(len(lines))
        step_M = to_device(np.array([choice.step for choice in choices], np.int64), device)
        is_free_M = np.array([choice.fork is None for choice in choices], bool)
        made = []

        if forked := [(choice.step, choice.fork, choice.taken) for choice in choices if choice.fork]:
            place = to_device(np.flatnonzero(~is_free_M), device)
            forks = [fork for _, fork, _ in forked]
            its_lines = [lines[step] for step, _, _ in forked]
            at_forks_MK = self.at_forks(hidden_MD.index_select(0, place), forks, its_lines)
            # An entry for each skill that passes each fork: one for every pair would take their square.
            skills = is_allowed_NA.shape[1]
            branches = at_forks_MK.shape[1]
            entries = [
                (step * skills + fork.skill_S, number * branches + fork.branch_S, _sharers(fork, taken))
                for number, (step, fork, taken) in enumerate(forked)
            ]
            skill_S, branch_S, sharers_S = to_device(np.concatenate(entries, axis=1), device)
            shared_NA = _added(shared_NA, skill_S, sharers_S.log())
            on_the_way_S = at_forks_MK.flatten().index_select(0, branch_S)
            log_probabilities_NA = _added(log_probabilities_NA, skill_S, on_the_way_S) - shared_NA
            entropy_N = entropy_N.index_add(0, step_M[place], entropy_of(at_forks_MK))
            made.append(_Made(step_M[place], at_forks_MK))

        if is_free_M.any():
            place = to_device(np.flatnonzero(is_free_M), device)
            token_M1 = to_device(np.array([[c.taken] for c in choices if c.fork is None]), device)
            free_MV = self.while_reasoning(hidden_MD.index_select(0, place))
            made.append(_Made(step_M[place], free_MV))
            free_M = free_MV.gather(1, token_M1)[:, 0]
            of_reasoning_N = of_reasoning_N.index_add(
                0, step_M[place], self.settings.reasoning_weight * free_M
            )

        return Spelled(log_probabilities_NA, shared_NA == 0, of_reasoning_N, entropy_N, made)


def _sharers(fork: Fork, taken: int | None) -> Integers:
    """For each skill that passes it, how many share its branch without being told apart."""
    if taken is None:
        return np.ones_like(fork.branch_S)
    sizes_K = np.bincount(fork.branch_S)
    sizes_K[taken] = 1
    return sizes_K[fork.branch_S]


def _added(table_NA: Tensor, place_S: Tensor, terms_S: Tensor) -> Tensor:
    return table_NA.flatten().index_add(0, place_S, terms_S).view_as(table_NA)


def _padded(rows: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """With -1."""
    table = np.full((len(rows), max(map(len, rows))), -1)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return table
