"""Grounds the world model on real rollouts, and has it imagine rollouts for new goals."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from language_rearrangement import Episode
from language_rearrangement.worlds.builtin.world import start_task
from llarp.common.devices import to_device
from llarp.methods.kalm.rollouts import Rollout
from llarp.methods.kalm.settings import GroundingSettings
from llarp.methods.kalm.world_model import TASKS, Item, WorldModel
from llarp.models.attention import KVCache
from llarp_base.errors import RunError

_WARM_UP = 20
_LOG_EVERY = 25
_ROWS = 64


def ground(
    model: WorldModel,
    rollouts: Sequence[Rollout],
    settings: GroundingSettings,
    rng: random.Random,
    in_bf16: bool,
    log: Callable[[Mapping[str, float]], None],
) -> None:
    # A rollout takes the tasks in turn, so that each has an equal share of every epoch.
    order = [
        (n, TASKS[(n + epoch) % len(TASKS)])
        for epoch in range(settings.epochs)
        for n in rng.sample(range(len(rollouts)), len(rollouts))
    ]
    batches = [order[start : start + settings.batch] for start in range(0, len(order), settings.batch)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    pretrained = set(model.whole.parameters())
    head_rate = settings.learning_rate if settings.head_rate is None else settings.head_rate
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight in pretrained]},
        {"params": [weight for weight in weights if weight not in pretrained], "lr": head_rate},
    ]
    optimiser = torch.optim.AdamW(groups, settings.learning_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda n: min((n + 1) / _WARM_UP, 1 - n / len(batches))
    )
    for update, batch in enumerate(batches):
        posed = [model.posed(task, rollouts[n], rng.randrange(len(rollouts[n].skills))) for n, task in batch]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=in_bf16):
            losses = model.losses(posed)
        if not losses["total"].isfinite():
            raise RunError(
                "the grounding loss is not finite. Lower grounding.learning_rate, in another run.dir."
            )
        optimiser.zero_grad()
        torch.autograd.backward(losses["total"])
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        if update % _LOG_EVERY == 0:
            log({"update": update} | {f"grounding/{kind}_loss": loss.item() for kind, loss in losses.items()})


def imagine(model: WorldModel, episodes: Sequence[Episode], most_steps: int) -> list[Rollout]:
    """From each real first state, the likeliest skills and states, until the goal checker fires."""
    batches = (episodes[start : start + _ROWS] for start in range(0, len(episodes), _ROWS))
    return [rollout for batch in batches for rollout in _imagine(model, batch, most_steps)]


@torch.no_grad()
def is_consistent(model: WorldModel, rollout: Rollout) -> bool:
    """Whether the model, asked about each step alone and about the end alone, foresees the same states."""
    questions = [model.posed("dynamics", rollout, step) for step in range(len(rollout.skills))]
    questions.append(model.posed("consequence", rollout, 0))
    lengths = [len(items) - 1 for items in questions]
    hidden_ND = model.backbone.forward(
        model.embed([item for items in questions for item in items[:-1]]),
        lengths,
        wanted=to_device(np.cumsum(lengths) - 1, model.device),
    )
    answers = model.state_logits(hidden_ND, [*rollout.states[:-1], rollout.states[0]]).argmax(dim=-1)
    return list(map(tuple, answers.tolist())) == [items[-1].value for items in questions]


@torch.no_grad()
def _imagine(model: WorldModel, episodes: Sequence[Episode], most_steps: int) -> list[Rollout]:
    tasks = list(map(start_task, episodes))
    rollouts = list(map(Rollout.at_start_of, tasks))
    openings = [model.opening(rollout)[:-1] for rollout in rollouts]
    backbone = model.backbone
    lengths = [len(opening) for opening in openings]
    cache = KVCache(len(tasks), room=max(lengths) + 2 * most_steps)
    backbone.extend(
        cache, range(len(tasks)), model.embed([item for its in openings for item in its]), lengths
    )

    for _ in range(most_steps):
        if not (rows := [row for row, rollout in enumerate(rollouts) if not rollout.success]):
            break
        before = [rollouts[row].states[-1] for row in rows]
        hidden_RD = backbone.decode(
            cache, rows, model.embed([Item("state", state) for state in before])[:, None]
        )
        skills = model.skill_logits(hidden_RD, before).argmax(dim=-1).tolist()
        hidden_RD = backbone.decode(
            cache, rows, model.embed([Item("skill", skill) for skill in skills])[:, None]
        )
        states = model.state_logits(hidden_RD, before).argmax(dim=-1).tolist()
        for row, skill, state in zip(rows, skills, states, strict=True):
            rollouts[row].take(tasks[row], skill, tuple(state))
    return rollouts
