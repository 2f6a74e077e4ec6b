"""Estimates the peak memory of one rank's run from its settings, before the language model is loaded.

    peak = what the process has now + max(loading the language model, training)

`Estimator.footprint` names what training holds. With a GPU that lies on the card, and the rest on the host.
Simulators and environment workers are processes of their own, and are not counted. All sizes are in bytes.
"""

import math
import os
from typing import NamedTuple

import psutil
import torch

from llarp.common.devices import choose_device, choose_reading_dtype
from llarp.common.interface import Interface
from llarp.common.memory import given_bytes, machine_bytes
from llarp.config.settings import TrainSettings
from llarp.envs.protocol import Lengths
from llarp.models.identity import Identity
from llarp.models.kernels.onednn import packs
from llarp.models.numerics import _int8_layers as int8_layers
from llarp.models.numerics import for_this_machine
from llarp.models.settings import OWN
from llarp.policy.language import PREFILLED_AT_ONCE
from llarp.policy.sizes import EncoderSizes, encoder_sizes, language_sizes
from llarp_base.errors import InputError

_FLOAT = 4
_COPIES_OF_A_TRAINED_WEIGHT = 4
"""Itself, its gradient, and AdamW's two moments."""
_LIBRARIES = 100 << 20
"""Those that are loaded at their first use."""
_KERNELS = 300 << 20
"""The most that compiled ones take. A small model has few."""
_ANSWER_TOKENS = 4
_THOUGHT_TOKENS = 16
_CHARACTERS_OF_A_TOKEN = 4
_OTHER_COLUMNS = 1000
_MARGIN = 0.75
"""The estimate may be a quarter too high, so only a run whose three quarters do not fit is refused."""


class Footprint(NamedTuple):
    host: float
    private: float
    """The same without a model's mapped file, which the system can take back."""
    card: float
    """0 without a GPU."""
    parts: dict[str, float]
    """By name, with the settings that lower it."""

    def __str__(self) -> str:
        on_the_card = f", and {self.card / 2**30:,.1f} GiB of the GPU's" if self.card else ""
        largest = max(self.parts, key=self.parts.__getitem__)
        return f"about {self.host / 2**30:,.1f} GiB{on_the_card}. The largest part is {largest}."


def check_fits(
    settings: TrainSettings,
    interface: Interface,
    backbones: Identity,
    ranks: int = 1,
    lengths: Lengths | None = None,
) -> Footprint:
    """Refuses a run that this machine, or its GPU, cannot hold."""
    device = choose_device(settings.device)
    needed = Estimator(settings, interface, backbones, ranks, lengths).footprint()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    limits = [("this machine", ranks_here * needed.private, machine_bytes())]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device).total_memory
        limits.append(("the GPU", needed.card, max(card, given_bytes())))
    for place, size, most in limits:
        if _MARGIN * size > most:
            who = f"each of its {ranks_here} ranks" if ranks_here > 1 else "this run"
            raise InputError(
                f"{place} has {most / 2**30:,.1f} GiB of memory, and {who} would take {needed} "
                "To try it all the same, set LLARP_MEMORY_MB higher."
            )
    return needed


class Estimator:
    def __init__(
        self,
        settings: TrainSettings,
        interface: Interface,
        backbones: Identity,
        ranks: int = 1,
        lengths: Lengths | None = None,
    ) -> None:
        policy = settings.policy
        policy.check()
        self._settings = settings
        self._backbones = backbones
        self._cameras = interface.cameras
        self._device = choose_device(settings.device)
        policy, self._dtype = for_this_machine(policy, settings.precision, self._device)
        self._size = _FLOAT if policy.train_language else self._dtype.itemsize
        """Of one number in the language model."""
        self._now = psutil.Process().memory_info().rss
        model = language_sizes(
            policy.language, policy.layers, backbones.commit("language"), policy.core == "lstm"
        )
        shards = ranks if settings.shard else 1
        self._model = model._replace(
            weights=model.weights // shards, layer_weights=model.layer_weights // shards
        )
        self._encoder = encoder_sizes(policy, backbones) if interface.cameras else EncoderSizes()
        may_round = model.is_plain_llama and shards == 1
        self._int8_layers = int8_layers(policy, model.layers) if may_round else range(0)
        self._step_layers = policy.step_layers or model.layers

        lengths = lengths or Lengths()
        self._episode_steps = min(policy.memory_steps, lengths.steps)
        self._instruction_tokens = lengths.instruction / _CHARACTERS_OF_A_TOKEN
        self._step_tokens: float = max(self._encoder.tokens * interface.cameras, 1)
        if policy.head == "words":
            self._step_tokens += _ANSWER_TOKENS + min(policy.words.reasoning_tokens, _THOUGHT_TOKENS)
        if interface.has_text and policy.reads_steps:
            self._step_tokens += lengths.step_text / _CHARACTERS_OF_A_TOKEN
        self._row_tokens = self._instruction_tokens + self._episode_steps * self._step_tokens
        self._cached_token = self._step_layers * model.keys_and_values * self._size

    def footprint(self) -> Footprint:
        settings = self._settings
        in_flight = settings.ppo.num_envs * self._row_tokens * self._cached_token
        weights = self._weights()
        parts = {
            "the language model (policy.language, policy.layers)": weights,
            "the image encoder (policy.vision, policy.image_size)": self._encoding(),
            "one pass (ppo.micro_batch_tokens, ppo.checkpoint_activations)": self._one_pass(),
            "the episodes' keys and values (ppo.num_envs)": in_flight,
            "the rollout (ppo.num_envs, ppo.rollout_steps)": self._rollout(),
            "the frames' cache (policy.frame_cache_mb)": min(
                settings.policy.frame_cache_mb << 20,
                settings.run.total_steps * self._encoder.features * self._size,
            ),
            "the instructions' cache (policy.cache_mb)": self._instructions(),
        }
        training = sum(parts.values())
        mapped = self._model.weights * self._model.stored_bytes
        loaded: float = self._model.weights * self._size
        if settings.policy.reader:
            reader = language_sizes(settings.policy.reader, None, self._backbones.commit("reader"))
            size = choose_reading_dtype(settings.precision, self._device).itemsize
            mapped = reader.weights * reader.stored_bytes
            loaded = weights + reader.weights * size
        if self._device.type == "cuda":
            # Weights that need no converting go from their file to the card.
            private = self._now + _LIBRARIES + (0 if self._size == self._model.stored_bytes else loaded)
            return Footprint(private + mapped, private, training, parts)
        training += _LIBRARIES + min(_KERNELS, 2 * weights)
        return Footprint(
            self._now + max(loaded + mapped, training), self._now + max(loaded, training), 0, parts
        )

    def _weights(self) -> float:
        policy = self._settings.policy
        model = self._model
        if policy.train_language:
            return _COPIES_OF_A_TRAINED_WEIGHT * _FLOAT * model.weights
        if self._device.type == "cuda":
            return self._size * model.weights
        of_layers = sum(map(self._bytes_of_a_weight, range(model.layers))) * model.layer_weights
        return of_layers + self._size * (model.weights - model.layers * model.layer_weights)

    def _bytes_of_a_weight(self, layer: int) -> int:
        """On a CPU. oneDNN keeps a copy for the forward pass, and one for a backward pass."""
        is_early = layer < self._model.layers - self._step_layers
        if layer in self._int8_layers:
            return 1 if is_early else 2
        policy = self._settings.policy
        own = min(self._size, self._model.stored_bytes or self._size) if policy.step_layers else self._size
        if is_early or not packs(self._dtype):
            return own
        return own + self._size * (2 if policy.core == "transformer" else 1)

    def _encoding(self) -> float:
        ppo = self._settings.ppo
        tuning = self._settings.policy.tune_vision
        copies = _COPIES_OF_A_TRAINED_WEIGHT if tuning == "trained" else 2
        steps = min(ppo.num_envs * ppo.rollout_steps / ppo.minibatches, ppo.micro_batch_tokens)
        learning = 0 if tuning == "frozen" else steps * self._encoder.activations
        # Without a gradient, it holds a layer's input and output, and what lies between.
        acting = ppo.num_envs * 3 * self._encoder.largest_output
        weights = copies * self._encoder.weights
        if self._settings.policy.vision == OWN:
            weights = (copies - 1) * self._model.tower_weights
        return _FLOAT * (weights + max(learning, acting))

    def _one_pass(self) -> float:
        """What a backward pass keeps, or a reply's prefill, if that is more."""
        policy = self._settings.policy
        ppo = self._settings.ppo
        model = self._model
        steps = ppo.num_envs * ppo.rollout_steps / ppo.minibatches
        segments = steps / min(ppo.rollout_steps, math.ceil(self._episode_steps / 2))
        # The steps before a segment are passed again, and a model that learns reads the instruction again.
        reread = self._instruction_tokens if policy.trains_language else 0
        context = self._episode_steps / 4 * self._step_tokens + reread
        tokens = min(steps * self._step_tokens + segments * context, ppo.micro_batch_tokens)
        # An episode that is longer than that goes alone.
        tokens = max(tokens, reread + self._episode_steps * self._step_tokens)

        of_a_layer: float = model.activations * self._size
        if policy.preamble:
            # With a shared prompt, attention keeps its scores.
            keys = len(policy.preamble) / _CHARACTERS_OF_A_TOKEN + self._row_tokens
            of_a_layer += 2 * model.heads * keys * _FLOAT
        of_a_token = self._step_layers * of_a_layer
        if ppo.checkpoint_activations:
            of_a_token = of_a_layer + self._step_layers * model.width * self._size
        replied = PREFILLED_AT_ONCE * 2 * self._instruction_tokens
        replying = replied * model.layers * model.keys_and_values * self._size
        return max(tokens * of_a_token, replying if policy.replies else 0)

    def _rollout(self) -> float:
        policy = self._settings.policy
        ppo = self._settings.ppo
        frame = 0 if policy.tune_vision == "frozen" else 3 * policy.image_size**2
        reply = 2 * policy.reply.most_lines * self._model.width * _FLOAT if policy.replies else 0
        of_a_step = self._cameras * (self._encoder.features * self._size + frame) + reply + _OTHER_COLUMNS
        return ppo.num_envs * (ppo.rollout_steps + self._episode_steps) * of_a_step

    def _instructions(self) -> float:
        settings = self._settings
        if settings.policy.trains_language or settings.env:
            return 0
        of_one = self._instruction_tokens * (self._cached_token + self._model.width * _FLOAT)
        count = settings.task.pool or math.inf
        if not settings.policy.step_layers:
            # None is prefilled ahead, so a short run holds only those that it plays.
            count = min(count, settings.run.total_steps / (self._episode_steps / 2))
        return min(settings.policy.cache_mb << 20, count * of_one)
