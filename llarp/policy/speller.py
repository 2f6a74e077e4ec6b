"""Writes the answers of a batch of steps into the key/value cache, with the words decoder.

Drawing takes one pass for each fork on the way, and the tokens between two forks go in together. Scoring
passes over the tree of all spellings, so what they begin with is computed once.

Shapes: R rows, M choices of a token, D model width.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import start_to_host, to_device
from llarp.models.attention import KVCache
from llarp.models.backbone import Backbone
from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.words import WordsDecoder
from llarp.policy.layout import Choice, Layout
from llarp.policy.spans import Trajectory
from llarp.policy.spelling import Fork, Tokens

Generators = Sequence[np.random.Generator]
_FORKS_AT_ONCE = 128
"""Of one row. Attention within a tree takes the square of its size."""


class Speller:
    """For one step of `rows`, which `valued` has just decided."""

    def __init__(
        self,
        decoder: WordsDecoder,
        layout: Layout,
        backbone: Backbone,
        cache: KVCache,
        rows: Sequence[int],
        trajectories: Sequence[Trajectory],
        valued: Decision,
    ) -> None:
        self._decoder = decoder
        self._layout = layout
        self._backbone = backbone
        self._cache = cache
        self._rows = rows
        self._lines = [trajectory.lines[-1] for trajectory in trajectories]
        self._steps = [len(trajectory.lines) for trajectory in trajectories]
        self._valued = valued
        self.written: list[list[int]] = [[] for _ in rows]
        """What the cache has of each answer."""
        self._hidden_RD = valued.extras["hidden"]
        """After that."""
        self._choices: list[Choice] = []
        self._before_choices = [self._hidden_RD[:0]]

    def draw(self, rngs: Generators) -> tuple[list[int], Decision]:
        self._reason(rngs)
        spellings = [line.offered for line in self._lines]
        # Each is one of the skills that fit the branches so far.
        skills = [int(its.is_allowed_A.argmax()) for its in spellings]
        for level in itertools.count():
            ways = [its.forks_of(skill) for its, skill in zip(spellings, skills, strict=True)]
            forks = {step: way[level] for step, way in enumerate(ways) if level < len(way)}
            if not forks:
                break
            hidden_MD = self._write(
                {
                    step: [*self._layout.before_skill(self._lines[step]), *f.beginning]
                    for step, f in forks.items()
                }
            )
            lines = [self._lines[step] for step in forks]
            at_forks_MK = self._decoder.at_forks(hidden_MD, list(forks.values()), lines)
            branches = _drawn(at_forks_MK, [rngs[step] for step in forks])
            self._before_choices.append(hidden_MD)
            for (step, fork), branch in zip(forks.items(), branches, strict=True):
                self._choices.append(Choice(step, len(self.written[step]), fork, branch))
                skills[step] = fork.first_skill_of(branch)
        return skills, self._decision()

    def score(self) -> Decision:
        """Every skill, after the likeliest reasoning."""
        self._reason(None)
        roots_RD = self._write(dict(enumerate(map(self._layout.before_skill, self._lines))))
        forks = [line.offered.forks for line in self._lines]
        for start in range(0, max(map(len, forks)), _FORKS_AT_ONCE):
            self._score_forks([its[start : start + _FORKS_AT_ONCE] for its in forks], roots_RD)
        return self._decision()

    def _score_forks(self, forks_by_step: Sequence[Sequence[Fork]], roots_RD: Tensor) -> None:
        trees: dict[int, dict[Tokens, int]] = {}
        places = []
        nodes = len(roots_RD)
        for step, forks in enumerate(forks_by_step):
            beginnings = [fork.beginning[: n + 1] for fork in forks for n in range(len(fork.beginning))]
            tree = {beginning: node for node, beginning in enumerate(dict.fromkeys(beginnings))}
            for fork in forks:
                self._choices.append(Choice(step, len(self.written[step]) + len(fork.beginning), fork, None))
                places.append(nodes + tree[fork.beginning] if fork.beginning else step)
            nodes += len(tree)
            if tree:
                trees[step] = tree
        hidden_ND = torch.cat([roots_RD, self._branch(trees)]) if trees else roots_RD
        self._before_choices.append(hidden_ND[to_device(np.array(places, np.int64), hidden_ND.device)])

    def _reason(self, rngs: Generators | None) -> None:
        """Up to `reasoning_tokens` free ones. The token that begins the rest of the answer ends it early."""
        layout = self._layout
        lines = self._lines
        for line in lines:
            line.reasoning = []
        going_on = list(range(len(lines)))
        for _ in range(self._decoder.settings.reasoning_tokens):
            hidden_MD = self._write(
                {step: layout.before_reasoning + lines[step].reasoning for step in going_on}
            )
            tokens = _drawn(self._decoder.while_reasoning(hidden_MD), rngs and [rngs[s] for s in going_on])
            self._before_choices.append(hidden_MD)
            for step, token in zip(going_on, tokens, strict=True):
                self._choices.append(Choice(step, len(self.written[step]), None, token))
                lines[step].reasoning.append(token)
            going_on = [step for step in going_on if lines[step].reasoning[-1:] != layout.after_reasoning[:1]]
            if not going_on:
                break

    def _write(self, answers: dict[int, list[int]]) -> Tensor:
        """Bring the answers of some steps this far, and return their last hidden states."""
        device = self._hidden_RD.device
        new = {step: answer[len(self.written[step]) :] for step, answer in answers.items()}
        new = {step: tokens for step, tokens in new.items() if tokens}
        if new:
            rows = list(new.values())
            hidden_MD = self._backbone.extend(
                self._cache,
                [self._rows[step] for step in new],
                self._layout.embedded(rows),
                list(map(len, rows)),
                shift_3N=self._layout.shifts(rows, [self._steps[step] for step in new]),
            )
            self._hidden_RD = self._hidden_RD.index_copy(0, to_device(np.array(list(new)), device), hidden_MD)
            for step, tokens in new.items():
                self.written[step] += tokens
        return self._hidden_RD.index_select(0, to_device(np.array(list(answers)), device))

    def _branch(self, trees: dict[int, dict[Tokens, int]]) -> Tensor:
        rows = [[beginning[-1] for beginning in tree] for tree in trees.values()]
        parents = [tree.get(beginning[:-1], -1) for tree in trees.values() for beginning in tree]
        return self._backbone.branch(
            self._cache,
            [self._rows[step] for step in trees],
            self._layout.embedded(rows),
            list(map(len, rows)),
            np.array(parents),
            self._layout.shifts(rows, [self._steps[step] for step in trees]),
        )

    def _decision(self) -> Decision:
        skills = self._decoder.spelled(self._lines, self._choices, torch.cat(self._before_choices))
        return Decision(skills, self._valued.values_N, **self._valued.extras)


def _drawn(log_probabilities_MK: Tensor, rngs: Generators | None) -> list[int]:
    """One number is taken from each generator, however wide the batch is. Without any, the likeliest."""
    log_probabilities = start_to_host(log_probabilities_MK)().numpy()
    if not rngs:
        return list(log_probabilities.argmax(axis=1).tolist())
    cumulative_MK = np.exp(log_probabilities, dtype=np.float64).cumsum(axis=1)
    return [
        int(np.searchsorted(cumulative_K, rng.random() * cumulative_K[-1], side="right"))
        for cumulative_K, rng in zip(cumulative_MK, rngs, strict=True)
    ]
