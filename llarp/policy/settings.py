"""`policy.*` of the paper's model, and which parts go together. Reading them needs no torch.

A package of additions extends these with a subclass. `llarp.config.installed` joins them all.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from llarp.common.interface import Interface, Skill
from llarp.config import plugins
from llarp.config.plugins import Part, built_in
from llarp.config.schema import setting
from llarp.models.settings import FRAME, OWN, SKILL, TEXT, BackboneSettings
from llarp.policy.adapters.settings import AdapterSettings
from llarp.policy.decoders.settings import REASONING, DecoderSettings
from llarp_base.errors import InputError

ARGUMENTS = re.compile(r"\{arguments(?: of ([^{}]+))?\}")
"""A slot of `policy.preamble`."""


class Conflict(NamedTuple):
    reason: str
    mend: dict[str, Any]
    """Settings of the policy that end it."""


@dataclass(kw_only=True)
class ModelSettings(DecoderSettings, AdapterSettings, BackboneSettings):
    extensions: list[str] | None = setting(None, "features of your own, each registered or MODULE:NAME")
    extension_settings: dict[str, Any] | None = setting(None, "their own, by extension and then by name")

    @property
    def reads_steps(self) -> bool:
        """Whether steps pass all of the model, as words must."""
        return self.core == "transformer" and not self.step_layers

    def chosen_for(self, interface: Interface) -> Self:
        """With what `auto` comes to."""
        head = _plainest_decoder(interface) if self.head == "auto" else self.head
        return dataclasses.replace(self, head=head, adapter=self._chosen_adapter)

    def completed(self) -> Self:
        """With all settings of the plug-ins, so that a saved policy does not depend on their defaults."""
        # Those words stand for parts of ours, which have no `Settings`.
        adapter = "mlp" if self.adapter in ("auto", "none", OWN) else self.adapter
        head = "flat" if self.head == "auto" else self.head
        return dataclasses.replace(
            self,
            adapter_settings=plugins.ADAPTERS.own_settings(
                adapter, self.adapter_settings, "policy.adapter_settings"
            ),
            head_settings=plugins.DECODERS.own_settings(head, self.head_settings, "policy.head_settings"),
            extension_settings=plugins.extension_settings(self.extensions or (), self.extension_settings),
        )

    def additions(self, interface: Interface) -> dict[str, Part]:
        """Its features and extensions in order, by the name under which their weights are saved."""
        found = self.built_in_additions(interface)
        own = self.extension_settings or {}
        for name in self.extensions or ():
            found[plugins.short_name(name)] = plugins.EXTENSIONS.part(name, own.get(plugins.short_name(name)))
        return found

    def built_in_additions(self, interface: Interface) -> dict[str, Part]:
        """What an environment observes beside its first camera."""
        found = {}
        if interface.vector:
            found["step_embeddings.vector"] = built_in("llarp.policy.readings:VectorEmbedding")
        if interface.has_text and not self.reads_steps:
            found["step_embeddings.text"] = built_in("llarp.policy.readings:TextEmbedding")
        return found

    def check(self, skills: Sequence[Skill] = (), interface: Interface | None = None) -> None:
        """Refuses what cannot go together, or does not fit the environment, with the words that mend it."""
        for name, (text, slot) in self.slots().items():
            if text is not None and text.count(slot) != 1:
                raise InputError(f"policy.{name} must hold {slot} once, and {text!r} does not.")
        if (self.step_prompt or "").count(TEXT) > 1:
            raise InputError(f"policy.step_prompt may hold {TEXT} once only.")
        if self.words.reasoning_tokens and self.head not in ("auto", "words"):
            raise InputError("only policy.head=words reasons. Set policy.words.reasoning_tokens=0")

        reasons: list[str] = []
        mends: dict[str, Any] = {}
        mended = self
        # One mend may need another, and the message has them all.
        while conflict := next(mended._all_conflicts(skills, interface), None):
            reasons.append(conflict.reason)
            mends |= conflict.mend
            mended = dataclasses.replace(mended, **conflict.mend)
        if reasons and mended.head == "words" and not mended.trains_language:
            # It may do without, so this alone refuses nothing.
            reasons.append("the words decoder has no weights of its own to choose with")
            mends["lora_rank"] = 8
        if reasons:
            words = [f"policy.{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in mends.items()]
            raise InputError(f"{'; '.join(reasons)}. Set {' '.join(words)}")

    def slots(self) -> dict[str, tuple[str | None, str]]:
        """Each text that is a template, and what it must hold once."""
        return {
            "step_prompt": (self.step_prompt, FRAME),
            "words.answer": (self.words.answer, SKILL),
            "words.reasoning": (self.words.reasoning, REASONING),
        }

    def conflicts(self) -> Iterator[Conflict]:
        """Between its own parts."""
        is_lstm = self.core == "lstm"
        if self.lora_rank and self.train_language:
            yield Conflict("a model that is all trained has no use for LoRA", {"lora_rank": 0})
        if self.step_layers and is_lstm:
            yield Conflict("an LSTM's steps pass no layer of the model", {"step_layers": None})
        if self.preamble and (is_lstm or self.train_language):
            yield Conflict(
                "a preamble is read only once, so it needs a frozen transformer", {"preamble": None}
            )

        among_words = {
            "head=words": self.head == "words",
            "vision=own": self.vision == OWN,
            "step_prompt": self.step_prompt,
            "start_word": self.start_word,
        }
        for name in (name for name, is_set in among_words.items() if is_set and not self.reads_steps):
            mend: dict[str, Any] = {"core": "transformer"} if is_lstm else {"step_layers": None}
            yield Conflict(f"policy.{name} needs steps that enter the model's first layer", mend)

        yield from self._conflicts_of_sight()

    def misfits(self, skills: Sequence[Skill], interface: Interface) -> Iterator[Conflict]:
        """With the environment. A decoder that is a plug-in is taken on trust."""
        plainest = _plainest_decoder(interface)
        is_plugin = self.head not in plugins.DECODERS.built_in
        if interface.has_skills:
            fits = self.head not in ("factored", "gaussian")
        else:
            fits = self.head == plainest or (is_plugin and not interface.offers_texts)
        if not fits:
            yield Conflict(f"policy.head={self.head} cannot choose such actions", {"head": plainest})
        if self.adapter == "none" and interface.cameras > 1:
            yield Conflict("several cameras need an adapter", {"adapter": "mlp"})
        if self.vision == OWN and not interface.cameras:
            yield Conflict("this environment shows a VLM no image", {"vision": BackboneSettings.vision})
        verbs = {verb for verb, _ in skills}
        for slot in ARGUMENTS.finditer(self.preamble or ""):
            if slot[1] and slot[1] not in verbs:
                yield Conflict(
                    f"policy.preamble has {slot[0]}, and there is no such verb", {"preamble": None}
                )

    def _all_conflicts(self, skills: Sequence[Skill], interface: Interface | None) -> Iterator[Conflict]:
        if interface:
            yield from self.misfits(skills, interface)
        yield from self.conflicts()

    def _conflicts_of_sight(self) -> Iterator[Conflict]:
        if self.vision == OWN:
            if self.adapter not in ("auto", OWN):
                yield Conflict("policy.vision=own comes with its connector", {"adapter": "auto"})
            for name in (name for name in ("start_word", "vision_file") if getattr(self, name)):
                yield Conflict(f"policy.{name} is not for a VLM's own tower", {name: None})
        elif self.random_connector or self.adapter == OWN:
            mend: dict[str, Any] = (
                {"random_connector": False} if self.random_connector else {"adapter": "auto"}
            )
            yield Conflict("only a VLM with policy.vision=own has a connector", mend)
        if self.adapter == "none" and self.tune_vision != "frozen":
            yield Conflict("an encoder learns through an adapter", {"adapter": "mlp"})
        if self.adapter == "none" and self.tokens_per_frame > 1:
            yield Conflict("without an adapter, a step is one token", {"tokens_per_frame": 1})

    @property
    def _chosen_adapter(self) -> str:
        if self.adapter != "auto":
            return self.adapter
        if self.vision == OWN:
            return OWN
        return "resampler" if self.tokens_per_frame > 1 else "mlp"


def _plainest_decoder(interface: Interface) -> str:
    if interface.offers_texts:
        return "words"
    if interface.action_width:
        return "factored" if interface.parts else "gaussian"
    return "flat"
