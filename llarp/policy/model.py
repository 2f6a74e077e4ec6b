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

That is all of `preset=paper`. Whatever is marked "beyond the paper" does nothing there. Nor do `features`:
each is a plug-in, such as the last skill in the step's token, whose hooks (`extension.py`) are called below.

Data comes as `Steps`, a table with a row for each step and a tensor for each column, and as `Spans`, which
are runs of steps from several episodes. To decide steps 5 to 8 of one, the model must also read 1 to 4.
Shapes: N steps that are decided, C steps that are read, S tokens of one step, D model width.
"""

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
        """`described` has the settings, the environment's actions, and the backbones, loaded and frozen."""
        super().__init__()
        self.settings = described.settings
        self.skills = described.skills
        self.interface = described.interface
        self.verbs = described.verbs
        self.layout = described.layout
        self.vision = described.vision
        self.language = described.language

        # What is trained. The paper's adapter is in adapters/mlp.py, and its decoder in decoders/flat.py.
        self.lstm = parts.lstm(described)
        self.adapter = parts.adapter(described)
        self.gain_D = parts.gain(described)
        features = parts.features(described, self.adapter)
        self.features = list(features.values())
        self.head = parts.decoder(described, self.features)

        # This registers the features as submodules, with the plug-ins that only observe or add a loss.
        self.extensions: dict[str, Extension] = parts.attach_extensions(self, described, features)
        self._encoded_frames = parts.column_for_adapter(self.features)

    @property
    def device(self) -> torch.device:
        return self.verbs.verb_A.device

    def forward(self, spans: Spans, cache: Cached | None = None) -> Decision:
        """The decision at each step of `spans`.

        To learn, there is no cache, and each episode is read from its first step. To act, the `cache` has
        the keys and values of earlier steps, so only the newest is read. Both compute the same.
        """
        if cache is None:
            spans = self._with_learning_backbones(spans)
        return self.decide(Sequence(spans, self.layout, cache), spans)

    def decide(self, sequence: Sequence, spans: Spans) -> Decision:
        """The diagram above, from the encoded frames on."""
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
            # Beyond the paper: an environment with no camera, or `policy.adapter=none`.
            return torch.zeros(steps.count, 1, self.language.width, device=self.language.device)
        encoded = steps[self._encoded_frames].float()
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
            # Beyond the paper: a VLM's own tokens, or `policy.start_word`, mean something to the model as
            # they are. So as not to disturb that at first, all else gets a gain that is learned from 0.
            if (word_1D := self.layout.start_word()) is not None:
                tokens_CSD = word_1D + self.gain_D * tokens_CSD
            added = [self.gain_D * term for term in added]
        return sum(added, start=tokens_CSD)

    def enter(self, tokens_CSD: Tensor, sequence: Sequence) -> Tensor:
        """What the language model gets. In the paper that is the tokens, at its first layer.

        Beyond the paper, with `policy.step_layers`, steps enter late: they skip all but the last layers,
        which saves most of the work. Those layers expect a residual stream. With r that of the prompt's last
        token at that depth, they get r + median|r| · token. The median leaves out r's few huge coordinates.
        """
        if not self.language.is_late:
            return tokens_CSD
        stream_CD = sequence.prompt_stream()
        for feature in self.features:
            stream_CD = feature.entry(stream_CD, sequence.steps)
        size_C1 = stream_CD.detach().abs().median(dim=1, keepdim=True).values
        return stream_CD[:, None] + size_C1[:, None] * tokens_CSD

    def decode(self, hidden_ND: Tensor, tokens_NSD: Tensor, spans: Spans) -> Decision:
        """π and V, from the decoder `head`. The paper's reads the hidden state alone, and not the tokens."""
        decision: Decision = self.head(hidden_ND, tokens_NSD.mean(dim=1), spans)
        distribution = decision.distribution
        if spans.steps.has(FORBIDDEN):
            # Beyond the paper: an environment that masks its actions.
            distribution = distribution.without(spans.steps[FORBIDDEN])
        return Decision(distribution, decision.values_N, **{"hidden": hidden_ND, **decision.extras})

    def _with_learning_backbones(self, spans: Spans) -> Spans:
        """Beyond the paper: a backbone that learns cannot use what it computed once, under older weights."""
        if self.language.is_trained:
            texts = [trajectory.text for trajectory in spans.trajectories]
            spans = spans.with_instructions(self.language.reread(texts))
        if self.vision.is_tuned:
            # Of all steps that are read (`context`), those that are decided get new encodings.
            for name, encoded in encoded_again(self.vision, spans.steps).items():
                spans.context[name] = spans.context[name].detach().index_copy(0, spans.in_context_N, encoded)
        return spans
