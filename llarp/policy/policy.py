"""A policy as users hold it: the model of `model.py`, built from settings, and saved and loaded."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from llarp.common.interface import Interface, Skill
from llarp.common.ranks import Ranks
from llarp.config import schema
from llarp.config.installed import PolicySettings
from llarp.models.encoders import split_stage
from llarp.models.identity import Identity, check_same, identify
from llarp.models.settings import OWN
from llarp.policy.backbones import describe
from llarp.policy.model import LLaRP
from llarp.policy.player import Player
from llarp.policy.spans import Trajectory
from llarp.storage import saved_policy, sharing
from llarp_base.errors import InputError

_CACHED_TOKENS_AS_ONE = 3
"""In a layer of width D, two copies of a key and a value take 4 D at most, and a token's activations 15 D."""


class Policy(LLaRP):
    """`act` plays one episode at a time, and an `Actor` plays many."""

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
        described = describe(
            settings, skills, interface or Interface(), device, precision, shard_over, backbones
        )
        self._tokens_as_given = settings.tokens_per_frame
        """With a VLM's own tower, `settings` has as many as that gives."""
        self.digests = described.backbones.digests
        """Of its local backbones, as they were when it was built."""
        self.revisions = described.backbones.revisions
        """The commits of those from the Hub."""
        self.history: list[dict[str, Any]] = []
        """One record for each run that has trained these weights. See docs/formats.md."""
        self.name_or_path: str | None = None
        """The folder that it was trained in or loaded from."""
        self.scores: dict[str, Any] | None = None
        """Those that its run gave these very weights, for the model card."""
        self.env_statistics: dict[str, Any] = {}
        """Those of its environment's wrappers, such as `NormalizeObservation`, as training left them."""
        self.translation: dict[str, Any] = {}
        """By task, what its environment observes and takes, as JSON values. The benchmark needs none."""
        self._player: Player | None = None
        # Last, so that an extension cannot take the name of one of those.
        super().__init__(described)
        if described.language_identity:
            self.language.keep_on_disk(described.language_identity)
        self.to(self.language.device)

    def reset(self, seed: int | None = None, *, task: str | None = None) -> None:
        """Start an episode. Under the seed of the environment's `reset`, it plays as `llarp eval` does.

        A policy that has learned several environments needs the id of one, as `task`. It keeps that.
        """
        self._player_of(task).reset(seed)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, *, greedy: bool = False) -> Any:
        """From what the environment gives to what its `step` takes. `info` is for a mask or texts."""
        return self._player_of(None).act(observation, info, greedy)

    def wrap(self, env: Any, *, task: str | None = None) -> Any:
        """`env` as in evaluations: its normalisers stay where training left them, and MiniGrid is drawn."""
        return self._player_of(task).wrap(env, self.env_statistics)

    def _player_of(self, task: str | None) -> Player:
        if self._player is None or task not in (None, self._player.task):
            was_in_an_env = any(run.get("env") for run in self.history[-1:])
            self._player = Player(self, task, self.translation, self.env_statistics, was_in_an_env)
        return self._player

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
        settings = dataclasses.asdict(self.settings)
        settings["tokens_per_frame"] = self._tokens_as_given
        # A backbone in a local folder must be found from any working directory.
        for key in self.settings.backbones():
            if settings[key] not in (None, OWN) and os.path.exists(split_stage(settings[key])[0]):
                settings[key] = os.path.abspath(settings[key])
        return {
            "format_version": saved_policy.FORMAT_VERSION,
            "settings": settings,
            "skills": self.skills,
            "interface": dataclasses.asdict(self.interface),
            "env_statistics": self.env_statistics,
            "translation": self.translation,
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
        policy.translation = saved.translation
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
