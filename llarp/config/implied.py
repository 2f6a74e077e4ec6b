"""Settings that follow from others. They override a preset's, and anything that is given overrides them."""

from contextlib import suppress
from typing import TYPE_CHECKING

from llarp.common.interface import Interface
from llarp.config import presets, schema
from llarp.config.settings import TrainSettings
from llarp.config.words import Flat
from llarp.models.settings import OWN
from llarp_base.errors import InputError

if TYPE_CHECKING:
    from llarp.envs.glance import Glance

_NEUTRAL_PROMPT: Flat = {"policy.preamble": None, "policy.prompt": "Task: {instruction}\nNext comes the"}
_PLAIN_PROMPT: Flat = {"policy.preamble": None, "policy.prompt": "Task: {instruction}\n"}
_FROM_THE_FIRST_LAYER: Flat = {"policy.step_layers": None, "policy.replies": False}
_WITH_OWN_VISION: Flat = {
    "policy.adapter": "auto",
    "policy.start_word": None,
    "policy.validity": False,
    "policy.relevance": False,
    "policy.trust": False,
    "policy.background": False,
}
_USUAL_LORA_RANK = 8


def by_the_parts(settings: TrainSettings) -> Flat:
    """A part that is chosen turns off what cannot go with it."""
    policy = settings.policy
    implied: Flat = {}
    if policy.core == "lstm" or policy.train_language or not policy.own_state:
        implied["policy.replies"] = False
    if not policy.own_state:
        implied["policy.whereabouts"] = False
    if policy.train_language:
        implied["ppo.prior_weight"] = 0
    if policy.head == "words" or policy.vision == OWN:
        implied |= _FROM_THE_FIRST_LAYER | _in_place_of("llarp", _PLAIN_PROMPT, settings)
        if policy.prompt == _NEUTRAL_PROMPT["policy.prompt"]:
            implied["policy.prompt"] = _PLAIN_PROMPT["policy.prompt"]
    if policy.head == "words" and not (policy.lora_rank or policy.train_language):
        # This decoder has no weights of its own to choose with.
        implied["policy.lora_rank"] = _USUAL_LORA_RANK
    if policy.vision == OWN:
        implied |= _WITH_OWN_VISION
    return implied


def glance_at(settings: TrainSettings) -> "Glance | None":
    """None for the benchmark. What is wrong with an environment is said when it is examined."""
    if settings.env:
        from llarp.envs.glance import glance  # Slow to import.

        with suppress(InputError):
            return glance(settings.env, settings.env_kwargs)
    return None


def by_the_environment(settings: TrainSettings, seen: "Glance | None") -> Flat:
    """The presets' examples are about carrying things in a house, and `llarp`'s trust is for Habitat."""
    if not settings.env or (seen and seen.has_the_benchmarks_verbs):
        return {}
    of_llarp = _NEUTRAL_PROMPT | {"policy.replies": False, "policy.trust": False}
    return _in_place_of("llarp", of_llarp, settings) | _in_place_of(
        "words", {"policy.preamble": None}, settings
    )


def for_a_saved_policy(settings: TrainSettings, seen: "Glance | None") -> Flat:
    """It too leaves the house's examples behind in another environment, but keeps every part with weights."""
    if seen and seen.interface.offers_texts and not settings.policy.reads_steps:
        raise InputError(
            f"the steps of the policy in {settings.run.start_from} do not pass the model's first layer, "
            "so it cannot spell texts. Start from one that was trained with preset=words."
        )
    elsewhere = by_the_environment(settings, seen)
    has_examples = settings.policy.preamble and "policy.preamble" in elsewhere
    return {key: x for key, x in elsewhere.items() if has_examples and key != "policy.trust"}


def by_the_tasks(settings: TrainSettings) -> Flat:
    """Of several, the one that pays most would starve the others."""
    return {"ppo.normalise_returns": True} if "," in (settings.env or "") else {}


def by_the_actions(settings: TrainSettings, seen: "Glance | None") -> Flat:
    """They may need another decoder, and may have no names for a prior to go by."""
    head = settings.policy.head_for(seen.interface if seen else Interface())
    implied: Flat = {} if head == settings.policy.head else {"policy.head": head}
    if seen and not seen.names_its_actions and settings.ppo.prior_weight:
        implied["ppo.prior_weight"] = 0
    return implied


def _in_place_of(preset: str, others: Flat, settings: TrainSettings) -> Flat:
    """Those of `others` for which `settings` still have that preset's value."""
    given = schema.values(settings)
    its = schema.values(schema.build(TrainSettings, presets.read(preset)))
    return {key: value for key, value in others.items() if given[key] == its[key]}
