"""Loads a policy's backbones, and lays out its sequence. Its parts are built from the result."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from llarp.common.devices import choose_device
from llarp.common.interface import Interface
from llarp.common.ranks import Ranks
from llarp.config.plugins import ADAPTERS, DECODERS
from llarp.models.chat_template import chat_texts
from llarp.models.frame_encoder import FrameEncoder, NoCamera
from llarp.models.identity import Identity, identify
from llarp.models.numerics import for_this_machine
from llarp.models.settings import FRAME, OWN, SKILL, TEXT
from llarp.models.vision import Output, Vision
from llarp.models.vlm import OwnVision, Vlm
from llarp.policy.description import PolicyDescription, Skill, names_of
from llarp.policy.language import Language
from llarp.policy.layout import Layout, Templates
from llarp.policy.lstm import language_kind
from llarp.policy.settings import PolicySettings
from llarp.policy.verbs import Verbs
from llarp_base.errors import InputError, unknown


def describe(
    settings: PolicySettings,
    skills: Sequence[Skill],
    interface: Interface,
    device: str,
    precision: str,
    shard_over: Ranks | None,
    backbones: Identity | None,
) -> PolicyDescription:
    """Checks the settings, and loads the backbones."""
    settings = settings.completed()
    settings.check()
    settings = _fitted(settings, skills, interface)
    chosen = choose_device(device)
    prompted, dtype = for_this_machine(settings, precision, chosen)
    backbones = backbones or identify(settings)
    commit = backbones.commit("language")
    if settings.vision == OWN:
        if shard_over and shard_over.size > 1:
            raise InputError("shard=true splits a language model alone. Leave it out with policy.vision=own.")
        vlm = Vlm(settings.language, commit, settings.image_size)
        settings = dataclasses.replace(settings, tokens_per_frame=vlm.tokens_a_side**2)
        prompted, templates = _in_chat_template(prompted, interface, vlm)
        loaded: list[object] = []
        language = Language(prompted, chosen, dtype, True, None, commit, loaded.append)
        vision: FrameEncoder = OwnVision(settings, vlm, loaded.pop())
        grid_side = vlm.tokens_a_side if vlm.family.has_grid else None
    else:
        templates = _templates(settings, interface)
        vision = _encoder(settings, interface, dtype, backbones.commit("vision"))
        kind = language_kind(settings.language, commit) if settings.core == "lstm" else Language
        has_output_layer = getattr(DECODERS[settings.head], "needs_output_layer", False) or settings.replies
        language = kind(prompted, chosen, dtype, has_output_layer, shard_over, commit)
        grid_side = None

    if prompted.preamble:
        language.begin_with(prompted.preamble, _lists_of_arguments(prompted.preamble, skills))
    if settings.replies:
        language.reply_with(settings.reply, names_of(skills))
    digest = backbones.digests.get("policy.language")
    if settings.step_layers and settings.pretrained == "all" and (commit or digest) and not shard_over:
        language.keep_on_disk([commit, digest, settings.layers, settings.preprocessing])
    pairs = [(verb, argument) for verb, argument in skills]
    names = [" ".join(pair).strip() for pair in pairs] if settings.head == "words" else None
    soft_tokens = interface.cameras * settings.tokens_per_frame or 1
    layout = Layout(templates, language, names, soft_tokens, grid_side)
    verbs = Verbs([verb for verb, _ in pairs])
    return PolicyDescription(
        settings, pairs, verbs, language, vision, precision, backbones, interface, layout
    )


def _fitted(settings: PolicySettings, skills: Sequence[Skill], interface: Interface) -> PolicySettings:
    """Without the parts that have nothing to work on in this environment. A decoder must fit its actions."""
    needed = settings.head_for(interface)
    if needed != settings.head:
        raise InputError(f"policy.head={settings.head} cannot choose such actions. Set policy.head={needed}.")
    idle = []
    if not names_of(skills):
        idle += ["replies"]
    if not interface.has_skills:
        idle += ["history", "whereabouts", "validity", "relevance"]
    if not interface.cameras:
        if settings.vision == OWN:
            raise InputError("this environment shows no image, so leave out policy.vision=own.")
        idle += ["validity", "relevance", "trust", "background"]
    turned_off: dict[str, Any] = dict.fromkeys(idle, False)
    return dataclasses.replace(settings, **turned_off)


def _encoder(
    settings: PolicySettings, interface: Interface, dtype: torch.dtype, commit: str | None
) -> FrameEncoder:
    return (
        Vision(settings, dtype, vision_output(settings), commit) if interface.cameras else NoCamera(settings)
    )


def _templates(settings: PolicySettings, interface: Interface) -> Templates:
    shows_text = interface.has_text and settings.reads_steps
    step = settings.step_prompt or (f"{TEXT}\n{FRAME}" if shows_text else FRAME)
    if shows_text and TEXT not in step:
        raise InputError(f"this environment gives a text at each step, so policy.step_prompt needs {TEXT}.")
    words = settings.words
    answer = words.answer or (f" {SKILL}\n" if settings.head == "words" else SKILL)
    return Templates(
        step, answer, words.reasoning if words.reasoning_tokens else None, words.reasoning_tokens
    )


def _in_chat_template(
    settings: PolicySettings, interface: Interface, vlm: Vlm
) -> tuple[PolicySettings, Templates]:
    """The preamble and the prompt become the first turn. A `step_prompt` stands in place of the template."""
    templates = _templates(settings, interface)
    if settings.step_prompt:
        return settings, templates
    chat = chat_texts(vlm, interface.cameras, interface.has_text)
    templates = templates._replace(step=chat.step, answer=settings.words.answer or chat.answer)
    prompt = settings.prompt + chat.after_task
    if settings.preamble:
        preamble = chat.before_task + settings.preamble
        return dataclasses.replace(settings, preamble=preamble, prompt=prompt), templates
    return dataclasses.replace(settings, prompt=chat.before_task + prompt), templates


def vision_output(settings: PolicySettings) -> Output:
    """What the parts need of the encoder."""
    is_a_plugin = settings.chosen_adapter not in ("none", "mlp", "resampler", OWN)
    adapter_needs_them = is_a_plugin and getattr(ADAPTERS[settings.adapter], "needs_patches", False)
    if settings.validity or settings.relevance or adapter_needs_them:
        return "patches"
    return "tokens" if settings.chosen_adapter == "resampler" else "pooled"


def _lists_of_arguments(preamble: str, skills: Sequence[Skill]) -> dict[str, str]:
    """For its slots: `{arguments}` lists those of all skills, and `{arguments of VERB}` those of one verb."""
    verbs = dict.fromkeys(verb for verb, _ in skills)
    lists = {}
    for slot in re.finditer(r"\{arguments(?: of ([^{}]+))?\}", preamble):
        wanted = slot[1]
        if wanted and wanted not in verbs:
            raise unknown("verb in policy.preamble", wanted, verbs)
        names = dict.fromkeys(name for verb, name in skills if name and wanted in (None, verb))
        lists[slot[0]] = ", ".join(names)
    return lists
