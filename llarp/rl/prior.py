"""A prior over skills: those whose names the frozen model finds in the instruction. It guides early training.

With e the model's embedding of a token, less the vocabulary's mean and at unit length:

    likeness(skill) = min over the tokens n of its name of max over the instruction's tokens i of e_n · e_i
    prior           = softmax(8 · likeness), over the skills that are allowed
    loss            = -Σ prior(skill) · log π(skill)

A skill's name is its argument. So "Shut the refrigerator" favours every skill with the argument `fridge`, and
reward has to teach which of them, and when.

Shapes: N steps, A skills, K tokens of a name, U distinct ones in all names, T of an instruction, D width.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from llarp.common.devices import to_device
from llarp.envs.protocol import are_named
from llarp.policy.decoders.base import Decision
from llarp.policy.distributions import cross_entropy_of
from llarp.policy.policy import Policy
from llarp.policy.spans import Spans
from llarp_base.errors import InputError

_SHARPNESS = 8.0
_KEPT_TEXTS = 8192


class Prior:
    def __init__(self, policy: Policy) -> None:
        if not are_named(policy.skills, policy.interface):
            raise InputError("the prior needs actions that have names. Set ppo.prior_weight=0.")
        if policy.settings.train_language:
            raise InputError("the prior needs a frozen model, with or without LoRA. Set ppo.prior_weight=0.")
        self._language = policy.language
        self._words_VD = policy.language.model.get_input_embeddings().weight
        self._names = [argument or _after_the_verb(verb) for verb, argument in policy.skills]
        self._offers_texts = policy.interface.offers_texts
        policy.layout.keeps_offers = self._offers_texts
        self._tokens = lru_cache(_KEPT_TEXTS)(self._tokens_of)
        self._of_own_skills = lru_cache(_KEPT_TEXTS)(lambda text: self.likeness(text, self._names))

    def loss(self, spans: Spans, decision: Decision) -> Tensor:
        log_probabilities_NA = decision.log_probabilities_NA
        logits_NA = _SHARPNESS * self._likeness_at(spans, skills=log_probabilities_NA.shape[1])
        prior_NA = logits_NA.masked_fill(log_probabilities_NA.isneginf(), -torch.inf).softmax(dim=1)
        return cross_entropy_of(prior_NA, log_probabilities_NA)

    def likeness(self, instruction: str, names: Sequence[str]) -> Tensor:
        """A: 1 for a name that the instruction has, and less for one that only resembles its words."""
        spelled = [self._tokens(name) for name in names]
        longest = max(map(len, spelled))
        # Repeating a name's last token leaves its minimum as it is.
        token_AK = np.array([tokens + tokens[-1:] * (longest - len(tokens)) for tokens in spelled])
        token_U, place_AK = np.unique(token_AK, return_inverse=True)
        cosine_UT = self._directions(token_U.tolist()) @ self._directions(self._tokens(instruction)).T
        return cosine_UT.amax(dim=1)[to_device(place_AK.reshape(-1, longest), cosine_UT.device)].amin(dim=1)

    def _likeness_at(self, spans: Spans, skills: int) -> Tensor:
        """NA."""
        texts = [trajectory.text for trajectory in spans.trajectories]
        if not self._offers_texts:
            return torch.stack([self._of_own_skills(text) for text in texts]).index_select(0, spans.span_N)
        rows = []
        for span, line in zip(
            np.repeat(range(len(spans)), spans.stop_B - spans.start_B), spans.lines, strict=True
        ):
            offers = [_after_the_verb(text or "") for text in line.offers]
            rows.append(self.likeness(texts[span], offers + [""] * (skills - len(offers))))
        return torch.stack(rows)

    def _tokens_of(self, text: str) -> list[int]:
        """As within a sentence, so that a word is the same tokens wherever it stands."""
        return self._language.tokeniser.encode_after_word(f" {text.lower()}") or [0]

    @torch.no_grad()
    def _directions(self, tokens: Sequence[int]) -> Tensor:
        words_TD = self._words_VD[to_device(np.array(tokens), self._words_VD.device)]
        return normalize(words_TD.float() - self._mean_D, dim=1)

    @cached_property
    def _mean_D(self) -> Tensor:
        mean_D: Tensor = self._words_VD.mean(dim=0, dtype=torch.float32)
        return mean_D


def _after_the_verb(text: str) -> str:
    """The argument of a skill that is one text, such as `open red door`. A lone word stands for itself."""
    return text.partition(" ")[2] or text
