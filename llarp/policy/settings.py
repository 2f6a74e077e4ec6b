"""`policy.*`: the settings of all its parts, and which parts go together. Reading them needs no torch."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from llarp.common.interface import Interface
from llarp.config import plugins
from llarp.config.schema import setting
from llarp.models.settings import FRAME, OWN, SKILL, TEXT, BackboneSettings
from llarp.policy.adapters.settings import AdapterSettings
from llarp.policy.decoders.settings import REASONING, DecoderSettings
from llarp.policy.features.settings import ARGUMENT, FeatureSettings
from llarp_base.errors import InputError


@dataclass(kw_only=True)
class PolicySettings(DecoderSettings, FeatureSettings, AdapterSettings, BackboneSettings):
    extensions: list[str] | None = setting(None, "additions of your own, each registered or MODULE:NAME")
    extension_settings: dict[str, Any] | None = setting(None, "their own, by extension and then by name")

    @property
    def chosen_adapter(self) -> str:
        if self.adapter != "auto":
            return self.adapter
        if self.vision == OWN:
            return OWN
        if self.tokens_per_frame > 1:
            return "resampler"
        return "none" if self.validity else "mlp"

    @property
    def reads_steps(self) -> bool:
        """Whether steps pass all of the model, as words must."""
        return self.core == "transformer" and not self.step_layers

    def head_for(self, actions: Interface) -> str:
        """The decoder that such actions need, or else the chosen one. A plug-in is taken on trust."""
        if actions.offers_texts:
            return "words"
        if actions.action_width:
            is_built_in = self.head in plugins.DECODERS.built_in
            return ("factored" if actions.parts else "gaussian") if is_built_in else self.head
        return "flat" if self.head in ("factored", "gaussian") else self.head

    def completed(self) -> Self:
        """With all settings of the plug-ins, so that a saved policy does not depend on their defaults."""
        adapter = "mlp" if self.chosen_adapter in ("none", OWN) else self.chosen_adapter
        return dataclasses.replace(
            self,
            adapter_settings=plugins.ADAPTERS.own_settings(
                adapter, self.adapter_settings, "policy.adapter_settings"
            ),
            head_settings=plugins.DECODERS.own_settings(
                self.head, self.head_settings, "policy.head_settings"
            ),
            extension_settings=plugins.extension_settings(self.extensions or (), self.extension_settings),
        )

    def check(self) -> None:
        """Refuses parts that cannot go together, and says why."""
        is_lstm = self.core == "lstm"
        has_no_adapter = self.chosen_adapter == "none"
        if self.lora_rank and self.train_language:
            raise InputError("choose one of policy.lora_rank and policy.train_language.")
        if self.step_layers and is_lstm:
            raise InputError(
                "policy.step_layers needs policy.core=transformer, since an LSTM's steps pass no layer of "
                "the model. Set policy.step_layers=null."
            )
        if self.preamble and (is_lstm or self.train_language):
            raise InputError(
                "policy.preamble needs a frozen transformer, with or without LoRA, since it is read only "
                "once. Put its text into policy.prompt, and set policy.preamble=null."
            )
        if self.replies and (is_lstm or not self.own_state):
            raise InputError(
                "policy.replies needs policy.core=transformer and policy.own_state=true, since steps go by "
                "the line of what the hand holds. Set policy.replies=false."
            )
        if self.replies and self.train_language:
            raise InputError(
                "policy.replies needs a frozen model, with or without LoRA, since no gradient passes the "
                "reply. Set policy.replies=false."
            )
        for name in ("held_line", "empty_line", "next_line"):
            if (line := getattr(self.reply, name)).count(ARGUMENT) != 1:
                raise InputError(f"policy.reply.{name} must hold {ARGUMENT} once, and {line!r} does not.")
        self._check_words()
        self._check_own_vision()
        if self.history and not self.own_state:
            raise InputError(
                "policy.history needs policy.own_state=true, since it follows from past skills and the hand."
            )
        if self.whereabouts and not self.own_state:
            raise InputError(
                "policy.whereabouts needs policy.own_state=true, since it follows from skills and the hand."
            )
        if self.validity and not self.history:
            raise InputError(
                "policy.validity needs policy.history=true, since it remembers what each skill led to."
            )
        if has_no_adapter and self.tune_vision != "frozen":
            raise InputError(
                "policy.tune_vision needs an adapter, for gradients to pass. Set policy.adapter=mlp."
            )
        if has_no_adapter and self.tokens_per_frame > 1:
            raise InputError(
                "policy.adapter=none needs policy.tokens_per_frame=1, since the features make one token."
            )
        if has_no_adapter and not (self.own_state or self.relevance):
            raise InputError(
                "policy.adapter=none needs policy.own_state=true, since nothing else makes a step's token."
            )

    def _check_words(self) -> None:
        in_need = {
            "policy.head=words": self.head == "words",
            "policy.vision=own": self.vision == OWN,
            "policy.step_prompt": self.step_prompt,
            "policy.start_word": self.start_word,
        }
        for name, is_set in in_need.items():
            if is_set and not self.reads_steps:
                raise InputError(
                    f"{name} needs steps that enter the model's first layer. Set policy.step_layers=null "
                    "policy.core=transformer."
                )
        if self.head == "words" and self.replies:
            raise InputError("policy.head=words spells its own answers. Set policy.replies=false.")
        if self.words.reasoning_tokens and self.head != "words":
            raise InputError("policy.words.reasoning_tokens needs policy.head=words.")
        slots = {
            "step_prompt": (self.step_prompt, FRAME),
            "words.answer": (self.words.answer, SKILL),
            "words.reasoning": (self.words.reasoning, REASONING),
        }
        for name, (text, slot) in slots.items():
            if text is not None and text.count(slot) != 1:
                raise InputError(f"policy.{name} must hold {slot} once, and {text!r} does not.")
        if (self.step_prompt or "").count(TEXT) > 1:
            raise InputError(f"policy.step_prompt may hold {TEXT} once only.")

    def _check_own_vision(self) -> None:
        if self.vision != OWN:
            if self.random_connector or self.adapter == OWN:
                raise InputError("only a VLM has a connector. Set policy.vision=own, or leave that out.")
            return
        if self.chosen_adapter != OWN:
            raise InputError("policy.vision=own comes with its connector. Set policy.adapter=auto.")
        for name in ("validity", "relevance", "trust", "background", "start_word", "vision_file"):
            if getattr(self, name):
                raise InputError(f"policy.{name} is for an encoder and an adapter that are not a VLM's own.")
