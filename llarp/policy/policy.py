"""The policy. Its sequence is the instruction's tokens, then the tokens of each step so far.

    frame ── encoder ──┬── adapter ─────────────────────────┐
                       └── validity, relevance ─┐           +── step tokens ── language model ── decoder
    own skills and hand ── history ─────────────┴─ embed ───┘

    tokens_t = adapter(encoder(frame_t)) + Σ embedding(feature_t)
    h_t      = LM(instruction, tokens_1, …, tokens_t), at the last token
    π_t, V_t = decoder(h_t)

The encoder and the language model are frozen, unless the settings say otherwise. Words may stand between the
steps' tokens: see `layout.py`.
Shapes: N steps, C steps with their context, B spans, S tokens of one step, D model width, A skills, V verbs.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import Tensor, nn

from llarp.common.devices import to_device
from llarp.common.interface import Interface
from llarp.common.ranks import Ranks
from llarp.config import schema
from llarp.models.attention import Integers, KVCache, ragged
from llarp.models.encoders import split_stage
from llarp.models.identity import KEYS, Identity, check_same, identify
from llarp.models.settings import OWN
from llarp.policy import parts
from llarp.policy.adapters.mlp import MLPAdapter
from llarp.policy.backbones import describe
from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.words import WordsDecoder
from llarp.policy.description import Skill
from llarp.policy.extension import Extension
from llarp.policy.features import reply_lines
from llarp.policy.features.trust import TRUST
from llarp.policy.lstm import Lstm
from llarp.policy.settings import PolicySettings
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import Steps, StepStore
from llarp.storage import saved_policy, sharing
from llarp_base.errors import InputError

_POOLED = "pooled features"
_CACHED_TOKENS_AS_ONE = 3
"""In a layer of width D, two copies of a key and a value take 4 D at most, and a token's activations 15 D."""


class Policy(nn.Module):
    """Holds weights and no episode: an `Actor` plays episodes with it."""

    def __init__(
        self,
        settings: PolicySettings,
        skills: Sequence[Skill],
        *,
        interface: Interface | None = None,
        device: str = "cpu",
        precision: str = "auto",
        shard_over: Ranks | None = None,
        backbones: Identity | None = None,
    ) -> None:
        """`skills` has a (verb, argument) for each of the environment's actions.

        With `shard_over`, each of those ranks keeps a part of the language model, and needs the others.
        `backbones` is what `identify` gave for these settings. Without it, they are the newest.
        """
        super().__init__()
        self.history: list[dict[str, Any]] = []
        """One record for each run that has trained these weights. See docs/formats.md."""
        self.name_or_path: str | None = None
        """The folder that it was trained in or loaded from."""
        self.scores: dict[str, Any] | None = None
        """Those that its run gave these very weights, for the model card."""
        self.env_statistics: dict[str, Any] = {}
        """Those of its environment's wrappers, such as `NormalizeObservation`, as training left them."""
        self.store = StepStore()

        self.interface = interface or Interface()
        described = describe(settings, skills, self.interface, device, precision, shard_over, backbones)
        self.digests = described.backbones.digests
        """Of its local backbones, as they were when it was built."""
        self.revisions = described.backbones.revisions
        """The commits of those from the Hub."""
        self.settings = described.settings
        """Without the parts that have nothing to work on in its environment."""
        self._as_given = {
            k: x for k, x in vars(settings.completed()).items() if x != getattr(self.settings, k)
        }
        """What differs from that. It is saved, so that a run resumes under its first settings."""
        self.skills = described.skills
        self.verbs = described.verbs
        self.vision = described.vision
        self.language = described.language
        self.lstm = Lstm(self.language.width, settings.head_width) if settings.core == "lstm" else None
        self.layout = described.layout
        self.adapter = parts.adapter(described)
        patches = self.vision.shape[:-1].numel()
        shrinks = type(self.adapter) is MLPAdapter and patches >= (2 * settings.grid) ** 2
        self._pools_once = shrinks and not (self.vision.is_tuned or self.settings.background)
        self.more_adapters = nn.ModuleList(parts.more_adapters(described))
        starts_as_pretrained = settings.vision == OWN or settings.start_word
        self.gain_D = nn.Parameter(torch.zeros(self.language.width)) if starts_as_pretrained else None
        """Of what is added to a VLM's own tokens, or to `policy.start_word`."""
        self._start_word = self.language.tokeniser.encode_within(settings.start_word or "")
        if settings.start_word and len(self._start_word) != 1:
            raise InputError(f"policy.start_word must be one token, and {settings.start_word!r} is not.")
        self.step_embeddings = nn.ModuleDict(parts.embeddings(described))
        self.head = parts.decoder(described)
        of_the_decoder = parts.extensions_of(self.head, described)
        features = parts.features(described)
        self.step_features = nn.ModuleDict(features)

        self.extensions: dict[str, Extension] = {f"step_features.{name}": x for name, x in features.items()}
        """By their place in the policy, in the order in which they observe a step."""
        for name, extension in [*of_the_decoder.items(), *parts.users_extensions(described)]:
            if hasattr(self, name):
                raise InputError(f"a policy already has a part {name!r}. Give the extension another name.")
            self.add_module(name, extension)
            self.extensions[name] = extension
        self.language.describers += [extension.describe for extension in self.extensions.values()]
        self.to(self.language.device)

    @property
    def device(self) -> torch.device:
        return self.verbs.verb_A.device

    @property
    def verbs_AV(self) -> Tensor:
        """One-hot: the verb of each skill."""
        return self.verbs.one_hot_AV

    def forward(self, spans: Spans) -> Decision:
        """The decision at every step of `spans`, in order. An `Actor` computes the same a step at a time."""
        if self.language.is_trained:
            # Gradients have to reach the weights through the instruction as well.
            texts = [trajectory.text for trajectory in spans.trajectories]
            spans = spans.with_instructions(self.language.reread(texts))
        if self.vision.is_tuned:
            # The steps before a span keep the features that they were acted on with.
            for name, features in self.encoded_again(spans.steps).items():
                spans.context[name] = spans.context[name].detach().index_copy(0, spans.in_context_N, features)
        return self.decide_in_context(spans)

    def encoded_again(self, steps: Steps) -> dict[str, Tensor]:
        """The columns of features, from an encoder that has learned since."""
        frames = steps["frames"]
        features = self.vision.features(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return {"features": features[:, 0]} | (
            {"more_features": features[:, 1:]} if frames.shape[1] > 1 else {}
        )

    def decide_in_context(self, spans: Spans) -> Decision:
        """`forward`, with the instructions as they have been prefilled."""
        tokens_CSD = self.step_tokens(spans.context)
        if not self.layout.is_plain:
            return self._decide_among_words(tokens_CSD, spans)
        if self.lstm is not None:
            hidden_ND = self.lstm(tokens_CSD.mean(dim=1), spans)
        else:
            hidden_ND = self._through_the_model(tokens_CSD, spans)
        return self.decide(hidden_ND, tokens_CSD.index_select(0, spans.in_context_N), spans)

    def pooled_columns(self, features: Tensor) -> dict[str, Tensor]:
        """What follows from a step's `features` for good, so that no pass of an update computes it again."""
        if not self._pools_once:
            return {}
        assert isinstance(self.adapter, MLPAdapter)
        return {_POOLED: self.adapter.pooled(features.float())}

    def step_tokens(self, steps: Steps) -> Tensor:
        """NSD. Each feature's embedding is added to all of a step's tokens."""
        terms = [embedding(steps)[:, None] for embedding in self.step_embeddings.values()]
        if self.adapter is not None:
            terms.insert(0, self._visual_tokens(self.adapter, steps))
        elif not terms:
            terms.append(torch.zeros(len(steps["holding"]), 1, self.language.width, device=self.device))
        if self.gain_D is not None:
            own = self.language.backbone.embed(self._start_word).float() if self._start_word else terms.pop(0)
            terms = [own, *(self.gain_D * term for term in terms)]
        tokens_NSD: Tensor = sum(terms[1:], start=terms[0])
        return tokens_NSD

    def entering(self, tokens_CSD: Tensor, steps: Steps, spans: Spans, counts_B: Integers) -> Tensor:
        """What the language model gets for the tokens of `steps`, of which each span has `counts_B`.

        A late layer expects a residual stream. With r that of the prompt's last token at that depth,
        it gets r + median|r| · token. The median leaves out the few huge coordinates that r has.
        """
        if not self.language.is_late:
            return tokens_CSD
        entry_BD = torch.stack([one.entry_D for one in spans.instructions if one.entry_D is not None])
        entry_CD = entry_BD.index_select(0, to_device(ragged(counts_B)[0], entry_BD.device))
        if self.settings.replies:
            entry_CD = torch.where(steps[reply_lines.HAS_LINE][:, None], steps[reply_lines.ENTRY], entry_CD)
        size_C1 = entry_CD.detach().abs().median(dim=1, keepdim=True).values
        return entry_CD[:, None] + size_C1[:, None] * tokens_CSD

    def decide(self, hidden_ND: Tensor, tokens_NSD: Tensor, spans: Spans) -> Decision:
        """The decoder's decision, within the environment's mask, and with `hidden` among its extras."""
        decision = self.head(hidden_ND, tokens_NSD.mean(dim=1), spans)
        scores_NA, values_N = decision
        if "forbidden" in self.store.columns and not self.layout.spells:
            scores_NA = scores_NA.masked_fill(spans.steps["forbidden"], -torch.inf).log_softmax(dim=1)
        if not isinstance(decision, Decision):
            decision = Decision(scores_NA, values_N)
        return type(decision)(scores_NA, values_N, **{"hidden": hidden_ND, **decision.extras})

    def tokens_to_replay(self, trajectory: Trajectory, steps: int) -> tuple[int, int]:
        """Those of the instruction and of the steps that `forward` holds, for a span that ends there.

        Of a frozen model's instruction it holds keys and values alone, which count as a part of a token.
        """
        layout = self.layout
        of_steps = (
            steps * layout.soft_tokens if layout.is_plain else len(layout.tokens(trajectory.lines[:steps]))
        )
        of_instruction = trajectory.instruction.hidden_TD.shape[0]
        if not self.settings.trains_language:
            of_instruction = math.ceil(of_instruction / _CACHED_TOKENS_AS_ONE)
        return of_instruction, of_steps

    def prepare(
        self,
        instructions: Callable[[], Iterable[str]],
        console: Console,
        start: float = 0,
        of_validation: Sequence[str] = (),
    ) -> None:
        """Work ahead on the instructions that are to come.

        Those of validation are not prefilled with them, since a batch decides its instructions' last bits.
        """
        if self.language.is_late and not self.language.is_trained:
            console.print("Prefilling the instructions. On a CPU this can take minutes.")
            self.language.prefill_ahead(instructions())
        for extension in self.extensions.values():
            extension.prepare(chain(instructions(), of_validation), console, start)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def statistics(self) -> dict[str, Tensor]:
        """What its parts have measured: their persistent buffers. The backbones' come with the backbones."""
        backbones = self.language, self.vision, self.adapter if self.settings.vision == OWN else None
        found: dict[str, Tensor] = {}
        for owner, part in self.named_children():
            if part not in backbones:
                persistent = part.state_dict(prefix=f"{owner}.")
                found |= {name: buffer for name, buffer in part.named_buffers(owner) if name in persistent}
        return found

    def saved_tensors(self) -> dict[str, Tensor]:
        return {**self.trained_parameters(), **self.statistics()}

    def deciding_parameters(self) -> list[nn.Parameter]:
        """The weights that the objective trains: all but those of extensions that train themselves."""
        apart = tuple(f"{name}." for name, x in self.extensions.items() if x.learning_rate_scale is not None)
        return [weight for name, weight in self.trained_parameters().items() if not name.startswith(apart)]

    def _visual_tokens(self, adapter: nn.Module, steps: Steps) -> Tensor:
        features = steps[_POOLED if self._pools_once else "features"].float()
        if self.settings.background:
            features = self.step_features["background"](features)
        tokens_NSD: Tensor = adapter(features)
        expected = len(features), self.settings.tokens_per_frame, self.language.width
        if tokens_NSD.shape != expected:
            raise InputError(
                f"policy.adapter must give (steps, policy.tokens_per_frame, the model's width), which "
                f"here is {expected}, and gave {tuple(tokens_NSD.shape)}."
            )
        for camera in range(self.interface.cameras - 1):
            its_adapter = self.more_adapters[camera] if self.more_adapters else adapter
            tokens_NSD = torch.cat(
                [tokens_NSD, its_adapter(steps["more_features"][:, camera].float())], dim=1
            )
        return tokens_NSD * steps[TRUST][:, None, None] if self.settings.trust else tokens_NSD

    def _through_the_model(self, tokens_CSD: Tensor, spans: Spans) -> Tensor:
        """One packed pass: each span's steps follow its instruction's cached keys and values."""
        per_step = self.layout.soft_tokens
        return self.language.backbone.forward(
            self.entering(tokens_CSD, spans.context, spans, spans.stop_B).flatten(0, 1),
            counts=(spans.stop_B * per_step).tolist(),
            cache=self._after_instructions(spans),
            wanted=(spans.in_context_N + 1) * per_step - 1,
        )

    def _decide_among_words(self, tokens_CSD: Tensor, spans: Spans) -> Decision:
        """Likewise one packed pass, which also gives the hidden states before the answers' choices."""
        layout = self.layout
        episodes = [t.lines[:stop] for t, stop in zip(spans.trajectories, spans.stop_B, strict=True)]
        rows, decided_at = layout.for_learning(episodes, spans.start_B.tolist())
        lines = spans.lines
        choices = self.head.choices(lines) if isinstance(self.head, WordsDecoder) else []
        wanted = decided_at + [decided_at[choice.step] + choice.offset for choice in choices]
        hidden = self.language.backbone.forward(
            layout.embedded(rows, tokens_CSD.flatten(0, 1)),
            counts=list(map(len, rows)),
            cache=self._after_instructions(spans),
            wanted=to_device(np.array(wanted), tokens_CSD.device),
            shift_3N=layout.shifts(rows, [0] * len(rows)),
        )
        decision = self.decide(hidden[: len(lines)], tokens_CSD.index_select(0, spans.in_context_N), spans)
        if isinstance(self.head, WordsDecoder):
            return self.head.spelled(decision, lines, choices, hidden[len(lines) :])
        return decision

    def _after_instructions(self, spans: Spans) -> KVCache:
        pasts = [instruction.past_TL2HE for instruction in spans.instructions]
        return KVCache.of(pasts, self.language.first_layer, self.language.shared_PL2HE)

    @torch.no_grad()
    def load_trained(self, weights: Mapping[str, Tensor], source: str | Path) -> None:
        """A statistic may have another shape, since it may grow. One that was not saved stays as it is."""
        parameters = self.trained_parameters()
        statistics = self.statistics()
        shapes = {name: weight.shape for name, weight in weights.items() if name not in statistics}
        if shapes != {name: parameter.shape for name, parameter in parameters.items()}:
            raise InputError(f"the weights in {source} do not fit the policy's settings and backbones.")
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
        for name in statistics.keys() & weights.keys():
            stored = weights[name].to(statistics[name].device, copy=True)
            # An equal one stays, since other tensors may be views of it.
            if not stored.equal(statistics[name]):
                owner, _, own_name = name.rpartition(".")
                setattr(self.get_submodule(owner), own_name, stored)

    def config(self) -> dict[str, Any]:
        """All that a saved policy has but for its weights."""
        settings = dataclasses.asdict(self.settings) | self._as_given
        # A backbone in a local folder must be found from any working directory.
        for key in KEYS:
            if settings[key] not in (None, OWN) and os.path.exists(split_stage(settings[key])[0]):
                settings[key] = os.path.abspath(settings[key])
        return {
            "format_version": saved_policy.FORMAT_VERSION,
            "settings": settings,
            "skills": self.skills,
            "interface": dataclasses.asdict(self.interface),
            "env_statistics": self.env_statistics,
            "history": self.history,
            "contents": self.digests,
            "revisions": self.revisions,
            "scores": self.scores,
        }

    def save_pretrained(self, path: str | Path) -> None:
        """Write the trained weights, the backbones' names and a model card into the folder `path`."""
        sharing.save(self, path)

    def save_lora(self, path: str | Path) -> None:
        """Write its LoRA alone into a new folder, which peft loads onto the language model."""
        if self.language.lora is None:
            raise InputError("this policy has no LoRA. Train one with policy.lora_rank.")
        self.language.lora.save(path, self.revisions.get("language"))

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes, without local paths, and return the commit's URL.

        A new repository is private unless `private=False`. One that exists keeps its visibility.
        """
        return sharing.push(self, repo_id, private, token)

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        *,
        device: str = "cpu",
        precision: str = "auto",
        shard_over: Ranks | None = None,
    ) -> "Policy":
        """Load a policy's folder, a run's, a checkpoint file, or `OWNER/NAME` from the Hub."""
        saved = saved_policy.read(path)
        settings = schema.build(PolicySettings, saved.settings)
        backbones = identify(settings, Identity(saved.digests, saved.revisions))
        policy = cls(
            settings,
            saved.skills,
            interface=saved.interface,
            device=device,
            precision=precision,
            shard_over=shard_over,
            backbones=backbones,
        )
        policy.load_saved(saved)
        # Where none was recorded, today's commit need not be the one that it was trained with.
        policy.revisions = {key: x for key, x in policy.revisions.items() if key in saved.revisions}
        policy.name_or_path = str(path)
        return policy

    def load_saved(self, saved: saved_policy.SavedPolicy) -> None:
        if saved.settings["preprocessing"] != self.settings.preprocessing:
            raise InputError(
                f"the policy in {saved.source} was trained with another policy.preprocessing. Leave it so."
            )
        check_same(
            self.settings, Identity(self.digests, self.revisions), Identity(saved.digests, saved.revisions)
        )
        weights = saved.weights()
        # A statistic may be infinite, as a least value is at first.
        if not all(weights[name].isfinite().all() for name in weights.keys() - self.statistics().keys()):
            raise InputError(f"the policy in {saved.source} is damaged: a weight is not finite.")
        self.load_trained(weights, saved.source)
        self.history = list(saved.history)
        self.scores = saved.scores
        self.env_statistics = saved.env_statistics
