"""An encoder's patches, against its own library's."""

import numpy as np
import torch
from torch.testing import assert_close
from transformers import BitImageProcessor, Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from llarp.models.encoders import load_timm_model
from llarp.models.settings import VisionSettings
from llarp.models.vision import COLOURS, Vision


def patches_of(name):
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    vision = Vision(VisionSettings(vision=name, image_size=32), torch.float32, "patches")
    pixels = (torch.from_numpy(frames).permute(0, 3, 1, 2) - vision.mean) / vision.deviation
    return vision.encode(frames, range(2)), pixels


def test_an_uncut_vit_gives_its_patch_tokens_and_their_colours():
    patches, pixels = patches_of("random:test_vit")
    model = load_timm_model("random:test_vit", 32).eval()
    assert_close(patches[..., :-COLOURS], model.forward_features(pixels)[:, 1:].asinh(), atol=1e-4, rtol=1e-4)
    assert_close(patches[:, 1, -COLOURS:], pixels[..., :16, 16:].mean(dim=(2, 3)))


def test_registers_are_no_patches(tmp_path):
    config = Dinov2WithRegistersConfig(
        hidden_size=24, num_hidden_layers=1, patch_size=16, num_register_tokens=4
    )
    (model := Dinov2WithRegistersModel(config).eval()).save_pretrained(tmp_path)
    BitImageProcessor().save_pretrained(tmp_path)
    patches, pixels = patches_of(str(tmp_path))
    assert_close(
        patches[..., :-COLOURS], model(pixels).last_hidden_state[:, 5:].asinh(), atol=1e-4, rtol=1e-4
    )


def test_the_patches_of_several_stages_are_those_of_each_side_by_side():
    both, _ = patches_of("random:test_resnet:stage3+0")
    fine, _ = patches_of("random:test_resnet:stage0")
    coarse, _ = patches_of("random:test_resnet:stage3")
    # A coarse cell stands for each of the two by two patches that it covers.
    coarse = coarse[..., :-COLOURS].unflatten(1, (2, 2)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    assert_close(both, torch.cat([fine[..., :-COLOURS], coarse.flatten(1, 2), fine[..., -COLOURS:]], dim=2))


def test_a_tuned_encoders_gradient_for_many_frames_is_the_sum_of_each_ones():
    settings = VisionSettings(vision="random:test_resnet:stage0", image_size=16, tune_vision="trained")
    vision = Vision(settings, torch.float32, "patches")
    frames = torch.from_numpy(np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8))
    shares = torch.linspace(0, 1, len(frames))
    weights = [weight for weight in vision.parameters() if weight.requires_grad]
    together = shares @ vision.features(frames).mean(dim=(1, 2))
    apart = shares @ torch.stack([vision.features(frame[None]).mean() for frame in frames])
    assert_close(torch.autograd.grad(together, weights), torch.autograd.grad(apart, weights))
