"""Decoders: from the language model's hidden states to a distribution over skills, and a value.

Shapes: N steps, B episodes, T instruction tokens, A skills, V verbs, D model width, M marks.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from torch.nn.utils.rnn import pad_sequence

from language_rearrangement import InputError
from llarp.devices import send
from llarp.policy.language import SHARPNESS, Instruction
from llarp.policy.memory import Mark
from llarp.policy.trajectory import Span, Step
from llarp.settings import PolicySettings

_KEY_WIDTH, _CUES = 32, 128
_MARK_GAIN, _GATE_GAIN = 3.0, 3.0
"""These weights have to travel several nats, so they move faster than the rest."""
_NAME_START, _FREE_START = 0.5, -2.0
"""The log weights that these two kinds of evidence start with, where the plan's is 0."""
_NO_ADVICE = 1e-6


class Decision(NamedTuple):
    log_probabilities_NA: Tensor
    values_N: Tensor


class FlatHead(nn.Module):
    """The paper's decoder: an MLP with one softmax over all skills."""

    def __init__(self, settings: PolicySettings, model_width: int, verbs_AV: Tensor) -> None:
        super().__init__()
        self.trunk = _trunk(model_width, settings.head_width)
        self.actor = _output(settings.head_width, len(verbs_AV))
        self.critic = _output(settings.head_width, 1, gain=1.0)

    def forward(self, hidden_ND: Tensor, tokens_ND: Tensor, spans: Sequence[Span]) -> Decision:
        state = self.trunk(hidden_ND)
        return Decision(self.actor(state).log_softmax(dim=1), self.critic(state)[:, 0])


class GroundedHead(nn.Module):
    """Chooses a verb, then its argument, from three kinds of evidence that it learns to weigh.

    They are the reader's plan, the names among the words that the verb attends to, and a free choice, as a
    search needs. The marks of the episode so far then raise or lower each argument.
    """

    verbs_AV: Tensor

    def __init__(self, settings: PolicySettings, model_width: int, verbs_AV: Tensor) -> None:
        super().__init__()
        (skills, verbs), width = verbs_AV.shape, settings.head_width
        self.register_buffer("verbs_AV", verbs_AV, persistent=False)
        self._own_state = settings.own_state
        self.trunk = _trunk(3 * model_width, width)
        self.from_memory = nn.Linear(verbs * (3 * len(Mark) + 1) + 1, width, bias=False)
        self.cues = nn.Linear(model_width, _CUES)
        self.from_cues = nn.Linear(_CUES, width, bias=False)
        self.verb = _output(width, verbs)
        self.queries = _output(width, verbs * _KEY_WIDTH, gain=0.3)
        self.keys = nn.Linear(model_width, _KEY_WIDTH, bias=False)
        self.free_choice = _output(width, skills)
        self.evidence_weights = _output(width, 3 * verbs)
        self.mark_weights = _output(width, len(Mark) * verbs)
        self.critic = _output(width, 1, gain=0.1)
        nn.init.normal_(self.from_memory.weight, std=0.15)

    def forward(self, hidden_ND: Tensor, tokens_ND: Tensor, spans: Sequence[Span]) -> Decision:
        device, steps = hidden_ND.device, [step for span in spans for step in span.steps]
        instructions = [span.trajectory.instruction for span in spans]
        episode_N = send(np.array([b for b, span in enumerate(spans) for _ in span.steps]), device)
        # Unlike plain indexing, index_select adds up its gradients in a fixed order.
        gist_ND = torch.stack([instruction.gist_D for instruction in instructions]).index_select(0, episode_N)
        marks_NAM = send(np.stack([step.marks_AM for step in steps]), device) * self._own_state
        advice_NA = send(np.stack([step.advice_A for step in steps]), device)

        inputs = torch.cat([_standard(x) for x in (hidden_ND, tokens_ND, gist_ND)], dim=1)
        remembered = self.from_memory(self._summary(steps, marks_NAM, advice_NA))
        cued = self._cued(instructions).index_select(0, episode_N)
        state = self.trunk[1:](self.trunk[0](inputs) + remembered + cued)

        named_NA = self._named(state, instructions, episode_N)
        evidence_3NA = torch.stack(
            [
                (advice_NA + _NO_ADVICE).log(),
                named_NA,
                self._within_verbs(self.free_choice(state)) + _FREE_START,
            ]
        )
        weights_3NA = self.evidence_weights(state).unflatten(1, (3, -1)).transpose(0, 1) @ self.verbs_AV.T
        weights_NMA = self.mark_weights(state).unflatten(1, (len(Mark), -1)) @ self.verbs_AV.T
        recalled_NA = _MARK_GAIN * einsum(weights_NMA, marks_NAM, "n m a, n a m -> n a")
        argument_NA = self._within_verbs(
            (evidence_3NA + _GATE_GAIN * weights_3NA).logsumexp(dim=0) + recalled_NA
        )
        verb_NA = self.verb(state).log_softmax(dim=1) @ self.verbs_AV.T
        return Decision(verb_NA + argument_NA, self.critic(state)[:, 0])

    def _summary(self, steps: Sequence[Step], marks_NAM: Tensor, advice_NA: Tensor) -> Tensor:
        """By verb and mark: how many skills have it, and the most that one with or without it matters."""
        matters_NA1 = send(np.stack([step.matters_A for step in steps]), marks_NAM.device)[..., None]
        holding_N1 = send(np.array([[step.holding] for step in steps]), marks_NAM.device)
        counts = einsum(marks_NAM, self.verbs_AV, "n a m, a v -> n v m").log1p()
        weighed = torch.cat([marks_NAM, 1 - marks_NAM], dim=2) * matters_NA1
        verb_NAM = self.verbs_AV.argmax(dim=1)[:, None].expand_as(weighed)
        best = counts.new_zeros(*counts.shape[:2], 2 * len(Mark)).scatter_reduce_(
            1, verb_NAM, weighed, "amax"
        )
        own = torch.cat([counts.flatten(1), 2 * best.flatten(1).sqrt(), 3 * holding_N1], dim=1)
        sureness_NV = (advice_NA[..., None] * self.verbs_AV).amax(dim=1)
        return torch.cat([own * self._own_state, 4 * sureness_NV], dim=1)

    def _cued(self, instructions: Sequence[Instruction]) -> Tensor:
        """A single word can change the kind of task, and a mean over the sentence would wash it out."""
        cues_TC = self.cues(torch.cat([instruction.hidden_TD for instruction in instructions]))
        by_episode = cues_TC.split([len(instruction.hidden_TD) for instruction in instructions])
        cued: Tensor = self.from_cues(_standard(torch.stack([cues.amax(dim=0) for cues in by_episode])))
        return cued

    def _named(self, state: Tensor, instructions: Sequence[Instruction], episode_N: Tensor) -> Tensor:
        """The log of the attention that each argument's name gets from its verb."""
        lengths = [len(instruction.hidden_TD) for instruction in instructions]
        keys = self.keys(torch.cat([instruction.hidden_TD for instruction in instructions]))
        keys_NTK = pad_sequence(list(keys.split(lengths)), batch_first=True).index_select(0, episode_N)
        queries_NVK = self.queries(state).unflatten(1, (-1, _KEY_WIDTH))
        attention_NTV: Tensor = keys_NTK @ queries_NVK.transpose(1, 2) / math.sqrt(_KEY_WIDTH)
        lengths_N1 = send(np.array(lengths), state.device)[episode_N, None]
        padding_NT = torch.arange(max(lengths), device=state.device) >= lengths_N1
        attention_NTV = attention_NTV.masked_fill(padding_NT[..., None], -1e4).log_softmax(dim=1)
        likeness_BTA = pad_sequence([i.likeness_TA for i in instructions], batch_first=True)
        naming_NTA: Tensor = SHARPNESS * (likeness_BTA.index_select(0, episode_N) - 1)
        return (attention_NTV @ self.verbs_AV.T + naming_NTA).logsumexp(dim=1) + _NAME_START

    def _within_verbs(self, logits: Tensor) -> Tensor:
        """A log-softmax over the skills of each verb, along the last axis."""
        totals = logits[..., None].masked_fill(self.verbs_AV == 0, -math.inf).logsumexp(dim=-2)
        return logits - totals @ self.verbs_AV.T


MakeHead = Callable[[PolicySettings, int, Tensor], nn.Module]
HEADS: dict[str, MakeHead] = {"flat": FlatHead, "grounded": GroundedHead}


def register_head(name: str, head: MakeHead) -> None:
    """Make `policy.head=name` use a class with `FlatHead`'s arguments and `forward`."""
    if name in ("flat", "grounded"):
        raise InputError(f"{name!r} is a built-in head. Choose another name.")
    HEADS[name] = head


def _standard(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


def _trunk(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()),
        *(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
    )


def _output(inputs: int, outputs: int, gain: float = 0.01) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
