"""The hooks for additions to a policy. Ours use the same as a user's: see docs/extending.md.

Shapes: N steps, B instructions, A skills, S tokens of a step, F features of a skill, W of a step,
D model width.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from torch import Tensor, nn

from llarp.common.ranks import Ranks
from llarp.models.attention import KVCache
from llarp.policy.decoders.base import Decision
from llarp.policy.decoders.naming import Naming
from llarp.policy.description import PolicyDescription
from llarp.policy.language import Language
from llarp.policy.spans import Spans, Trajectory
from llarp.policy.steps import Steps

Optimise = Callable[[Tensor], None]


class Extension(nn.Module):
    """It observes steps, and learns beside the policy. Override what you need.

    Parameters and buffers are saved with the policy. Keep what is measured in buffers, which no optimiser
    touches. One with `persistent=False` is only in checkpoints.
    """

    learning_rate_scale: float | None = None
    """With a number, `after_update` trains its parameters at that multiple of the rate, and no loss does."""
    needs_patches = False
    """Whether the column `features` must have a frame's patches, even from an encoder that can pool."""
    needs_output_layer = False
    """Whether it calls `policy.language.logits`."""
    depends_on_actions = True
    """If not, `run.start_from` keeps its weights in an environment with other actions."""

    def __init__(self, policy: PolicyDescription | None = None) -> None:
        super().__init__()

    def prepare(self, instructions: Iterable[str], console: Console, start: float) -> None:
        """Called with the instructions that are to come. Each rank gets another `start`, from 0 to 1."""

    def describe(self, language: Language, embeddings_ND: Tensor, lengths: list[int]) -> dict[str, Tensor]:
        """A row for each token of some instructions. It is cached with them, as `Instruction.by_token`."""
        return {}

    def begin(self, trajectories: Sequence[Trajectory]) -> None:
        """Called as episodes start, to fill their `state`."""

    def observe(self, spans: Spans) -> dict[str, Tensor]:
        """New columns for the newest step of each episode, before it is decided. No gradient reaches them."""
        return {}

    def plan(self, trajectory: Trajectory) -> list[str] | None:
        """What it means to do in this episode, in words, for the report."""
        return None

    def remarks(self, spans: Spans, decision: Decision) -> list[dict[str, Any]]:
        """JSON values about each step that an evaluation has just decided, for its record."""
        return []

    def losses(self, spans: Spans, decision: Decision) -> dict[str, Tensor]:
        """Terms with a value for each of `spans.steps`. They are added to the loss, and logged by name."""
        return {}

    def after_update(
        self, spans: Spans, optimise: Optimise, rng: np.random.Generator, ranks: Ranks
    ) -> dict[str, float]:
        """Called with the whole rollout, and returns metrics.

        `optimise(loss)` takes a step on the sum of the ranks' losses, so all must call it equally often.
        """
        return {}


class Feature(Extension):
    """An extension that also feeds the model. `model.py` shows where each hook is called.

    They are called both to act and to learn, so they must go by a step's columns alone.
    """

    skill_features = 0
    """F of `by_skill`."""
    summary_width = 0
    """W of `summarise`."""
    premises: object = None
    """All that `prefill` depends on, as JSON values. With them, what it gives may be kept on the disk."""

    def prefill(self, cache: KVCache, hidden_BD: Tensor) -> dict[str, Tensor]:
        """Have the pretrained model read on after B prompts, which `cache` holds, with no gradient.

        A row for each instruction. It is cached with it, as `Instruction.read_on`.
        """
        return {}

    def before_adapter(self, encoded: Tensor) -> Tensor:
        """The first camera's encodings."""
        return encoded

    def after_adapter(self, tokens_NSD: Tensor, steps: Steps) -> Tensor:
        return tokens_NSD

    def embed(self, steps: Steps) -> Tensor | None:
        """ND, which is added to each step's tokens."""
        return None

    def entry(self, stream_ND: Tensor, steps: Steps) -> Tensor:
        """With late entry: the residual stream that each step's tokens are added to."""
        return stream_ND

    # The tied decoder calls the rest.

    def name_logits(self, logits_N2A: Tensor, naming: Naming, steps: Steps) -> Tensor:
        """What the language model gives the first and the last token of each skill's argument."""
        return logits_N2A

    def by_skill(self, steps: Steps, logits_NA: Tensor) -> Tensor:
        """NAF. `logits_NA` is the language model's own choice among the skills of each verb."""
        raise NotImplementedError

    def summarise(self, steps: Steps) -> Tensor:
        """NW, for the decoder's MLP."""
        raise NotImplementedError


def overrides(feature: Extension, hook: str) -> bool:
    return getattr(type(feature), hook) is not getattr(Feature, hook)


class DecoderWithExtensions(nn.Module):
    """A decoder that reads columns which extensions of its own write."""

    def make_extensions(self, policy: PolicyDescription) -> dict[str, Extension]:
        raise NotImplementedError
