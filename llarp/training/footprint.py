"""Refuses a run whose weights or rollout alone are larger than its device's memory.

These are lower bounds, in bytes. Activations and caches come on top, so a run that passes may still run out.
"""

import os

import torch

from llarp.common import memory
from llarp.common.devices import choose_device
from llarp.config.settings import TrainSettings
from llarp.models.frame_encoder import FrameEncoder
from llarp.models.identity import Identity
from llarp.models.loading import empty_model, is_t5
from llarp.models.numerics import for_this_machine

_OF_A_TRAINED_WEIGHT = 12
"""Itself, its gradient and one moment, in fp32."""
_OF_A_QUANTISED_WEIGHT = 0.5


def check_weights(settings: TrainSettings, backbones: Identity, ranks: int) -> float:
    """One rank's bytes of a decoder-only language model, which is not loaded for this."""
    policy = settings.policy
    commit = backbones.commit("language")
    if is_t5(policy.language, commit):
        return 0
    model = empty_model(policy.language, commit, policy.layers)
    _, dtype = for_this_machine(policy, settings.precision, choose_device(settings.device))
    of_a_weight: float = _OF_A_TRAINED_WEIGHT if policy.train_language else dtype.itemsize
    if getattr(model.config, "quantization_config", None):
        of_a_weight = _OF_A_QUANTISED_WEIGHT
    weights: int = model.get_decoder().num_parameters()
    size = weights * of_a_weight / (ranks if settings.shard else 1)
    _check(settings, size, "the language model", "Choose a smaller policy.language, or fewer policy.layers.")
    return size


def check_rollout(settings: TrainSettings, encoder: FrameEncoder, cameras: int) -> float:
    """One rank's bytes of the features that a rollout keeps of its frames."""
    size = settings.ppo.num_envs * settings.ppo.rollout_steps * cameras * encoder.of_black.nbytes
    _check(settings, size, "the rollout", "Lower ppo.num_envs, ppo.rollout_steps or policy.image_size.")
    return size


def _check(settings: TrainSettings, size: float, what: str, remedy: str) -> None:
    device = choose_device(settings.device)
    if device.type == "cuda":
        memory.check_fits(size, what, remedy, gpu_bytes=torch.cuda.get_device_properties(device).total_memory)
    else:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        memory.check_fits(ranks * size, f"{what} of {ranks} ranks" if ranks > 1 else what, remedy)
