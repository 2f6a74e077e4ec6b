"""Loads a policy's backbones, and lays out its sequence. Its parts are built from the result."""

import dataclasses
from collections.abc import Mapping, Sequence

from llarp.common.devices import choose_device
from llarp.common.interface import Interface, Skill, names_of
from llarp.common.ranks import Ranks
from llarp.config.installed import PolicySettings
from llarp.config.plugins import ADAPTERS, DECODERS, Part
from llarp.models.chat_template import chat_texts
from llarp.models.frame_encoder import FrameEncoder, NoCamera
from llarp.models.identity import Identity, identify
from llarp.models.numerics import for_this_machine
from llarp.models.settings import FRAME, OWN, SKILL, TEXT
from llarp.models.vision import Output, Vision
from llarp.models.vlm import OwnVision, Vlm
from llarp.policy.description import PolicyDescription
from llarp.policy.language import Language
from llarp.policy.layout import Layout, Templates
from llarp.policy.lstm import language_kind
from llarp.policy.settings import ARGUMENTS
from llarp.policy.verbs import Verbs
from llarp_base.errors import InputError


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
    settings = settings.chosen_for(interface).completed()
    settings.check(skills, interface)
    additions = settings.additions(interface)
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
        output = vision_output(settings, additions)
        vision = (
            Vision(settings, dtype, output, backbones.commit("vision"))
            if interface.cameras
            else NoCamera(settings)
        )
        kind = language_kind(settings.language, commit) if settings.core == "lstm" else Language
        has_output_layer = any(
            part.needs("output_layer")
            for part in [DECODERS.part(settings.head, settings.head_settings), *additions.values()]
        )
        language = kind(prompted, chosen, dtype, has_output_layer, shard_over, commit)
        grid_side = None

    if prompted.preamble:
        language.begin_with(prompted.preamble, _lists_of_arguments(prompted.preamble, skills))
    digest = backbones.digests.get("policy.language")
    is_kept = settings.step_layers and settings.pretrained == "all" and (commit or digest) and not shard_over
    identity = [commit, digest, settings.layers, settings.preprocessing] if is_kept else None
    pairs = [(verb, argument) for verb, argument in skills]
    names = [" ".join(pair).strip() for pair in pairs] if settings.head == "words" else None
    soft_tokens = interface.cameras * settings.tokens_per_frame or 1
    layout = Layout(templates, language, names, soft_tokens, grid_side)
    verbs = Verbs([verb for verb, _ in pairs])
    return PolicyDescription(
        settings, pairs, verbs, language, vision, precision, backbones, interface, layout, additions, identity
    )


def _templates(settings: PolicySettings, interface: Interface) -> Templates:
    shows_text = interface.has_text and settings.reads_steps
    step = settings.step_prompt or (f"{TEXT}\n{FRAME}" if shows_text else FRAME)
    if shows_text and TEXT not in step:
        raise InputError(f"this environment gives a text at each step, so policy.step_prompt needs {TEXT}.")
    words = settings.words
    answer = words.answer or (f" {SKILL}\n" if settings.head == "words" else SKILL)
    return Templates(
        step,
        answer,
        words.reasoning if words.reasoning_tokens else None,
        words.reasoning_tokens,
        settings.start_word,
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


def vision_output(settings: PolicySettings, additions: Mapping[str, Part]) -> Output:
    """What the parts need of the encoder."""
    adapters = (
        []
        if settings.adapter in ("none", OWN)
        else [ADAPTERS.part(settings.adapter, settings.adapter_settings)]
    )
    if any(part.needs("patches") for part in [*adapters, *additions.values()]):
        return "patches"
    return "tokens" if settings.adapter == "resampler" else "pooled"


def _lists_of_arguments(preamble: str, skills: Sequence[Skill]) -> dict[str, str]:
    """For its slots: `{arguments}` lists those of all skills, and `{arguments of VERB}` those of one verb."""
    lists = {}
    for slot in ARGUMENTS.finditer(preamble):
        names = names_of([skill for skill in skills if slot[1] in (None, skill[0])])
        lists[slot[0]] = ", ".join(names)
    return lists
