"""What a part is built from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llarp.common.interface import Interface
from llarp.models.frame_encoder import FrameEncoder
from llarp.models.identity import Identity
from llarp.policy.language import Language
from llarp.policy.layout import Layout
from llarp.policy.settings import PolicySettings

Skill = tuple[str, str]
"""A verb and its argument, which may be empty."""


@dataclass(frozen=True)
class PolicyDescription:
    """All that an adapter, a decoder or an extension joins. It is the `policy` that a plug-in is given."""

    settings: PolicySettings
    skills: list[Skill]
    verbs_AV: Tensor
    """One-hot: the verb of each of A skills, among V verbs."""
    language: Language
    """Loaded and ready. Its `width` is that of tokens and hidden states."""
    vision: FrameEncoder
    """Its `shape` is that of one frame's features."""
    precision: str
    backbones: Identity
    """Their commits and digests."""
    interface: Interface
    """What else its environment observes and takes."""
    layout: Layout


def names_of(skills: Sequence[Skill]) -> list[str]:
    """The skills' distinct arguments, in order."""
    return list(dict.fromkeys(name for _, name in skills if name))


def verbs_of(skills: Sequence[Skill]) -> Tensor:
    """`verbs_AV`, with the verbs in order of their first skill."""
    verbs = list(dict.fromkeys(verb for verb, _ in skills))
    return torch.tensor([[float(verb == its) for verb in verbs] for its, _ in skills])
