"""From an observation to a new step of each episode that is being played: its columns, and its words."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llarp.common.devices import to_device
from llarp.envs.protocol import Action
from llarp.models.attention import Integers
from llarp.models.frame_encoder import FrameEncoder
from llarp.policy.layout import Line
from llarp.policy.model import LLaRP
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import FORBIDDEN, MORE_FEATURES, PREVIOUS_ACTION, TEXT_SUMMARY, VECTOR, StepStore


def start_features(
    vision: FrameEncoder,
    store: StepStore,
    playing: Mapping[int, Trajectory],
    frames: Any,
    previous_skills: Mapping[int, Action | None],
    frame_since: Integers | None,
) -> Callable[[], Tensor]:
    """The function returned gives the first camera's. Those of a frame that an episode has had are reused."""
    rows = list(previous_skills)
    slots = [-1] * len(rows)
    # An encoder that learns gives the same frame other features.
    repeats = () if frame_since is None or vision.is_tuned else frame_since[rows].tolist()
    for index, since in enumerate(repeats):
        if previous_skills[rows[index]] is not None:
            trajectory = playing[rows[index]]
            if 0 <= (step := since - trajectory.forgotten) < len(trajectory.slots):
                slots[index] = trajectory.slots[step]
    slot_N = np.array(slots)
    if len(new := np.flatnonzero(slot_N < 0)) == len(rows):
        return vision.start_encoding(frames, rows)
    stored = store.columns["features"]
    features = stored.index_select(0, to_device(slot_N.clip(0), stored.device))
    if not len(new):
        return lambda: features
    encoded = vision.start_encoding(frames, np.array(rows)[new].tolist())
    return lambda: features.index_copy_(0, to_device(new, stored.device), encoded())


def append_steps(
    policy: LLaRP,
    store: StepStore,
    playing: Mapping[int, Trajectory],
    features: Tensor,
    observation: Mapping[str, Any],
    previous_skills: Mapping[int, Action | None],
) -> Spans:
    """Add a step to the trajectory of each row of `previous_skills`, and return those steps."""
    rows = list(previous_skills)
    device = features.device
    holding_N = np.array([observation["holding"][row] for row in rows], bool)
    has_skills = policy.interface.has_skills
    numbers = [-1 if skill is None else skill if has_skills else 0 for skill in previous_skills.values()]
    previous_N = np.array(numbers, np.int64)
    trajectories = [playing[row] for row in rows]
    for trajectory, slot in zip(trajectories, store.claim(len(rows)), strict=True):
        trajectory.slots.append(slot)
    for trajectory, holding, skill in zip(trajectories, holding_N.tolist(), previous_N.tolist(), strict=True):
        trajectory.last_skill = skill
        trajectory.holding = holding
    if not policy.layout.is_plain:
        for trajectory, row in zip(trajectories, rows, strict=True):
            trajectory.lines.append(_line(policy, observation, row))
            note_unnamed(policy, trajectory)
    spans = Spans.latest(trajectories)
    spans.steps.write(
        {
            "features": features,
            "previous_skill": to_device(previous_N, device),
            "holding": to_device(holding_N, device),
        }
    )
    spans.steps.write(_further_columns(policy, observation, previous_skills))
    if "action_mask" in observation or spans.steps.has(FORBIDDEN):
        masks = observation.get("action_mask")
        allowed_NA = np.ones((len(rows), len(policy.skills))) if masks is None else masks[rows]
        spans.steps.write({FORBIDDEN: to_device(allowed_NA == 0, device)})
    for extension in policy.extensions.values():
        spans.steps.write(extension.observe(spans))
    return spans


def note_unnamed(policy: LLaRP, trajectory: Trajectory) -> None:
    """For its latest line, if the decoder copies from the instruction."""
    if policy.layout.spells and policy.settings.words.copy_bonus is not None:
        line = trajectory.lines[-1]
        line.unnamed_A = policy.layout.unnamed(line, trajectory.text)


def _line(policy: LLaRP, observation: Mapping[str, Any], row: int) -> Line:
    offered: Sequence[str | None] | None = None
    if policy.interface.offers_texts:
        # At an episode's end there may be none.
        offered = list(observation["offered"][row]) or [""]
    elif policy.layout.spells and "action_mask" in observation:
        pairs = zip(policy.layout.names, observation["action_mask"][row], strict=True)
        offered = [name if is_allowed else None for name, is_allowed in pairs]
    return policy.layout.line(observation["text"][row] if policy.interface.has_text else "", offered)


def _further_columns(
    policy: LLaRP, observation: Mapping[str, Any], previous_skills: Mapping[int, Action | None]
) -> dict[str, Tensor]:
    """What only some environments and encoders have."""
    interface = policy.interface
    device = policy.device
    rows = list(previous_skills)
    columns = {}
    others = [observation["more_images"][:, camera] for camera in range(interface.cameras - 1)]
    if others:
        columns[MORE_FEATURES] = torch.stack([policy.vision.encode(f, rows) for f in others], dim=1)
    if policy.vision.is_tuned:
        by_camera = [frames[rows] for frames in (observation["image"], *others)]
        columns["frames"] = to_device(np.stack(by_camera, axis=1), device)
    if interface.vector:
        columns[VECTOR] = to_device(observation["vector"][rows].astype(np.float32), device)
    if width := interface.action_width:
        actions = [[0] * width if action is None else action for action in previous_skills.values()]
        columns[PREVIOUS_ACTION] = to_device(np.array(actions, np.float32), device)
    if interface.has_text and not policy.layout.shows_text:
        read = policy.language.instructions([observation["text"][row] or "." for row in rows])
        columns[TEXT_SUMMARY] = torch.stack([text.pooled_D for text in read])
    return columns
