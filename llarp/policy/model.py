"""LLaRP (Szot et al., 2024): a frozen language model is the policy.

    instruction ───────────────────────────────────────┐
    frame_1 ── encoder ── adapter ── token_1 ──────────┤
       ⋮                                               ├── language model ── h_t ── decoder ── π_t, V_t
    frame_t ── encoder ── adapter ── token_t ──────────┘
               frozen     trained                          frozen                   trained

    token_t  = adapter(encoder(frame_t))                        `see`, `embed`
    h_t      = LM(instruction, token_1, …, token_t), at the last token
    π_t, V_t = decoder(h_t)                                     `decode`

π_t is a distribution over skills, and V_t the value that PPO's critic needs. The gradient passes through the
language model to reach the adapter, and changes neither it nor the encoder. So two things are computed only
once, before this file sees them: a frame's encoding, as it is observed (`observing.py`), and the
instruction's keys and values, as its episode starts (`language.py`).

That is all of `preset=paper`. Whatever is marked "beyond the paper" does nothing there. A feature
(`extension.py`) is an addition that is called at fixed places, and the paper's model has none.

Shapes: N steps that are decided, C steps that are read for that, S tokens of one step, D model width.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from llarp.policy import parts
from llarp.policy.decoders.base import Decision
from llarp.policy.description import PolicyDescription
from llarp.policy.extension import Extension
from llarp.policy.readings import encoded_again
from llarp.policy.sequence import Cached, Sequence
from llarp.policy.spans import Spans
from llarp.policy.steps import FORBIDDEN, Steps


class LLaRP(nn.Module):
    """It holds weights and no episode. `Policy` adds saving and loading, and an `Actor` plays episodes."""

    def __init__(self, described: PolicyDescription) -> None:
        super().__init__()
        self.settings = described.settings
        self.skills = described.skills
        self.interface = described.interface
        self.verbs = described.verbs
        self.layout = described.layout
        self.vision = described.vision
        self.language = described.language
        self.lstm = parts.lstm(described)
        self.adapter = parts.adapter(described)
        self.gain_D = parts.gain(described)
        features = parts.features(replace(described, adapter=self.adapter))
        self.features = list(features.values())
        self.head = parts.decoder(replace(described, features=self.features))
        """The decoder. The paper's is in `decoders/flat.py`, and its adapter in `adapters/mlp.py`."""
        self.extensions: dict[str, Extension] = parts.attach_extensions(self, described, features)
        """The features and all other additions, in the order in which they observe a step."""
        self._encoding = parts.column_for_adapter(self.features)

    @property
    def device(self) -> torch.device:
        return self.verbs.verb_A.device

    def forward(self, spans: Spans, cache: Cached | None = None) -> Decision:
        """The decision at each step of `spans`, which are runs of steps from several episodes.

        To learn, there is no cache, and each episode is read from its first step. To act, the `cache` has
        the keys and values of earlier steps, so only the newest is read. Both compute the same.
        """
        if cache is None:
            spans = self._with_learning_backbones(spans)
        sequence = Sequence(spans, self.layout, cache)
        tokens_CSD = self.embed(sequence.steps)
        if self.lstm is None:
            hidden_ND = sequence.read(self.language, self.enter(tokens_CSD, sequence))
        else:
            # The paper's baseline, in which the language model only embeds the instruction.
            hidden_ND = self.lstm(tokens_CSD.mean(dim=1), spans)
        return self.decode(hidden_ND, sequence.decided(tokens_CSD), spans)

    def see(self, steps: Steps) -> Tensor:
        """CSD: the visual tokens, in the language model's embedding space."""
        if self.adapter is None:
            return torch.zeros(steps.count, 1, self.language.width, device=self.language.device)
        encoded = steps[self._encoding].float()
        for feature in self.features:
            encoded = feature.before_adapter(encoded)
        visual_CSD: Tensor = self.adapter(encoded)
        for feature in self.features:
            visual_CSD = feature.after_adapter(visual_CSD, steps)
        return visual_CSD

    def embed(self, steps: Steps) -> Tensor:
        """CSD: each step's tokens, which are the visual ones plus what the features add."""
        tokens_CSD = self.see(steps)
        added = [term[:, None] for feature in self.features if (term := feature.embed(steps)) is not None]
        if self.gain_D is not None:
            # Beyond the paper: the model knows a VLM's tokens or `policy.start_word`, so all else fades in.
            if (word_1D := self.layout.start_word()) is not None:
                tokens_CSD = word_1D + self.gain_D * tokens_CSD
            added = [self.gain_D * term for term in added]
        return sum(added, start=tokens_CSD)

    def enter(self, tokens_CSD: Tensor, sequence: Sequence) -> Tensor:
        """What the language model gets. In the paper that is the tokens, at its first layer.

        Beyond the paper, with `policy.step_layers`, steps skip all but the last layers. Those expect a
        residual stream. With r that of the prompt's last token at that depth, they get r + median|r| · token.
        The median leaves out the few huge coordinates that r has.
        """
        if not self.language.is_late:
            return tokens_CSD
        stream_CD = sequence.prompt_stream()
        for feature in self.features:
            stream_CD = feature.entry(stream_CD, sequence.steps)
        size_C1 = stream_CD.detach().abs().median(dim=1, keepdim=True).values
        return stream_CD[:, None] + size_C1[:, None] * tokens_CSD

    def decode(self, hidden_ND: Tensor, tokens_NSD: Tensor, spans: Spans) -> Decision:
        """π and V. Where an environment masks its actions, π leaves out the forbidden ones."""
        decision: Decision = self.head(hidden_ND, tokens_NSD.mean(dim=1), spans)
        distribution = decision.distribution
        if spans.steps.has(FORBIDDEN):
            distribution = distribution.without(spans.steps[FORBIDDEN])
        return Decision(distribution, decision.values_N, **{"hidden": hidden_ND, **decision.extras})

    def _with_learning_backbones(self, spans: Spans) -> Spans:
        """Beyond the paper: a backbone that learns cannot use what it computed once, under older weights."""
        if self.language.is_trained:
            texts = [trajectory.text for trajectory in spans.trajectories]
            spans = spans.with_instructions(self.language.reread(texts))
        if self.vision.is_tuned:
            # The steps before a span keep the encodings that they were acted on with.
            for name, encoded in encoded_again(self.vision, spans.steps).items():
                spans.context[name] = spans.context[name].detach().index_copy(0, spans.in_context_N, encoded)
        return spans
