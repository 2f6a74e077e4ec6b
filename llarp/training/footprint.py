"""Estimates the peak memory of one rank's run from its settings, before the language model is loaded.

    peak = what the process has now + max(loading the language model, training)

Training holds the parts that `estimate` names. With a GPU they lie on the card, and the loading on the host.
Simulators and environment workers are processes of their own, and are not counted. All sizes are in bytes.
"""

import math
import os
from typing import NamedTuple

import psutil
import torch

from language_rearrangement.errors import InputError
from llarp.common.devices import choose_device, choose_dtype, choose_reading_dtype, prefers_int8
from llarp.common.interface import Interface
from llarp.common.memory import machine_bytes
from llarp.config.settings import TrainSettings
from llarp.models.identity import Identity
from llarp.models.settings import OWN
from llarp.models.vlm import Vlm
from llarp.policy.language import PREFILLED_AT_ONCE
from llarp.policy.sizes import EncoderSizes, LanguageSizes, encoder_sizes, language_sizes

_FLOAT = 4
_COPIES_OF_A_TRAINED_WEIGHT = 4
"""Itself, its gradient, and AdamW's two moments."""
_KERNELS = 300 << 20
"""Compiled kernels, and libraries that are loaded at their first use."""
_INSTRUCTION_TOKENS = 32
_ANSWER_TOKENS = 4
_TEXT_TOKENS = 16
_EPISODE_STEPS = 32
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
    settings: TrainSettings, interface: Interface, backbones: Identity, ranks: int = 1
) -> Footprint:
    """Refuses a run that this machine, or its GPU, cannot hold."""
    device = choose_device(settings.device)
    needed = estimate(settings, interface, backbones, ranks)
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    limits = [("this machine", ranks_here * needed.private, machine_bytes())]
    if device.type == "cuda":
        limits.append(("the GPU", needed.card, torch.cuda.get_device_properties(device).total_memory))
    for place, size, most in limits:
        if _MARGIN * size > most:
            who = f"each of its {ranks_here} ranks" if ranks_here > 1 else "this run"
            raise InputError(f"{place} has {most / 2**30:,.1f} GiB of memory, and {who} would take {needed}")
    return needed


def estimate(settings: TrainSettings, interface: Interface, backbones: Identity, ranks: int = 1) -> Footprint:
    policy = settings.policy
    policy.check()
    device = choose_device(settings.device)
    dtype = (choose_reading_dtype if policy.step_layers else choose_dtype)(settings.precision, device)
    size = _FLOAT if policy.train_language else dtype.itemsize
    now = psutil.Process().memory_info().rss
    model = language_sizes(
        policy.language, policy.layers, backbones.commit("language"), policy.core == "lstm"
    )
    if settings.shard:
        model = model._replace(weights=model.weights // ranks, layer_weights=model.layer_weights // ranks)
    encoder = encoder_sizes(policy, backbones) if interface.cameras else EncoderSizes()
    step_tokens = _step_tokens(settings, interface)

    weights = _weights(settings, model, size, device)
    parts = {
        "the language model (policy.language, policy.layers)": weights,
        "the image encoder (policy.vision, policy.image_size)": _encoding(settings, encoder),
        "one pass (ppo.micro_batch_tokens, ppo.checkpoint_activations)": _one_pass(
            settings, model, size, step_tokens
        ),
        "the episodes' keys and values (ppo.num_envs)": _in_flight(settings, model, size, step_tokens),
        "the rollout (ppo.num_envs, ppo.rollout_steps)": _rollout(
            settings, model, encoder, size, interface.cameras
        ),
        "the instructions' cache (policy.cache_mb)": _instructions(settings, model, size),
    }
    training = sum(parts.values())
    mapped = model.weights * model.stored_bytes
    loaded: float = model.weights * size
    if policy.reader:
        reader = language_sizes(policy.reader, None, backbones.commit("reader"))
        mapped = reader.weights * reader.stored_bytes
        loaded = weights + reader.weights * choose_reading_dtype(settings.precision, device).itemsize
    if device.type == "cuda":
        # Weights that need no converting go from their file to the card.
        converted = 0 if size == model.stored_bytes else loaded
        return Footprint(now + _KERNELS + converted + mapped, now + _KERNELS + converted, training, parts)
    host = now + max(loaded + mapped, _KERNELS + training)
    return Footprint(host, now + max(loaded, _KERNELS + training), 0, parts)


def _one_pass(settings: TrainSettings, model: LanguageSizes, size: int, step_tokens: int) -> float:
    """What a backward pass keeps, or with late entry a prefill, if that is more."""
    policy = settings.policy
    ppo = settings.ppo
    steps = ppo.num_envs * ppo.rollout_steps / ppo.minibatches
    segments = steps / min(ppo.rollout_steps, _episode_steps(settings) / 2)
    # The steps before a segment are passed again, and a model that learns reads the instruction again too.
    context = _episode_steps(settings) / 4 * step_tokens + _is_trained(settings) * _INSTRUCTION_TOKENS
    tokens = min(steps * step_tokens + segments * context, ppo.micro_batch_tokens)
    # With a shared prompt, attention keeps its scores.
    keys = len(policy.preamble or "") / _CHARACTERS_OF_A_TOKEN + _row_tokens(settings, step_tokens)
    scores = 2 * model.heads * keys if policy.preamble else 0
    step_layers = policy.step_layers or model.layers
    of_a_layer = model.activations * size + scores * _FLOAT
    if ppo.checkpoint_activations:
        of_a_token = of_a_layer + step_layers * model.width * size
    else:
        of_a_token = step_layers * of_a_layer
    prefill = PREFILLED_AT_ONCE * 2 * _INSTRUCTION_TOKENS * model.layers * model.keys_and_values * size
    return max(tokens * of_a_token, prefill if policy.replies else 0)


def _in_flight(settings: TrainSettings, model: LanguageSizes, size: int, step_tokens: int) -> float:
    step_layers = settings.policy.step_layers or model.layers
    of_a_token = step_layers * model.keys_and_values * size
    return settings.ppo.num_envs * _row_tokens(settings, step_tokens) * of_a_token


def _instructions(settings: TrainSettings, model: LanguageSizes, size: int) -> float:
    if _is_trained(settings) or settings.env:
        return 0
    step_layers = settings.policy.step_layers or model.layers
    of_a_token = step_layers * model.keys_and_values * size + model.width * _FLOAT
    of_the_pool = (settings.task.pool or math.inf) * _INSTRUCTION_TOKENS * of_a_token
    return min(settings.policy.cache_mb << 20, of_the_pool)


def _rollout(
    settings: TrainSettings, model: LanguageSizes, encoder: EncoderSizes, size: int, cameras: int
) -> float:
    policy = settings.policy
    frame = 0 if policy.tune_vision == "frozen" else 3 * policy.image_size**2
    reply = 2 * policy.reply.most_lines * model.width * _FLOAT if policy.replies else 0
    of_a_step = cameras * (encoder.features * size + frame) + reply + _OTHER_COLUMNS
    return settings.ppo.num_envs * (settings.ppo.rollout_steps + _episode_steps(settings)) * of_a_step


def _encoding(settings: TrainSettings, encoder: EncoderSizes) -> float:
    ppo = settings.ppo
    tuning = settings.policy.tune_vision
    copies = _COPIES_OF_A_TRAINED_WEIGHT if tuning == "trained" else 2
    steps = min(ppo.num_envs * ppo.rollout_steps / ppo.minibatches, ppo.micro_batch_tokens)
    learning = 0 if tuning == "frozen" else steps * encoder.activations
    # Without a gradient, it holds a layer's input and output, and what lies between.
    acting = ppo.num_envs * 3 * encoder.largest_output
    return _FLOAT * (copies * encoder.weights + max(learning, acting))


def _weights(settings: TrainSettings, model: LanguageSizes, size: int, device: torch.device) -> float:
    policy = settings.policy
    if policy.train_language:
        return _COPIES_OF_A_TRAINED_WEIGHT * _FLOAT * model.weights
    if device.type == "cuda":
        return size * model.weights
    step_layers = policy.step_layers or model.layers
    early = (model.layers - step_layers) * model.layer_weights
    in_int8 = policy.int8_prefill and not policy.lora_rank and prefers_int8(settings.precision, device)
    early_size = 1 if in_int8 else min(size, model.stored_bytes or size)
    # oneDNN keeps one copy for the forward pass, and without late entry one for the backward pass.
    packed = (1 if policy.step_layers else 2) * step_layers * model.layer_weights
    return early_size * early + size * (model.weights - early + packed)


def _step_tokens(settings: TrainSettings, interface: Interface) -> int:
    policy = settings.policy
    soft = policy.tokens_per_frame
    if policy.vision == OWN:
        soft = Vlm(policy.language, None, policy.image_size).tokens_a_side ** 2
    tokens = max(soft * interface.cameras, 1)
    if policy.head == "words":
        tokens += _ANSWER_TOKENS + policy.words.reasoning_tokens
    if interface.has_text and policy.reads_steps:
        tokens += _TEXT_TOKENS
    return tokens


def _row_tokens(settings: TrainSettings, step_tokens: int) -> int:
    return _INSTRUCTION_TOKENS + _episode_steps(settings) * step_tokens


def _episode_steps(settings: TrainSettings) -> int:
    return min(settings.policy.memory_steps, _EPISODE_STEPS)


def _is_trained(settings: TrainSettings) -> bool:
    return settings.policy.train_language or settings.policy.lora_rank > 0
