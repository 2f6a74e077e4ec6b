"""VC-1's real checkpoint has never been opened here: these tests write one of its published layout."""

import argparse
import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import sentencepiece
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from PIL import Image
from tiny import tiny_env, tiny_policy
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision import transforms
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from language_rearrangement import InputError, evaluation_episodes
from llarp import Policy
from llarp.config.installed import PolicySettings
from llarp.models import identity, vc1
from llarp.models.vision import Vision


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    model = timm.create_model("vit_base_patch16_224", num_classes=0).eval()
    leftovers = {"mask_token": torch.zeros(1, 1, 512), "decoder_blocks.0.norm1.weight": torch.zeros(512)}
    path = tmp_path_factory.mktemp("vc1") / "pytorch_model.bin"
    torch.save(
        {"model": model.state_dict() | leftovers, "args": argparse.Namespace(lr=1, out=Path("x"))}, path
    )
    yield model, str(path)
    path.unlink()


def vision(name, file):
    return Vision(
        PolicySettings(vision=name, vision_file=file, image_size=32), torch.float32, commit="a commit"
    )


@pytest.mark.parametrize("from_hub", [False, True])
def test_vc1_gives_the_class_token_of_a_frame_prepared_its_own_way(checkpoint, monkeypatch, from_hub):
    model, path = checkpoint
    files = {("facebook/vc1-base", "pytorch_model.bin", "a commit"): path}
    monkeypatch.setattr(vc1, "hf_hub_download", lambda *name, revision: files[*name, revision])
    frames = tiny_env(1).reset(seed=0)[0]["image"]
    (features,) = vision("vc1-base", None if from_hub else path).encode(frames, [0])

    def expected(mean, deviation):
        image = Image.fromarray(frames[0]).resize((256, 256), Image.BICUBIC).crop((16, 16, 240, 240))
        pixels = transforms.Normalize(mean, deviation)(transforms.ToTensor()(image))
        return model.forward_features(pixels[None])[0, 0].detach()

    right = (features - expected((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))).norm()
    assert right < 0.01 * features.norm()
    assert right < 0.05 * (features - expected(0.5, 0.5)).norm()


def test_a_checkpoint_of_the_wrong_size_is_refused(checkpoint):
    with pytest.raises(InputError, match="does not hold the weights of vc1-large"):
        vision("vc1-large", checkpoint[1])


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "x.bin")
    with pytest.raises(InputError, match="cannot load the VC-1 checkpoint"):
        vision("vc1-base", str(tmp_path / "x.bin"))
    assert not (tmp_path / "ran").exists()


def test_gated_weights_get_the_fix(llarp, monkeypatch):
    def refuse(*_, **__):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError("gated", response=Mock())

    monkeypatch.setattr(identity, "hf_hub_download", refuse)
    code, printed = llarp("train", "preset=smoke", "policy.language=meta-llama/Llama-2-7b-hf")
    assert code == 2
    assert "hf auth login" in printed


def test_a_policy_on_a_local_model_loads_from_another_directory(llarp, tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=3, bos_token_id=0, eos_token_id=0, **sizes))
    model.save_pretrained("llama")
    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "sofa": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("llama")
    short = "run.total_steps=1", "run.eval_episodes=0"
    assert llarp("train", "preset=smoke", "policy.language=llama", "policy.layers=2", *short)[0] == 0
    monkeypatch.chdir(tmp_path / "runs")
    layers = Policy.from_pretrained("smoke", precision="fp32").language.model.layers
    assert len(layers) == 2
    assert torch.equal(layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)


def test_an_early_llama_folder_with_only_a_sentencepiece_vocabulary_reads_its_own_tokens(tmp_path):
    (folder := tmp_path / "llama").mkdir()
    sentences = [episode.instruction for episode in evaluation_episodes("train", 50)]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=file, model_type="bpe", vocab_size=120
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=120, **sizes)).save_pretrained(folder)
    tokeniser = tiny_policy(tiny_env(), language=str(folder)).language.tokeniser
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(sentences[0])
    assert tokeniser.encode(sentences[0]) == expected


def test_a_cut_encoder_gives_the_pooled_maps_of_timms_own_model_and_each_patchs_colour(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("resnet18")
    model(5 * torch.randn(8, 3, 32, 32) + 1)  # Moves the batch norms' statistics from their start.
    timm.models._hub.save_for_hf(model.eval(), tmp_path, safe_serialization=True)
    # Enough frames for another thread to gather them.
    frames = np.random.default_rng(0).integers(256, size=(400, 64, 64, 3), dtype=np.uint8)
    rows = list(range(399, 20, -1))
    ours = Vision(PolicySettings(vision=f"{tmp_path}:stage0", image_size=64), torch.float32)
    normalised = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    pixels = normalised(torch.from_numpy(frames[rows]).permute(0, 3, 1, 2) / 255)
    maps = torch.max_pool2d(model.act1(model.bn1(model.conv1(pixels))), 4).asinh()
    expected = torch.cat([maps, torch.nn.functional.avg_pool2d(pixels, 8)], dim=1).flatten(2).mT
    torch.testing.assert_close(ours.encode(frames, rows), expected, atol=1e-4, rtol=1e-4)
