"""Builds a policy's parts from its description."""

from collections.abc import Callable

from torch import nn

from llarp.config.plugins import ADAPTERS, DECODERS, EXTENSIONS, short_name
from llarp.models.vlm import Connector, OwnVision
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import DecoderWithExtensions, Extension
from llarp.policy.features.background import Background
from llarp.policy.features.history import History, HistoryEmbedding
from llarp.policy.features.own_state import OwnStateEmbedding
from llarp.policy.features.readings import ActionEmbedding, TextEmbedding, VectorEmbedding
from llarp.policy.features.relevance import Relevance, RelevanceEmbedding
from llarp.policy.features.reply_lines import ReplyLines
from llarp.policy.features.trust import Trust
from llarp.policy.features.validity import Validity, ValidityEmbedding
from llarp.policy.features.whereabouts import Whereabouts
from llarp_base.errors import InputError

# Both go by the setting that turns each on.
_FEATURES: dict[str, Callable[[PolicyDescription], Extension]] = {
    "background": Background,
    "trust": Trust,
    "replies": ReplyLines,
    "history": History,
    "whereabouts": Whereabouts,
    "validity": Validity,
    "relevance": Relevance,
}
_EMBEDDINGS: dict[str, Callable[[PolicyDescription], nn.Module]] = {
    "validity": ValidityEmbedding,
    "own_state": OwnStateEmbedding,
    "history": HistoryEmbedding,
    "relevance": RelevanceEmbedding,
}


def adapter(policy: PolicyDescription) -> nn.Module | None:
    name = policy.settings.chosen_adapter
    if isinstance(policy.vision, OwnVision):
        return Connector(policy.settings, policy.vision)
    if not policy.interface.cameras:
        return None
    return None if name == "none" else ADAPTERS.make(name, policy, own=policy.settings.adapter_settings)


def more_adapters(policy: PolicyDescription) -> list[nn.Module]:
    """One for each camera after the first. A VLM's connector serves them all."""
    others = 0 if isinstance(policy.vision, OwnVision) else policy.interface.cameras - 1
    made = [adapter(policy) for _ in range(others)]
    if None in made:
        raise InputError("several cameras need an adapter. Set policy.adapter=mlp.")
    return [one for one in made if one is not None]


def embeddings(policy: PolicyDescription) -> dict[str, nn.Module]:
    names = [name for name in _EMBEDDINGS if getattr(policy.settings, name)]
    if "history" in names and not policy.settings.history_counts:
        # The counts are all that it would add to the own state.
        names.remove("history")
    made = {name: _EMBEDDINGS[name](policy) for name in names}
    interface = policy.interface
    if interface.vector:
        made["vector"] = VectorEmbedding(policy)
    if interface.action_width and policy.settings.own_state:
        made["action"] = ActionEmbedding(policy)
    if interface.has_text and not policy.layout.shows_text:
        made["text"] = TextEmbedding(policy)
    return made


def features(policy: PolicyDescription) -> dict[str, Extension]:
    names = [name for name in _FEATURES if getattr(policy.settings, name)]
    # The order in which they draw their first weights is a part of what `run.seed` means.
    made = {name: _FEATURES[name](policy) for name in reversed(names)}
    return {name: made[name] for name in names}


def decoder(policy: PolicyDescription) -> nn.Module:
    made: nn.Module = DECODERS.make(policy.settings.head, policy, own=policy.settings.head_settings)
    return made


def extensions_of(decoder: nn.Module, policy: PolicyDescription) -> dict[str, Extension]:
    return decoder.make_extensions(policy) if isinstance(decoder, DecoderWithExtensions) else {}


def users_extensions(policy: PolicyDescription) -> list[tuple[str, Extension]]:
    own = policy.settings.extension_settings or {}
    return [
        (short_name(name), EXTENSIONS.make(name, policy, own=own.get(short_name(name))))
        for name in dict.fromkeys(policy.settings.extensions or ())
    ]
