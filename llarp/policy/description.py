"""What a part is built from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from llarp.common.interface import Interface, Skill
from llarp.config.installed import PolicySettings
from llarp.config.plugins import Part
from llarp.models.frame_encoder import FrameEncoder
from llarp.models.identity import Identity
from llarp.policy.language import Language
from llarp.policy.layout import Layout
from llarp.policy.verbs import Verbs


@dataclass(frozen=True)
class PolicyDescription:
    """All that an adapter, a decoder or an extension joins. It is the `policy` that a plug-in is given."""

    settings: PolicySettings
    skills: list[Skill]
    verbs: Verbs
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
    additions: Mapping[str, Part]
    """The features and extensions that it is to have, by their place in the policy."""
    language_identity: object
    """What tells the language model's weights, if prefilled instructions are worth keeping on the disk."""
    adapter: nn.Module | None = None
    """A feature is given the adapter,"""
    features: Sequence[Any] = ()
    """and a decoder the features."""

    @property
    def verbs_AV(self) -> Tensor:
        """One-hot: the verb of each of A skills, among V verbs."""
        return self.verbs.one_hot_AV
