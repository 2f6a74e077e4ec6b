"""Builds a policy's parts from its description."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from llarp.common.devices import to_host
from llarp.config.plugins import ADAPTERS, DECODERS
from llarp.models.vlm import Connector, OwnVision
from llarp.policy.adapters.mlp import POOLED, MLPAdapter, Pooling
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.distributions import Categorical
from llarp.policy.extension import DecoderWithExtensions, Extension, Feature, overrides
from llarp.policy.lstm import Lstm
from llarp.policy.readings import MoreCameras
from llarp_base.errors import InputError

_MOST_LOG_TOTAL = 0.05


def lstm(policy: PolicyDescription) -> Lstm | None:
    return Lstm(policy.language.width, policy.settings.head_width) if policy.settings.core == "lstm" else None


def adapter(policy: PolicyDescription) -> nn.Module | None:
    settings = policy.settings
    if isinstance(policy.vision, OwnVision):
        return Connector(settings, policy.vision)
    if settings.adapter == "none" or not policy.interface.cameras:
        return None
    made: nn.Module = ADAPTERS.make(settings.adapter, policy, own=settings.adapter_settings)
    if settings.adapter not in ADAPTERS.built_in:
        made.register_forward_hook(partial(_check_tokens, (settings.tokens_per_frame, policy.language.width)))
    return made


def gain(policy: PolicyDescription) -> nn.Parameter | None:
    """It starts at 0, so that at first the model reads only what it was pretrained on."""
    starts_as_pretrained = isinstance(policy.vision, OwnVision) or policy.settings.start_word
    return nn.Parameter(torch.zeros(policy.language.width)) if starts_as_pretrained else None


def features(policy: PolicyDescription, first_adapter: nn.Module | None) -> dict[str, Feature]:
    """By their place in the policy. They come before the decoder, whose sizes may depend on them."""
    policy = replace(policy, adapter=first_adapter)
    made: dict[str, Feature] = {}
    if (others := policy.interface.cameras - 1) > 0:
        # A VLM's connector serves every camera.
        own = [] if isinstance(policy.adapter, Connector) else [adapter(policy) for _ in range(others)]
        made["more_adapters"] = MoreCameras(policy, own)
    for place, addition in policy.additions.items():
        if addition.is_a(Feature):
            made[place] = addition.make(policy)
            if "." not in place:
                _check_widths(place, made[place])
    is_fixed = not (policy.vision.is_tuned or any(overrides(x, "before_adapter") for x in made.values()))
    if is_fixed and type(policy.adapter) is MLPAdapter and policy.adapter.shrinks:
        made["step_features.pooling"] = Pooling(policy.adapter)
    return made


def column_for_adapter(features: Sequence[Feature]) -> str:
    return POOLED if any(isinstance(feature, Pooling) for feature in features) else "features"


def decoder(policy: PolicyDescription, features: Sequence[Feature]) -> nn.Module:
    settings = policy.settings
    made: nn.Module = DECODERS.make(
        settings.head, replace(policy, features=features), own=settings.head_settings
    )
    if settings.head not in DECODERS.built_in:
        made.register_forward_hook(_check_decision)
    return made


def attach_extensions(
    model: nn.Module, policy: PolicyDescription, features: Mapping[str, Feature]
) -> dict[str, Extension]:
    """Builds those that are no features, and makes all of them parts of the model."""
    head = model.get_submodule("head")
    of_the_decoder = head.make_extensions(policy) if isinstance(head, DecoderWithExtensions) else {}
    own = [place for place in policy.additions if "." in place]
    users = [place for place in policy.additions if "." not in place]
    made: dict[str, Extension] = dict(features)
    # The order in which they draw their first weights is a part of what `run.seed` means.
    for place in [*reversed(own), *users]:
        if place not in made:
            made[place] = policy.additions[place].make(policy)

    of_the_core = [place for place in features if place not in policy.additions]
    in_order = [(place, made[place]) for place in own + of_the_core]
    in_order += of_the_decoder.items()
    in_order += [(place, made[place]) for place in users]
    for place, extension in in_order:
        _attach(model, place, extension)
    policy.language.describers += [extension.describe for _, extension in in_order]
    policy.language.readers += [feature for feature in features.values() if overrides(feature, "prefill")]
    return dict(in_order)


def _attach(model: nn.Module, place: str, extension: Extension) -> None:
    group, _, name = place.rpartition(".")
    if group and not hasattr(model, group):
        model.add_module(group, nn.ModuleDict())
    owner = model.get_submodule(group)
    if hasattr(owner, name):
        raise InputError(f"a policy already has a part {name!r}. Give the extension another name.")
    owner.add_module(name, extension)


def _check_widths(name: str, feature: Feature) -> None:
    for hook, width in (("by_skill", "skill_features"), ("summarise", "summary_width")):
        if overrides(feature, hook) != bool(getattr(feature, width)):
            raise InputError(f"{name} needs both {hook} and {width}, which counts its numbers, or neither.")


def _check_decision(_decoder: nn.Module, _inputs: object, decision: object) -> None:
    """Logits in place of log-probabilities would train without an error, and wrongly."""
    if not isinstance(decision, Decision):
        raise InputError("policy.head must return an llarp.Decision.")
    # Only while it learns, since reading a number waits for the GPU.
    if torch.is_grad_enabled() and isinstance(decision.distribution, Categorical):
        log_totals_N = decision.log_probabilities_NA.detach().logsumexp(dim=1)
        if to_host(log_totals_N.abs().amax()[None])[0] > _MOST_LOG_TOTAL:
            raise InputError(
                "the probabilities of policy.head do not sum to 1. Apply log_softmax to its logits."
            )


def _check_tokens(shape: tuple[int, int], _adapter: nn.Module, inputs: tuple[Tensor], tokens: Tensor) -> None:
    if tokens.shape != (expected := (len(inputs[0]), *shape)):
        raise InputError(
            f"policy.adapter must give (steps, policy.tokens_per_frame, the model's width), which "
            f"here is {expected}, and gave {tuple(tokens.shape)}."
        )
