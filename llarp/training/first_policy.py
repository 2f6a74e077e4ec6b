"""The policy that a run begins or resumes with."""

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from llarp.common.interface import Interface, Skill
from llarp.common.ranks import Ranks
from llarp.config.settings import TrainSettings
from llarp.envs.protocol import Env, interface_of
from llarp.models.identity import Identity, check_same, hub_revisions
from llarp.policy.policy import Policy
from llarp.storage import saved_policy, upgrade
from llarp.storage.checkpoint_format import Checkpoint, decode, encode
from llarp.training import footprint
from llarp_base.errors import InputError

_FOR_ANY_ACTIONS = "language.", "vision.", "adapter.", "lstm.", "gain_D"


def backbones(
    settings: TrainSettings, digests: Mapping[str, str], checkpoint: Checkpoint | None, ranks: Ranks
) -> Identity:
    """All ranks load the same commits: those of the checkpoint, of `run.start_from`, or else the newest."""

    def commits() -> bytes:
        recorded = {}
        if checkpoint:
            recorded = checkpoint.state.get("policy", {}).get("revisions", {})
        elif settings.run.start_from:
            recorded = saved_policy.read(settings.run.start_from).revisions
        found = Identity(local, hub_revisions(settings.policy, recorded))
        check_same(settings.policy, found, Identity(local, recorded))
        return json.dumps(found.revisions).encode()

    local = {key: digest for key, digest in digests.items() if key.startswith("policy.")}
    return Identity(local, json.loads(ranks.on_first(commits)))


def untrained(
    settings: TrainSettings,
    env: Env,
    earlier: str | Path | None,
    ranks: Ranks,
    backbones: Identity,
    resumes: bool = False,
) -> Policy:
    """Its weights follow from `run.seed`. `earlier` is a saved policy whose weights it is going to get."""
    interface = _interface(env, earlier if resumes else None, ranks)
    with ranks.together():
        footprint.check_weights(settings, backbones, ranks.size)
    torch.manual_seed(settings.run.seed)
    policy = Policy(
        settings.policy,
        _skills(env, earlier, ranks),
        interface=interface,
        device=settings.device,
        precision=settings.precision,
        shard_over=ranks if settings.shard else None,
        backbones=backbones,
    )
    policy.translation = {task: its.as_json() for task, its in env.metadata.get("translation", {}).items()}
    with ranks.together():
        footprint.check_rollout(settings, policy.vision, interface.cameras)
    if not resumes:
        _check_choices_can_change(policy)
    return policy


def _check_choices_can_change(policy: Policy) -> None:
    """The words decoder has no actor of its own. The gain only scales what other parts give."""
    has_only_a_critic = all(
        name.startswith(("head.critic.", "gain_D")) for name in policy.trained_parameters()
    )
    if policy.settings.head == "words" and has_only_a_critic:
        raise InputError(
            "policy.head=words chooses by the language model alone, and here nothing that changes its choice "
            "is trained. Set policy.lora_rank=8"
        )


@torch.no_grad()
def take_first_weights(
    policy: Policy, start_from: str | None, ranks: Ranks, console: Console
) -> list[dict[str, Any]]:
    """Returns their history. Everyone takes rank 0's, since a seed gives unlike processors other weights."""

    def load() -> None:
        if start_from:
            saved = saved_policy.read(start_from)
            if (saved.skills, saved.interface) != (policy.skills, policy.interface):
                saved = _fitted(saved, policy, console)
            policy.load_saved(saved)

    ranks.on_first(load)
    share_first_weights(policy, ranks)
    # These may have any shape and type, so they travel as a file would.
    statistics = ranks.on_first(lambda: encode(Checkpoint({}, policy.statistics())))
    policy.load_trained(policy.trained_parameters() | decode(statistics).tensors, "rank 0")
    return policy.history


@torch.no_grad()
def share_first_weights(policy: Policy, ranks: Ranks) -> None:
    """Every rank takes those of rank 0."""
    if ranks.size > 1:
        for weight in policy.trained_parameters().values():
            ranks.all_reduce(weight.zero_() if ranks.rank else weight)


def _fitted(saved: saved_policy.SavedPolicy, policy: Policy, console: Console) -> saved_policy.SavedPolicy:
    """For another task. A weight that belongs to an action means nothing there, even if its shape fits."""
    old = saved.weights()
    new = policy.saved_tensors()
    has_same_actions = (saved.skills, saved.interface.of_actions) == (
        policy.skills,
        policy.interface.of_actions,
    )
    for_any = (
        *_FOR_ANY_ACTIONS,
        *(f"{name}." for name, x in policy.extensions.items() if not x.depends_on_actions),
    )
    kept = {
        name: old[name]
        for name, weight in new.items()
        if name in old and old[name].shape == weight.shape
        if has_same_actions or name.startswith(for_any)
    }
    anew = dict.fromkeys(re.sub(r"^((step_\w+\.)?\w+).*", r"\1", name) for name in new if name not in kept)
    if not kept:
        raise InputError(f"nothing of the policy in {saved.source} fits this task. Leave out run.start_from.")
    console.print(
        f"This task has other actions or observations. These parts start anew: {', '.join(anew) or 'none'}."
    )
    return saved._replace(
        weights=lambda: {name: weight.detach() for name, weight in new.items()} | kept, scores=None
    )


def _interface(env: Env, resumed: str | Path | None, ranks: Ranks) -> Interface:
    """A run of an earlier release goes on without what it was never shown."""

    def read() -> bytes:
        interface = interface_of(env)
        with suppress(InputError):
            if resumed and saved_policy.read(resumed).interface == upgrade.narrowed(interface):
                interface = upgrade.narrowed(interface)
        return json.dumps(dataclasses.asdict(interface)).encode()

    return Interface.of(json.loads(ranks.on_first(read)))


def _skills(env: Env, earlier: str | Path | None, ranks: Ranks) -> list[Skill]:
    """The environment's, under the names that an `earlier` policy has for them."""

    def read() -> bytes:
        offered = env.metadata["skills"]
        with suppress(InputError):
            saved = saved_policy.read(earlier).skills if earlier else offered
            if upgrade.has_skills(saved, env):
                return json.dumps(saved).encode()
        return json.dumps(offered).encode()

    return [(verb, argument) for verb, argument in json.loads(ranks.on_first(read))]
