"""Generalised advantage estimation and the clipped PPO update, over the steps of all ranks.

On demonstrations, their negative log-likelihood takes the clipped objective's place.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from language_rearrangement.errors import RunError
from llarp.devices import send
from llarp.policy.policy import Policy
from llarp.ranks import Ranks
from llarp.settings import PPOSettings
from llarp.training.rollout import Segment

Floats = NDArray[np.float64]


class Example(NamedTuple):
    segment: Segment
    advantages: Floats
    returns: Floats


class Losses(NamedTuple):
    """One value per step of the loss, of its terms, and of diagnostics."""

    loss: Tensor
    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    verb_entropy: Tensor
    kl: Tensor
    clip_fraction: Tensor


def make_optimiser(policy: Policy, settings: PPOSettings) -> torch.optim.Optimizer:
    """Its second group, if there is one, is for `llarp.training.looking`."""
    groups: list[dict[str, Any]] = [{"params": policy.deciding_parameters()}]
    if policy.sight is not None:
        groups.append({"params": list(policy.sight.parameters())})
    return torch.optim.AdamW(
        groups, settings.learning_rate, eps=1e-5, weight_decay=settings.weight_decay, fused=True
    )


def update(
    policy: Policy,
    optimiser: torch.optim.Optimizer,
    segments: Sequence[Segment],
    settings: PPOSettings,
    rng: np.random.Generator,
    ranks: Ranks,
) -> dict[str, float]:
    """Learn from one rollout. Returns the means of `Losses`, and the critic's explained variance."""
    pool = examples(segments, settings, ranks)
    weights = policy.deciding_parameters()
    totals, steps = np.zeros(len(Losses._fields)), 0
    for _ in range(settings.epochs):
        for batch in minibatches(pool, settings.minibatches, rng):
            sums, count = set_gradients(policy, batch, settings, ranks)
            if count:
                torch.nn.utils.clip_grad_norm_(weights, settings.max_gradient_norm)
                optimiser.step()
                totals, steps = totals + sums, steps + count

    _, spread = _moments([example.returns for example in pool], ranks)
    _, unexplained = _moments([example.returns - example.segment.values for example in pool], ranks)
    means = dict(zip(Losses._fields, (totals / steps).tolist(), strict=True))
    return means | {"explained_variance": 1 - unexplained / (spread + 1e-8)}


def advantages(segment: Segment, settings: PPOSettings) -> Floats:
    values = np.array([*segment.values, segment.next_value])
    surprises = settings.reward_scale * np.array(segment.rewards) + settings.gamma * values[1:] - values[:-1]
    decay = (settings.gamma * settings.gae_lambda) ** np.arange(len(surprises))
    return np.convolve(surprises[::-1], decay)[: len(surprises)][::-1]


def examples(segments: Sequence[Segment], settings: PPOSettings, ranks: Ranks) -> list[Example]:
    estimates = [advantages(segment, settings) for segment in segments]
    mean, variance = _moments(estimates, ranks) if settings.normalise_advantages else (0.0, 1.0)
    return [
        Example(segment, (estimate - mean) / (variance**0.5 + 1e-8), estimate + segment.values)
        for segment, estimate in zip(segments, estimates, strict=True)
    ]


def minibatches(pool: Sequence[Example], count: int, rng: np.random.Generator) -> list[list[Example]]:
    """Deal every segment, whole and once, into `count` batches of about equal steps. Some may be empty."""
    total, dealt = sum(len(example.returns) for example in pool), 0
    batches: list[list[Example]] = [[] for _ in range(count)]
    for index in rng.permutation(len(pool)):
        batches[dealt * count // total].append(pool[index])
        dealt += len(pool[index].returns)
    return batches


def set_gradients(
    policy: Policy, batch: Sequence[Example], settings: PPOSettings, ranks: Ranks
) -> tuple[Floats, int]:
    """Give each trained weight the gradient of the mean loss over all ranks' steps.

    Returns the sums of `Losses` over those steps, and their number.
    """
    weights = policy.deciding_parameters()
    sizes = [weight.numel() for weight in weights]
    # The gradients and the tallies are views of one buffer, so that a single exchange adds up all of them.
    buffer = torch.zeros(sum(sizes) + len(Losses._fields) + 1, device=weights[0].device)
    gradients, tallies = buffer[: sum(sizes)], buffer[sum(sizes) :]
    for weight, gradient in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = gradient.view_as(weight)
    for part in _micro_batches(policy, batch, settings.micro_batch_tokens):
        terms = losses(policy, part, settings)
        terms.loss.sum().backward()
        tallies[:-1] += torch.stack(terms).detach().sum(dim=1)
        tallies[-1] += len(terms.loss)
    ranks.add_up(buffer)

    *sums, count, norm = torch.cat([tallies, gradients.norm()[None]]).tolist()
    if not np.isfinite([sums[0], norm]).all():
        raise RunError(
            "the loss or its gradient is not finite, so training stopped before applying it. The last "
            "checkpoint is intact; resume from it with a lower ppo.learning_rate."
        )
    gradients /= max(count, 1)
    return np.array(sums), int(count)


def losses(policy: Policy, batch: Sequence[Example], settings: PPOSettings) -> Losses:
    log_probabilities_NA, values = policy([example.segment.span for example in batch])
    columns = [
        np.array([segment.skills, segment.log_probabilities, segment.values, *estimates])
        for segment, *estimates in batch
    ]
    skills, before, old_values, advantage, returns = send(
        np.concatenate(columns, axis=1, dtype=np.float32), values.device
    )
    log_ratio = log_probabilities_NA.gather(1, skills.long()[:, None])[:, 0] - before
    ratio = log_ratio.exp()

    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    policy_loss = -torch.minimum(ratio * advantage, clipped * advantage)
    if batch[0].segment.demonstrated:
        policy_loss = -(log_ratio + before)
    if settings.value_clip is not None:
        # As in habitat-baselines, a value that has moved too far gets no gradient, in either direction.
        values = values.clamp(old_values - settings.value_clip, old_values + settings.value_clip)
    value_loss = 0.5 * (values - returns).square()
    probabilities_NA = log_probabilities_NA.exp()
    entropy = -(probabilities_NA * log_probabilities_NA).sum(dim=1)
    verb_entropy = torch.special.entr((probabilities_NA @ policy.verbs_AV).clamp_min(1e-12)).sum(dim=1)
    bonus = settings.entropy_weight * entropy + settings.verb_entropy_weight * verb_entropy
    loss = policy_loss + settings.value_weight * value_loss - bonus
    return Losses(
        loss,
        policy_loss,
        value_loss,
        entropy,
        verb_entropy,
        ratio - 1 - log_ratio,
        (ratio != clipped).float(),
    )


def _micro_batches(policy: Policy, batch: Sequence[Example], most_tokens: int) -> Iterator[list[Example]]:
    """Runs of whole segments within `most_tokens`. A longer segment goes alone."""
    part: list[Example] = []
    tokens = 0
    for example in batch:
        needed = policy.tokens_to_replay(example.segment.span)
        if part and tokens + needed > most_tokens:
            yield part
            part, tokens = [], 0
        part.append(example)
        tokens += needed
    if part:
        yield part


def _moments(parts: Sequence[Floats], ranks: Ranks) -> tuple[float, float]:
    """The mean and variance over all ranks."""
    values = np.concatenate([np.empty(0), *parts])
    count, total, squares = np.sum(
        ranks.gather([len(values), values.sum(), values @ values]), axis=0
    ).tolist()
    return total / count, max(squares / count - (total / count) ** 2, 0.0)
