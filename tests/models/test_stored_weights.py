"""Every stored weight of a part that is used has its effect, or the model is refused."""

from functools import partial
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from families import TOWER, WORDS, saved, tiny_model

from llarp import InputError
from llarp.models.backbone import Backbone
from llarp.models.loading import load_language_model
from llarp.models.preprocessing import LEGACY
from llarp.models.settings import VisionSettings
from llarp.models.sharded_loading import load_sharded
from llarp.models.vision import Vision

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
ONE_RANK = SimpleNamespace(device=torch.device("cpu"), add=lambda layer: None)


def change_weights(folder, changes):
    """None removes a weight."""
    (file,) = folder.glob("*model.safetensors")
    weights = safetensors.torch.load(file.read_bytes()) | changes
    safetensors.torch.save_file({key: weight for key, weight in weights.items() if weight is not None}, file)


def whole(folder, layers=None, with_head=True, **options):
    return load_language_model(str(folder), layers, torch.float32, with_head=with_head, **options)[0]


def sharded(folder, layers=None, with_head=True):
    return load_sharded(str(folder), layers, torch.float32, with_head, ONE_RANK)[0]


@torch.no_grad()
def assert_same_logits(ours, theirs, tokens):
    backbone = Backbone.checked(ours.eval(), "ours")
    logits = backbone.logits(backbone.forward(backbone.embed(tokens), [len(tokens)]))
    close(logits, theirs.eval()(input_ids=torch.tensor([tokens])).logits[0])


@pytest.mark.parametrize("load", [whole, sharded])
@pytest.mark.parametrize("layers", [None, 1])
@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.bias",
        "model.embedding_norm.weight",
        "lm_head.bias",
    ],
)
def test_a_language_model_with_a_weight_that_nothing_uses_is_refused(tmp_path, load, layers, key):
    saved(tiny_model("mistral"), tmp_path)
    change_weights(tmp_path, {key: torch.ones(32)})
    with pytest.raises(InputError, match=f"no place for, such as {key}"):
        load(tmp_path, layers)


@pytest.mark.parametrize("load", [whole, sharded])
def test_other_heads_cut_layers_and_old_constants_may_be_left_over(tmp_path, load):
    model = tiny_model("mistral")
    saved(model, tmp_path)
    keys = "lm_head.bias", "score.weight", "model.layers.2.mlp.up_proj.bias"
    change_weights(
        tmp_path, {key: torch.ones(4) for key in (*keys, "model.layers.0.self_attn.rotary_emb.inv_freq")}
    )
    expected = {key: weight for key, weight in model.model.state_dict().items() if "layers.2" not in key}
    close(load(tmp_path, 2, with_head=False).state_dict(), expected)


def test_a_vlm_that_stores_its_output_layer_within_its_language_model_loads_without_it(tmp_path):
    text = tiny_model("llama").config.to_dict()
    config = transformers.LlavaConfig(text_config=text, vision_config=TOWER, tie_word_embeddings=False)
    model = transformers.LlavaForConditionalGeneration(config)
    close(whole(saved(model, tmp_path), with_head=False).state_dict(), model.get_decoder().state_dict())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"tie_word_embeddings": True}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "head_dim": 8, "global_head_dim": 8}),
    ],
)
def test_sharding_reads_what_transformers_reads(tmp_path, family, changes):
    """Among that are an output layer that is stored though the config ties it, and stored buffers."""
    model = tiny_model(family, **changes)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    for key, buffer in model.named_buffers():
        buffer += key in model.state_dict()
    saved(model, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "model-stale.safetensors")
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    close(sharded(tmp_path).state_dict(), model.state_dict())


def test_an_encoder_in_transformers_format_with_a_weight_that_nothing_uses_is_refused(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(**TOWER)).save_pretrained(tmp_path)
    change_weights(tmp_path, {"encoder.layer.0.mlp.fc1.weight_scale": torch.ones(())})
    with pytest.raises(InputError, match="weight_scale"):
        Vision(VisionSettings(vision=str(tmp_path), image_size=16), torch.float32)


@pytest.mark.parametrize("stage", ["", ":stage0"])
@pytest.mark.parametrize("changes", [{"conv1.0.weight_scale": torch.ones(())}, {"bn1.bias": None}])
def test_a_timm_encoder_with_a_weight_too_many_or_too_few_is_refused(tmp_path, stage, changes):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    change_weights(tmp_path, changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        Vision(VisionSettings(vision=f"{tmp_path}{stage}", image_size=32), torch.float32)


def adapted(folder, is_tied, added=0, stores_embeddings=False, **lora):
    """peft's model, whose adapter is saved in `folder`/adapter."""
    model = tiny_model("llama", tie_word_embeddings=is_tied)
    model.name_or_path = saved(model, folder / "base")
    if added:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
        tokenizer.add_tokens([f"<act{n}>" for n in range(added)])
        tokenizer.save_pretrained(folder / "adapter")
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=4, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["q_proj"], **lora}))
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=stores_embeddings)
    return tuned


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [1, 5]},
    ],
)
def test_an_adapter_on_tied_embeddings_computes_what_peft_does(tmp_path, lora):
    tuned = adapted(tmp_path, is_tied=True, **lora)
    assert_same_logits(whole(tmp_path / "adapter"), tuned, [1, 5, 2, 7])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("is_tied", "options"),
    [
        (False, {"stores_embeddings": True}),
        (True, {"stores_embeddings": True}),
        (True, {"stores_embeddings": True, "target_modules": ["embed_tokens"]}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_with_added_tokens_computes_what_peft_does(tmp_path, is_tied, options):
    tuned = adapted(tmp_path, is_tied, added=2, **options)
    assert_same_logits(whole(tmp_path / "adapter"), tuned, [1, len(WORDS) + 1, 2])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_be_what_it_was_is_refused(tmp_path):
    adapted(tmp_path / "added", is_tied=False, added=2)
    with pytest.raises(InputError, match="added tokens, and lacks their embeddings"):
        whole(tmp_path / "added/adapter")
    adapted(tmp_path, is_tied=True, target_modules=["lm_head"])
    with pytest.raises(InputError, match="merged wrongly"):
        whole(tmp_path / "adapter", preprocessing=LEGACY)
    with pytest.raises(InputError, match="is an adapter"):
        sharded(tmp_path / "adapter")
    change_weights(tmp_path / "adapter", {"base_model.model.model.layers.0.mlp.lora_A.weight": torch.ones(2)})
    with pytest.raises(InputError, match="does not fit its base model"):
        whole(tmp_path / "adapter", layers=1)
