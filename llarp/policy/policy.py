"""The policy. Its sequence is the instruction's tokens, then the adapter's tokens for each step so far.

The hidden state of a step's last token decides that step's skill.
"""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from language_rearrangement import storage
from language_rearrangement.errors import InputError, unknown
from language_rearrangement.storage import user_path
from llarp import saved_policy, schema
from llarp.devices import choose_device, choose_dtype, choose_reading_dtype, send
from llarp.policy import transformer
from llarp.policy.adapter import Adapter
from llarp.policy.backbones import split_stage
from llarp.policy.fusion import fuse_projections
from llarp.policy.heads import HEADS, Decision
from llarp.policy.language import Language
from llarp.policy.memory import PICK, Skills
from llarp.policy.reader import Reader
from llarp.policy.sight import Sight
from llarp.policy.trajectory import Span
from llarp.policy.vision import Vision
from llarp.settings import PolicySettings


class Policy(nn.Module):
    """Holds weights and no episode: an `Actor` plays episodes with it."""

    verbs_AV: Tensor

    def __init__(
        self,
        settings: PolicySettings,
        skills: Sequence[tuple[str, str]],
        *,
        device: str = "cpu",
        precision: str = "auto",
    ) -> None:
        """`skills` has a (verb, argument) for each of the environment's actions."""
        super().__init__()
        if settings.head not in HEADS:
            raise unknown("policy.head", settings.head, HEADS)
        self.settings = settings
        self.skills = [(verb, argument) for verb, argument in skills]
        verbs = list(dict.fromkeys(verb for verb, _ in skills))
        membership = torch.tensor([[float(verb == its) for verb in verbs] for its, _ in skills])
        self.register_buffer("verbs_AV", membership, persistent=False)

        chosen = choose_device(device)
        dtype = choose_dtype(precision, chosen)
        self.vision = Vision(settings, dtype)
        self.skill_table = Skills(self.skills)
        arguments = [argument for _, argument in skills]
        self.lstm: nn.Module | None = None
        if settings.core == "lstm":
            from llarp.policy import lstm

            self.language = lstm.language_kind(settings.language)(settings, arguments, dtype)
            self.lstm = lstm.Lstm(self.language.width, settings.head_width)
        else:
            self.language = Language(settings, arguments, dtype)
        self.adapter = Adapter(settings, self.vision.shape, self.language.width, len(skills))
        self.head = HEADS[settings.head](settings, self.language.width, membership)

        # Plans and sight are about moving objects. They work through the grounded head's memory of the hand.
        guided = settings.head == "grounded" and settings.own_state and self.skill_table.move_objects
        self.sight: Sight | None = None
        if guided and self.vision.is_cut:
            self.sight = Sight(self.vision.shape[-1], int(self.skill_table.of(PICK).sum()))
        self.reader: Reader | None = None
        if guided and settings.reader:
            fast = choose_reading_dtype(precision, chosen)
            self.reader = Reader(
                settings.reader, self.skill_table, chosen, fast, settings.pretrained != "all"
            )
        self.history: list[dict[str, Any]] = []
        """One record for each run that has trained these weights. See docs/formats.md."""
        self.to(chosen)
        if self.lstm is None:
            fuse_projections(self.language.model)

    def forward(self, spans: Sequence[Span]) -> Decision:
        """The decision at every step of `spans`, in order."""
        if self.language.is_trained:
            # Gradients have to reach the weights through the instruction as well.
            read = self.language.read([span.trajectory.text for span in spans])
            spans = [
                span.with_instruction(instruction) for span, instruction in zip(spans, read, strict=True)
            ]
        return self.replay(spans)[0]

    def replay(self, spans: Sequence[Span]) -> tuple[Decision, list[Tensor]]:
        """Without gradients, also returns each layer's keys and values, up to the spans' ends."""
        tokens_NSD = self.adapter([step for span in spans for step in span.trajectory.steps[: span.stop]])
        wanted = [step >= span.start for span in spans for step in range(span.stop)]
        index, per_step = send(np.flatnonzero(wanted), tokens_NSD.device), tokens_NSD.shape[1]
        if self.lstm is not None:
            hidden_N1D = self.lstm(tokens_NSD.mean(dim=1), spans)[:, None]
            return self.decide(hidden_N1D, tokens_NSD.index_select(0, index), spans), []
        hidden_ND, written = transformer.extend(
            self.language.model,
            tokens_NSD.flatten(0, 1),
            [span.stop * per_step for span in spans],
            [span.trajectory.instruction.past_TL2HE for span in spans],
            self.language.checkpoint_activations,
            wanted=(index + 1) * per_step - 1,
        )
        return self.decide(hidden_ND[:, None], tokens_NSD.index_select(0, index), spans), written

    def tokens_to_replay(self, span: Span) -> int:
        instruction = len(span.trajectory.instruction.hidden_TD) if self.language.is_trained else 0
        return instruction + span.stop * self.settings.tokens_per_frame

    def decide(self, hidden_NSD: Tensor, tokens_NSD: Tensor, spans: Sequence[Span]) -> Decision:
        decision: Decision = self.head(hidden_NSD[:, -1], tokens_NSD.mean(dim=1), spans)
        return decision

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def deciding_parameters(self) -> list[nn.Parameter]:
        """The trained weights that reward shapes: all but the sight's, which come last."""
        return [w for name, w in self.trained_parameters().items() if not name.startswith("sight.")]

    @torch.no_grad()
    def load_trained(self, weights: Mapping[str, Tensor], source: str | Path) -> None:
        parameters = self.trained_parameters()
        if {n: w.shape for n, w in weights.items()} != {n: p.shape for n, p in parameters.items()}:
            raise InputError(f"the weights in {source} do not fit the policy's settings and backbones.")
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])

    def save_pretrained(self, path: str | Path) -> None:
        """Write the trained weights and the backbones' names into the folder `path`."""
        folder = user_path(path)
        storage.make_folder(folder)
        weights = {name: weight.detach() for name, weight in self.trained_parameters().items()}
        storage.write_atomically(folder / "model.safetensors", safetensors.torch.save(weights))
        settings = dataclasses.asdict(self.settings)
        # A backbone in a local folder must be found from any working directory.
        for key in ("language", "reader", "vision", "vision_file"):
            if settings[key] and os.path.exists(split_stage(settings[key])[0]):
                settings[key] = os.path.abspath(settings[key])
        config = {
            "format_version": saved_policy.FORMAT_VERSION,
            "settings": settings,
            "skills": self.skills,
            "history": self.history,
        }
        storage.write_atomically(folder / "config.json", json.dumps(config, indent=1))

    @classmethod
    def from_pretrained(cls, path: str | Path, *, device: str = "cpu", precision: str = "auto") -> "Policy":
        """Load a folder that `save_pretrained` wrote, or the policy of a run's folder."""
        saved = saved_policy.read(path)
        policy = cls(
            schema.build(PolicySettings, saved.settings), saved.skills, device=device, precision=precision
        )
        policy.load_saved(saved)
        return policy

    def load_saved(self, saved: saved_policy.SavedPolicy) -> None:
        try:
            weights = safetensors.torch.load_file(saved.weights)
        except SafetensorError as error:
            raise InputError(f"the policy in {saved.weights.parent} is damaged: {error!r}.") from error
        self.load_trained(weights, saved.weights)
        self.history = list(saved.history)
