"""PPO: estimate advantages, then take clipped steps on minibatches, over the experience of all ranks.

    error_t     = reward_scale · reward_t + gamma · V_{t+1} - V_t        V is 0 after termination
    advantage_t = error_t + gamma · gae_lambda · advantage_{t+1}
    return_t    = advantage_t + V_t
    ratio_t     = π(skill_t) / π_old(skill_t)
    loss_t      = -min(ratio_t · advantage_t, clamp(ratio_t, 1 ± clip) · advantage_t)
                  - self_imitation_weight · max(advantage_t, 0) · log π(skill_t)
                  + value_weight · (V(step t) - return_t)² / 2
                  - entropy_weight · H(skills) - verb_entropy_weight · H(verbs)
                  + reference_weight · KL(π ‖ π without its LoRA)
                  + prior_weight · cross-entropy(prior, π), while it fades: see `prior.py`
                  - demonstration_weight · log π(skill), at a step of a demonstration

Their numbers are `ppo.*`. `value_loss=huber` makes the square linear past 1. An optimiser step minimises the
mean loss over a minibatch's steps.

Shapes: T time, B environments, N steps, A skills.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from llarp.common.devices import to_host
from llarp.common.ranks import Ranks
from llarp.policy.decoders.base import Decision
from llarp.policy.policy import Policy
from llarp.policy.spans import Spans
from llarp.rl.prior import Prior
from llarp.rl.rollout import Rollout, Segment
from llarp.rl.settings import PPOSettings
from llarp_base.errors import InputError, RunError


class PPO:
    """Another objective is a subclass, with its own `advantages`, `policy_loss` or `losses`."""

    group_size: int | None = None
    """With a number, each row of a rollout is one whole episode, and so many neighbours play the same one."""

    def __init__(self, policy: Policy, settings: PPOSettings, ranks: Ranks) -> None:
        if settings.reference_weight and policy.language.lora is None:
            raise InputError("ppo.reference_weight is for a policy with LoRA. Set policy.lora_rank too.")
        self.policy = policy
        self.settings = settings
        self.ranks = ranks
        self.annealing = 1.0
        """What is left of the entropy bonuses."""
        self.prior = Prior(policy) if settings.prior_weight else None
        self.prior_left = 1.0
        """What is left of its weight."""
        self.demonstrations: Rollout | None = None
        """Steps to imitate beside the next update's own."""

    @cached_property
    def _weights(self) -> list[torch.nn.Parameter]:
        """Finding them means walking through every frozen layer."""
        return self.policy.deciding_parameters()

    def update(
        self, rollout: Rollout, optimiser: torch.optim.Optimizer, rng: np.random.Generator
    ) -> dict[str, float]:
        """Learn from one rollout. Returns the mean of each loss term, and the critic's explained variance."""
        settings = self.settings
        weights = self._weights
        explained_variance = self.add_targets(rollout)
        sums: Counter[str] = Counter()
        steps = 0
        for _ in range(settings.epochs):
            own = minibatches(rollout.segments, settings.minibatches, rng)
            shown = self.demonstrations and minibatches(
                self.demonstrations.segments, settings.minibatches, rng
            )
            for number, minibatch in enumerate(own):
                own_sums, count = self.set_gradients(rollout, minibatch, shown[number] if shown else ())
                if count:
                    torch.nn.utils.clip_grad_norm_(weights, settings.max_gradient_norm)
                    optimiser.step()
                    sums.update(own_sums)
                    steps += count
        totals: Counter[str] = Counter()
        for theirs in self.ranks.gather(sums):
            totals.update(theirs)
        return {name: total / steps for name, total in totals.items()} | {
            "explained_variance": explained_variance
        }

    def add_targets(self, rollout: Rollout) -> float:
        """Give the rollout its columns `advantage` and `return`. Returns the critic's explained variance."""
        advantages_TB = self.advantages(rollout)
        acted_TB = rollout["acted"]
        rollout.columns["return"] = advantages_TB + rollout["value"]
        mean, variance = self._moments(advantages_TB, acted_TB)
        if self.settings.normalise_advantages:
            advantages_TB = (advantages_TB - mean) / (variance**0.5 + 1e-8)
        rollout.columns["advantage"] = advantages_TB
        return 1 - variance / (self._moments(rollout["return"], acted_TB)[1] + 1e-8)

    def advantages(self, rollout: Rollout) -> Tensor:
        """Generalised advantage estimation. Only termination is worth nothing afterwards."""
        settings = self.settings
        values_TB = rollout["value"]
        acted_TB = rollout["acted"]
        next_values_TB = values_TB.roll(-1, dims=0) * (1 - rollout["terminated"])
        td_errors_TB = settings.reward_scale * rollout["reward"] + settings.gamma * next_values_TB - values_TB
        advantages_TB = torch.zeros_like(values_TB)
        # A place lies empty between two episodes, so no advantage passes from one into the other.
        for time in reversed(range(rollout.length)):
            later_B = settings.gamma * settings.gae_lambda * advantages_TB[time + 1]
            advantages_TB[time] = acted_TB[time] * (td_errors_TB[time] + later_B)
        return advantages_TB

    def policy_loss(self, spans: Spans, log_probability_N: Tensor) -> Tensor:
        """The clipped surrogate and self-imitation, given what the policy now gives each step's skill."""
        clip = self.settings.clip
        advantage_N = spans.steps["advantage"]
        ratio_N = (log_probability_N - spans.steps["log_probability"]).exp()
        surrogate_N = torch.minimum(ratio_N * advantage_N, ratio_N.clamp(1 - clip, 1 + clip) * advantage_N)
        self_imitation_N = advantage_N.clamp_min(0) * log_probability_N
        return -surrogate_N - self.settings.self_imitation_weight * self_imitation_N

    def losses(self, spans: Spans, decision: Decision) -> dict[str, Tensor]:
        """Terms with a value for each step. `loss` is minimised, and all are logged."""
        settings = self.settings
        steps = spans.steps
        values_N = decision.values_N
        log_probability_N = decision.log_probability(steps["skill"])
        policy_loss = self.policy_loss(spans, log_probability_N)

        if settings.value_clip is not None:
            # As in habitat-baselines, a value that has moved too far gets no gradient, in either direction.
            values_N = values_N.clamp(
                steps["value"] - settings.value_clip, steps["value"] + settings.value_clip
            )
        if settings.value_loss == "huber":
            value_loss = huber_loss(values_N, steps["return"], reduction="none")
        else:
            value_loss = 0.5 * (values_N - steps["return"]).square()

        entropy = decision.entropy()
        verb_entropy = torch.zeros_like(entropy)
        if self.policy.interface.has_skills:
            by_verb_NV = self.policy.verbs.totals(decision.log_probabilities_NA.exp())
            verb_entropy = torch.special.entr(by_verb_NV.clamp_min(1e-12)).sum(dim=1)
        bonus = settings.entropy_weight * entropy + settings.verb_entropy_weight * verb_entropy

        log_ratio = log_probability_N - steps["log_probability"]
        return {
            "loss": policy_loss + settings.value_weight * value_loss - self.annealing * bonus,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "verb_entropy": verb_entropy,
            "kl": log_ratio.exp() - 1 - log_ratio,
            "clip_fraction": ((log_ratio.exp() - 1).abs() > settings.clip).float(),
        }

    def set_gradients(
        self, rollout: Rollout, minibatch: Sequence[Segment], demonstrated: Sequence[Segment] = ()
    ) -> tuple[Counter[str], int]:
        """Give each trained weight the gradient of the mean loss over all ranks' steps.

        Returns this rank's sum of each term, and the number of all ranks' steps.
        """
        weights = self._weights
        sizes = [weight.numel() for weight in weights]
        # The gradients, the loss and the count are views of one buffer, so one all-reduce serves them all.
        buffer = torch.zeros(sum(sizes) + 2, device=rollout.device)
        gradients = buffer[:-2]
        tallies = buffer[-2:]
        for weight, gradient in zip(weights, gradients.split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)
        sums: dict[str, Tensor] = {}
        for part in self._micro_batches(minibatch):
            terms = self._all_losses(rollout.spans(part))
            terms["loss"].sum().backward(inputs=weights)
            for name, term in terms.items():
                sums[name] = sums.get(name, 0) + term.detach().sum()
        for part in self._micro_batches(demonstrated):
            assert self.demonstrations is not None
            spans = self.demonstrations.spans(part)
            cloning = -self.policy(spans).log_probability(spans.steps["skill"]).sum()
            # Where every step has one skill to spell, there is nothing to learn.
            if cloning.requires_grad:
                (self.settings.demonstration_weight * cloning).backward(inputs=weights)
            sums["demonstration_loss"] = sums.get("demonstration_loss", 0) + cloning.detach()
        tallies[0] = sums.get("loss", 0)
        tallies[1] = sum(segment.length for segment in minibatch)
        self.ranks.all_reduce(buffer)

        loss, count, norm, *own = to_host(torch.stack([*tallies, gradients.norm(), *sums.values()]))
        if not np.isfinite([loss, norm]).all():
            raise RunError(
                "the loss or its gradient is not finite, so training stopped before applying it. The last "
                "checkpoint is intact; resume from it with a lower ppo.learning_rate."
            )
        gradients /= max(count, 1)
        return Counter(dict(zip(sums, own, strict=True))), int(count)

    def _all_losses(self, spans: Spans) -> dict[str, Tensor]:
        decision = self.policy(spans)
        terms = self.losses(spans, decision)
        if self.settings.reference_weight and (lora := self.policy.language.lora):
            with torch.no_grad(), lora.switched_off():
                reference = self.policy(spans)
            terms["reference_kl"] = decision.distribution.divergence(reference.distribution)
            terms["loss"] = terms["loss"] + self.settings.reference_weight * terms["reference_kl"]
        if self.prior and self.prior_left:
            terms["prior_loss"] = self.prior.loss(spans, decision)
            terms["loss"] = terms["loss"] + self.prior_left * self.settings.prior_weight * terms["prior_loss"]
        for extension in self.policy.extensions.values():
            for name, term in extension.losses(spans, decision).items():
                if name in terms or term.shape != decision.values_N.shape:
                    raise InputError(
                        f"the loss {name!r} needs a name of its own, and one value for each step."
                    )
                terms |= {name: term, "loss": terms["loss"] + term}
        return terms

    def _micro_batches(self, minibatch: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Runs of whole segments within `micro_batch_tokens`. A longer segment goes alone.

        Attention pads every row to the longest instruction and the longest episode, and the backward pass
        holds all of that. So the padding counts, and segments of like length go together.
        """
        part: list[Segment] = []
        longest_instruction = 0
        longest_episode = 0
        for segment in sorted(minibatch, key=lambda segment: segment.start + segment.length):
            instruction, episode = self.policy.tokens_to_replay(
                segment.trajectory, segment.start + segment.length
            )
            longest_instruction = max(longest_instruction, instruction)
            longest_episode = max(longest_episode, episode)
            padded = (len(part) + 1) * (longest_instruction + longest_episode)
            if part and padded > self.settings.micro_batch_tokens:
                yield part
                part = []
                longest_instruction = instruction
                longest_episode = episode
            part.append(segment)
        if part:
            yield part

    def _moments(self, values_TB: Tensor, acted_TB: Tensor) -> tuple[float, float]:
        """The mean and variance over all ranks' steps."""
        values_TB = values_TB.double() * acted_TB
        own = to_host(torch.stack([acted_TB.double().sum(), values_TB.sum(), values_TB.square().sum()]))
        count, total, squares = np.sum(self.ranks.gather(own), axis=0).tolist()
        return total / count, max(squares / count - (total / count) ** 2, 0.0)


def minibatches(segments: Sequence[Segment], count: int, rng: np.random.Generator) -> list[list[Segment]]:
    """Deal every segment, whole and once, into `count` batches of about equal steps. Some may be empty."""
    total = sum(segment.length for segment in segments)
    dealt = 0
    batches: list[list[Segment]] = [[] for _ in range(count)]
    for index in rng.permutation(len(segments)):
        batches[dealt * count // total].append(segments[index])
        dealt += segments[index].length
    return batches
