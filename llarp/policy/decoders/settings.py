"""The decoders' settings. Each one's module has the formula that its numbers stand in."""

from dataclasses import dataclass, field
from typing import Any

from llarp.config.schema import MOST_SIZE, setting

REASONING = "{reasoning}"


@dataclass(kw_only=True)
class TiedSettings:
    prior_share: float = setting(0.5, "of a name's logit after an empty instruction, which is taken off")
    last_token_weight: float = setting(0.5, "of the logit that parts names which share a first token")
    feature_gain: float = setting(3.0, "lets a feature outweigh the model, whose logits lie far apart")
    verb_gain: float = setting(0.3, "of the features of a verb's likely argument, in the verb's logit")
    sharpness_gain: float = setting(0.2, "of the learned logarithm of the inverse temperature")
    gate_bias: float = setting(1.0, "the log odds of a named argument over a free one, before training")
    hidden_gain: float = setting(0.5, "of the hidden state, in the MLP's input")
    summary_gain: float = setting(2.0, "of the step's summary, in the MLP's input")
    entropy_gain: float = setting(0.5, "of the entropy over a verb's names, in that summary")


@dataclass(kw_only=True)
class WordsSettings:
    answer: str | None = setting(
        None,
        "text around {skill}; null for a space and a line's end, or a VLM's chat template",
        is_prose=True,
    )
    reasoning_tokens: int = setting(0, "most free tokens before the skill", least=0, most=4096)
    reasoning: str = setting(" Thought:{reasoning}\nAction:", "text around those", is_prose=True)
    reasoning_weight: float = setting(0.3, "of their log-probability, beside the skill's", least=0, most=1)
    temperature: float = setting(1.0, "divides the logits at a fork; raise it for a cut model", least=0.01)
    copy_bonus: float | None = setting(
        None, "favours skills whose words the instruction has, by this at first and then as learned"
    )
    critic_share: float = setting(1.0, "of the value loss's gradient that reaches the model", least=0, most=1)


@dataclass(kw_only=True)
class GaussianSettings:
    first_deviation: float | None = setting(
        None, "as a share of half an action's range; null for 1 unit, from a third to all of that", least=1e-6
    )


@dataclass(kw_only=True)
class DecoderSettings:
    head: str = setting(
        "auto",
        "the decoder: flat, tied, words, gaussian, factored, or MODULE:NAME; auto is the plainest that fits",
    )
    head_settings: dict[str, Any] | None = setting(
        None, "a plug-in decoder's own, by name, as with env_kwargs"
    )
    head_width: int = setting(256, "hidden width of the decoder", least=1, most=MOST_SIZE)
    tied: TiedSettings = field(default_factory=TiedSettings)
    gaussian: GaussianSettings = field(default_factory=GaussianSettings)
    words: WordsSettings = field(default_factory=WordsSettings)
