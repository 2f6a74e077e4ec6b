"""Plays a policy in a batch of episodes, with one cached decoding step per environment step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llarp.devices import start_fetching
from llarp.policy.heads import Decision
from llarp.policy.language import SHARPNESS, Instruction
from llarp.policy.memory import PICK, Floats, Memory
from llarp.policy.policy import Policy
from llarp.policy.trajectory import Span, Trajectory
from llarp.policy.transformer import DecodingCache
from llarp.policy.vision import Frame

_USUAL_INSTRUCTION, _USUAL_EPISODE = 60, 34


class Actor:
    """Owns the episode of each of `rows` environments, and their keys and values."""

    def __init__(self, policy: Policy, rows: int, *, compile: bool = False) -> None:
        self.policy = policy
        self.trajectories: dict[int, Trajectory] = {}
        # Compiled decoding starts with room for a whole episode, since growing would compile it again.
        length = _USUAL_INSTRUCTION + _USUAL_EPISODE * policy.settings.tokens_per_frame if compile else 1
        self._cache = (
            DecodingCache(policy.language.model, rows, compile, length) if policy.lstm is None else None
        )

    @torch.no_grad()
    def observe(self, observation: Mapping[str, Any], previous_skills: Mapping[int, int | None]) -> Decision:
        """Take in a vector environment's observation, and decide for the rows of `previous_skills`.

        Each row gives the skill that led here, or None if this is the start of an episode.
        """
        rows = list(previous_skills)
        starting = [row for row in rows if previous_skills[row] is None]
        texts = [observation["instruction"][row] for row in starting]
        self._begin(starting, texts, self.policy.language.instructions(texts))
        self._append(self.policy.vision.encode(observation["image"][rows]), observation, previous_skills)

        spans = self._latest(rows)
        if self._cache is None:
            return self.policy.replay(spans)[0]
        for row in starting:
            self._cache.restart(row, self.trajectories[row].instruction.past_TL2HE)
        tokens = self.policy.adapter([span.steps[0] for span in spans])
        return self.policy.decide(self._cache.decode(rows, tokens), tokens, spans)

    @torch.no_grad()
    def reconsider(self, rows: Sequence[int]) -> Decision:
        """Decide the latest step again. Call it when the weights change, which outdates the cache."""
        if self.policy.language.is_trained:
            read = self.policy.language.read([self.trajectories[row].text for row in rows])
            for row, instruction in zip(rows, read, strict=True):
                self.trajectories[row].instruction = instruction
        spans = self._latest(rows)
        decision, written = self.policy.replay(spans)
        if self._cache is None:
            return decision
        entries = torch.stack(written, dim=1)
        parts = entries.split([span.stop * self.policy.settings.tokens_per_frame for span in spans])
        for row, span, part in zip(rows, spans, parts, strict=True):
            self._cache.restart(row, torch.cat([span.trajectory.instruction.past_TL2HE, part]))
        return decision

    @torch.no_grad()
    def restore(self, row: int, record: Mapping[str, Any], features: Tensor) -> None:
        """Take up a `Trajectory.snapshot`. Call `reconsider` before going on."""
        (instruction,) = self.policy.language.reread([(record["text"], record["batch"])])
        self._start_trajectories(
            [row], [record["text"]], [instruction], np.array([record["named"]], np.float32)
        )
        features = features.to(self.policy.verbs_AV.device)
        for (digest, holding, previous, chances), its in zip(record["steps"], features, strict=True):
            self.trajectories[row].append(
                Frame(digest, its.clone()), holding, previous, np.array(chances, np.float32)
            )

    def _begin(self, rows: Sequence[int], texts: Sequence[str], instructions: Sequence[Instruction]) -> None:
        named_BA = np.zeros((len(texts), len(self.policy.skills)), np.float32)
        # The flat head has no use for them, and fetching makes the host wait for a GPU.
        if texts and self.policy.settings.head == "grounded":
            likeness_BA = torch.stack([instruction.likeness_TA.amax(dim=0) for instruction in instructions])
            named_BA = np.exp(SHARPNESS * (start_fetching(likeness_BA)().numpy() - 1))
        self._start_trajectories(rows, texts, instructions, named_BA)

    def _start_trajectories(
        self, rows: Sequence[int], texts: Sequence[str], instructions: Sequence[Instruction], named_BA: Floats
    ) -> None:
        reader, skills = self.policy.reader, self.policy.skill_table
        plans = reader.plans(texts) if reader else [None] * len(texts)
        for row, text, instruction, plan, named in zip(
            rows, texts, instructions, plans, named_BA, strict=True
        ):
            self.trajectories[row] = Trajectory(text, instruction, Memory(skills, plan, named))

    def _append(
        self,
        frames: Sequence[Frame],
        observation: Mapping[str, Any],
        previous_skills: Mapping[int, int | None],
    ) -> None:
        chances_NA = np.ones((len(frames), len(self.policy.skills)), np.float32)
        if self.policy.sight is not None:
            judged = self.policy.sight(torch.stack([frame.features for frame in frames]))
            chances_NA[:, self.policy.skill_table.of(PICK)] = start_fetching(judged)().numpy()
        for (row, previous), frame, chances in zip(previous_skills.items(), frames, chances_NA, strict=True):
            self.trajectories[row].append(frame, bool(observation["holding"][row]), previous or 0, chances)

    def _latest(self, rows: Sequence[int]) -> list[Span]:
        trajectories = (self.trajectories[row] for row in rows)
        return [Span(t, len(t.steps) - 1, len(t.steps)) for t in trajectories]
