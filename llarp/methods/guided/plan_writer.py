"""Has a whole language model say which objects an instruction wants moved, and where to.

It answers in the words of the skills alone, and its likelihoods of all other answers are kept.
Shapes: K moves, A skills, D model width.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llarp.methods.guided.memory import PICK, PLACE, Plan, Skills
from llarp.models.attention import KVCache
from llarp.models.backbone import Backbone
from llarp.models.loading import load_causal_model
from llarp.models.preprocessing import LIBRARY, Preprocessing
from llarp_base.errors import InputError

MOST_MOVES = 4
# Model-written, in wordings of the training families.
_EXAMPLES = {
    "Move the plate from the sink to the sofa.": "plate to the sofa",
    "I need a clamp and a peach at the TV stand.": "clamp to the TV stand, the peach to the TV stand",
    "Bring the left counter a can from the black table.": "can to the left counter",
    "Swap the block on the sofa with the cup on the brown table.": (
        "block to the brown table, the cup to the sofa"
    ),
}
_NAMING_NOTHING = (
    "Bring a thing to the sofa.",
    "Find the item and put it on the sink.",
    "Put an object on the black table, wherever it is now.",
)
_ANSWER = "\nRobot: Bring the"
_PRIOR_WEIGHT = 0.75
"""How far the model's prior over the names, whatever it is asked, is divided out."""

_T = TypeVar("_T")
Writing = Generator[list[int], Tensor, _T]
"""Yields tokens to append, and is sent the hidden state after them."""


def prompt(skills: Skills) -> str:
    objects = ", ".join(skills.arguments_A[skills.of(PICK)])
    worked = "".join(f"Person: {asked}{_ANSWER} {answer}.\n\n" for asked, answer in _EXAMPLES.items())
    return (
        f"A robot works out which object a person means. Objects in the house: {objects}.\n\n{worked}Person:"
    )


class PlanWriter:
    def __init__(
        self,
        name: str,
        skills: Skills,
        device: torch.device,
        dtype: torch.dtype,
        random_layers: bool,
        commit: str | None = None,
        preprocessing: Preprocessing = LIBRARY,
    ) -> None:
        whole, self._tokeniser = load_causal_model(
            name,
            dtype,
            "policy.reader",
            random_layers=random_layers,
            commit=commit,
            preprocessing=preprocessing,
        )
        self._model = Backbone.frozen(whole, name, device)
        self._skills = skills
        self._objects, self._places = (list(skills.arguments_A[skills.of(verb)]) for verb in (PICK, PLACE))
        self._spelled = {
            text: self._tokeniser.encode_after_word(text)
            for text in (*(f" {name}" for name in self._objects + self._places), " to the", ", the", ".")
        }
        self._lead = prompt(skills)
        tokens = self._tokeniser.start + self._tokeniser.encode(self._lead)
        self._prompt_PL2HE = self._model.prefill(self._model.embed(tokens), [len(tokens)]).past_NL2HE
        self._room = self._model.most_tokens - len(tokens) - 16 * MOST_MOVES

        asked = [self._choose(self._question(text), self._objects) for text in _NAMING_NOTHING]
        prior = np.mean([shares for _, shares, _ in self._run(asked)], axis=0)
        self._against_prior = prior.clip(1e-9) ** -_PRIOR_WEIGHT

    def write(self, instructions: Sequence[str]) -> list[Plan]:
        return self._run([self._plan(text) for text in instructions])

    def _question(self, instruction: str) -> list[int]:
        tokens = self._tokeniser.encode_after_word(f" {instruction}{_ANSWER}")
        if len(tokens) > self._room:
            raise InputError(f"an instruction must have at most {self._room} tokens for policy.reader.")
        return tokens

    def _plan(self, instruction: str) -> Writing[Plan]:
        unsent = self._question(instruction)
        weights = self._against_prior.copy()
        moves = []
        while True:
            chosen, objects, unsent = yield from self._choose(unsent, self._objects, weights)
            weights[chosen] = 0
            _, places, unsent = yield from self._choose(unsent + self._spelled[" to the"], self._places)
            moves.append(self._by_skill(objects, places))
            if len(moves) == min(MOST_MOVES, len(self._objects)):
                break
            more = self._spelled[", the"]
            enough = self._spelled["."]
            if self._likelihoods((yield unsent), [more[0], enough[0]])[0] < 0.5:
                break
            unsent = more
        return np.array(moves, np.float32)

    def _choose(
        self, unsent: list[int], names: Sequence[str], weights: NDArray[np.float64] | None = None
    ) -> Writing[tuple[int, NDArray[np.float64], list[int]]]:
        """The likeliest name, every name's probability, and the tokens that are still to be appended.

        Only the likeliest branch is followed. Names that begin alike in another share its probability evenly.
        """
        # The full stop tells a name from a longer one that begins with it.
        spellings = [[*self._spelled[f" {name}"], self._spelled["."][0]] for name in names]
        weights = np.ones(len(names)) if weights is None else weights
        shares = (weights > 0) / (weights > 0).sum()
        open_names = np.flatnonzero(weights)
        depth = 0
        while len(open_names) > 1 and depth < min(len(spellings[name]) for name in open_names):
            tokens, branch, sizes = np.unique(
                [spellings[name][depth] for name in open_names], return_inverse=True, return_counts=True
            )
            if len(tokens) > 1:
                each = (self._likelihoods((yield unsent), tokens.tolist()) / sizes)[branch]
                each = each * (weights[open_names] if depth == 0 else 1) + 1e-30
                shares[open_names] = shares[open_names].sum() * each / each.sum()
                open_names = open_names[branch == np.bincount(branch, each).argmax()]
                unsent = []
            unsent = unsent + spellings[open_names[0]][:-1][depth : depth + 1]
            depth = depth + 1
        return int(open_names[0]), shares, unsent + spellings[open_names[0]][depth:-1]

    def _likelihoods(self, hidden_D: Tensor, tokens: list[int]) -> NDArray[np.float64]:
        return self._model.logits(hidden_D, tokens).double().softmax(dim=0).cpu().numpy()

    def _by_skill(self, objects: NDArray[np.float64], places: NDArray[np.float64]) -> NDArray[np.float64]:
        """A place's probability goes to every skill that takes the place as its argument."""
        move_A: NDArray[np.float64] = (self._skills.arguments_A[:, None] == self._places) @ places
        move_A[self._skills.of(PICK)] = objects
        return move_A

    def _run(self, writings: Sequence[Writing[_T]]) -> list[_T]:
        cache = KVCache(len(writings), prompt_PL2HE=self._prompt_PL2HE)
        done = {}
        hidden: dict[int, Tensor | None] = dict.fromkeys(range(len(writings)))
        while hidden:
            unsent = {}
            for row, state in hidden.items():
                try:
                    unsent[row] = next(writings[row]) if state is None else writings[row].send(state)
                except StopIteration as end:
                    done[row] = end.value
            hidden = dict(zip(unsent, self._extend(cache, unsent), strict=True)) if unsent else {}
        return [done[row] for row in range(len(writings))]

    def _extend(self, cache: KVCache, tokens: dict[int, list[int]]) -> Tensor:
        embeddings_ND = self._model.embed([token for part in tokens.values() for token in part])
        return self._model.extend(cache, list(tokens), embeddings_ND, [len(part) for part in tokens.values()])
