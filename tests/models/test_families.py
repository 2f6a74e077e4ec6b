"""Every family of backbones and encoders, against its stock forward pass in transformers."""

import copy
import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from families import FAMILIES, TOWER, saved, tiny_model
from tiny import tiny_env

import llarp
from llarp import InputError
from llarp.config.installed import PolicySettings
from llarp.models.attention import KVCache, Tree
from llarp.models.backbone import Backbone
from llarp.models.loading import load_causal_model, load_language_model
from llarp.models.vision import Vision

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
SHORT = {"preset": "smoke", "run.total_steps": 60, "run.eval_episodes": 0, "ppo.num_envs": 2, "task.pool": 4}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A stock model, and its folder."""
    model = tiny_model(request.param)
    return model, saved(model, tmp_path_factory.mktemp(request.param))


def loaded(folder):
    return Backbone.frozen(load_causal_model(folder, torch.float32, "model")[0], folder, torch.device("cpu"))


def stock(model, tokens):
    return model.get_decoder()(inputs_embeds=tokens[None], use_cache=False).last_hidden_state[0]


@pytest.mark.parametrize("recomputes", [False, True])
def test_packed_sequences_after_a_past_equal_stock_in_outputs_and_gradients(family, recomputes):
    model, folder = family
    ours = Backbone.checked(load_language_model(folder, None, torch.float32)[0], folder)
    ours.recomputes = recomputes
    pasts, news = ([torch.randn(n, 32, requires_grad=True) for n in its] for its in ((7, 2, 5), (3, 9, 1)))
    cache = KVCache.of(ours.prefill(torch.cat(pasts), [7, 2, 5]).past_NL2HE.split([7, 2, 5]))
    hidden = ours.forward(torch.cat(news), [3, 9, 1], cache)
    expected = torch.cat(
        [stock(model, torch.cat(parts))[len(parts[0]) :] for parts in zip(pasts, news, strict=True)]
    )
    close(hidden, expected)
    direction = torch.randn_like(hidden)
    gradients = [
        torch.autograd.grad(output, [*pasts, *news, *its.parameters()], direction, materialize_grads=True)
        for output, its in ((hidden, ours.model), (expected, model.get_decoder()))
    ]
    close(*gradients, atol=2e-3)


@torch.no_grad()
@pytest.mark.parametrize("prompt_length", [0, 5])
def test_rows_that_restart_and_idle_after_a_shared_prompt_equal_stock(family, prompt_length):
    (model, folder), rng, prompt = family, np.random.default_rng(0), torch.randn(prompt_length, 32)
    ours, sequences = loaded(folder), {}
    shared = {"prompt_PL2HE": ours.prefill(prompt, [prompt_length]).past_NL2HE} if prompt_length else {}
    cache = KVCache(4, **shared)
    for _ in range(12):
        rows = rng.permutation(4)[: rng.integers(1, 5)].tolist()
        if starting := [row for row in rows if row not in sequences or rng.random() < 0.2]:
            sequences |= {row: torch.randn(rng.integers(1, 9), 32) for row in starting}
            counts, tokens = (
                [len(sequences[r]) for r in starting],
                torch.cat([sequences[r] for r in starting]),
            )
            cache.restart(
                starting,
                ours.prefill(tokens, counts, KVCache(len(counts), **shared)).past_NL2HE.split(counts),
            )
        news = [torch.randn(rng.integers(1, 4), 32) for _ in rows]
        for row, new, hidden in zip(
            rows, news, ours.extend(cache, rows, torch.cat(news), list(map(len, news))), strict=True
        ):
            sequences[row] = torch.cat([sequences[row], new])
            close(hidden, stock(model, torch.cat([prompt, sequences[row]]))[-1])


@pytest.mark.parametrize("prompt_length", [0, 5])
def test_long_rows_that_attend_in_blocks_equal_stock_and_keep_no_scores(family, prompt_length, monkeypatch):
    monkeypatch.setattr("llarp.models.attention._LONG", 4)
    monkeypatch.setattr("llarp.models.attention._BLOCK", 4)
    (model, folder), prompt = family, torch.randn(prompt_length, 32)
    ours = loaded(folder)
    shared = {"prompt_PL2HE": ours.prefill(prompt, [prompt_length]).past_NL2HE} if prompt_length else {}
    pasts, news = ([torch.randn(n, 32, requires_grad=True) for n in its] for its in ((9, 2), (3, 14)))
    ours.extend(cache := KVCache(2, **shared), [0, 1], torch.cat(pasts), [9, 2])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape[-1:]) or x, lambda x: x):
        hidden = ours.forward(torch.cat(news), [3, 14], cache)
    assert (9 + 14,) not in kept, "a tensor with a column for each key"

    rows = zip(pasts, news, strict=True)
    expected = torch.cat([stock(model, torch.cat([prompt, past, new]))[-len(new) :] for past, new in rows])
    close(hidden, expected)
    direction = torch.randn_like(hidden)
    close(*(torch.autograd.grad(output, news, direction) for output in (hidden, expected)), atol=2e-3)
    close(ours.extend(cache, [0, 1], torch.cat(news), [3, 14], every_token=True), expected)


def test_tokens_that_enter_at_a_later_layer_equal_stock_with_their_residuals_replaced(family):
    (model, folder), words, steps = family, torch.randn(5, 32), torch.randn(6, 32, requires_grad=True)
    ours, entering = loaded(folder), []

    def replace_steps(_layer, arguments):
        entering.append(arguments[0][0, :5])
        return torch.cat([entering[0], steps])[None], *arguments[1:]

    layers = next(c for c in model.get_decoder().children() if isinstance(c, torch.nn.ModuleList))
    with layers[1].register_forward_pre_hook(replace_steps):
        expected = stock(model, torch.cat([words, torch.zeros(6, 32)]))
    read = ours.prefill(words, [5], entry=1)
    close((read.hidden_ND, read.entering_ND), (expected[:5], entering[0]))
    cache = KVCache.of([read.past_NL2HE], first_layer=1)
    hidden, direction = ours.forward(steps, [6], cache), torch.randn(6, 32)
    close(hidden, expected[5:])
    close(*(torch.autograd.grad(output, steps, direction) for output in (hidden, expected[5:])), atol=2e-3)
    close(torch.cat([ours.decode(cache, [0], step[None, None]) for step in steps]), expected[5:])


@torch.no_grad()
def test_branches_of_a_text_have_the_logits_of_each_whole_text(family):
    (model, folder), trunk, cache = family, [3, 1, 4, 1, 5, 9], KVCache(1)
    ours = loaded(folder)
    ours.extend(cache, [0], ours.embed(trunk), [6])
    visible = np.array([[1] * 6 + [1, 0, 0], [1] * 6 + [1, 1, 0], [1] * 3 + [0] * 3 + [0, 0, 1]], bool)
    hidden = ours.forward(ours.embed([2, 6, 7]), [3], cache, tree=Tree(np.array([6, 7, 3]), visible))
    texts = [*trunk, 2], [*trunk, 2, 6], [*trunk[:3], 7]
    expected = torch.stack([model(input_ids=torch.tensor([text])).logits[0, -1] for text in texts])
    close((ours.logits(hidden), ours.logits(hidden, [5, 2])), (expected, expected[:, [5, 2]]))


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_decoding_with_fixed_shapes_is_one_graph(name):
    # The graph is traced whole, as for a GPU, but run without the minutes of code generation.
    graphs = []
    torch.compiler.reset()
    model, cache, sequences = tiny_model(name), KVCache(3, room=32), torch.randn(3, 12, 32)
    ours = Backbone.frozen(copy.deepcopy(model), name, torch.device("cpu"))
    run = torch.compile(ours.run, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    cache.restart(range(3), ours.prefill(sequences[:, :4].flatten(0, 1), [4] * 3).past_NL2HE.split(4))
    for start in range(4, 12, 2):
        attention = ours.attention(cache, range(3), [2] * 3, writes=True, fixed_shapes=True)
        cache.lengths += 2
        hidden = run(sequences[:, start : start + 2].flatten(0, 1), attention, range(ours.depth))
        close(hidden, torch.cat([stock(model, sequence)[start : start + 2] for sequence in sequences]))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "more", [{"layers": 2}, {"head": "tied", "step_layers": 1, "lora_rank": 2, "pretrained": "embeddings"}]
)
def test_each_family_trains_from_its_folder_with_a_ratio_of_one(family, tmp_path, more):
    settings = SHORT | {
        "run.dir": tmp_path,
        "ppo.minibatches": 1,
        "policy": {"language": family[1], **more},
    }
    policy, metrics = llarp.train(settings)
    assert len(metrics) == 2
    assert max(line["kl"] for line in metrics) < 1e-6
    close(llarp.Policy.from_pretrained(tmp_path).trained_parameters(), policy.trained_parameters())


@torch.no_grad()
@pytest.mark.parametrize("with_head", [True, False])
def test_a_peft_folder_computes_what_peft_does_whole_and_cut(tmp_path, with_head):
    model, tokens = tiny_model("qwen3"), torch.randn(6, 32)
    model.name_or_path = model.model.name_or_path = saved(model, tmp_path / "base")
    before = stock(model, tokens)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(model if with_head else model.model, lora).save_pretrained(
        folder := str(tmp_path / "lora")
    )
    expected = model.model(inputs_embeds=tokens[None], output_hidden_states=True)
    close(loaded(folder).forward(tokens, [6]), expected.last_hidden_state[0])
    assert (before - expected.last_hidden_state[0]).abs().max() > 0.1
    cut = Backbone(load_language_model(folder, 2, torch.float32)[0])
    close(cut.forward(tokens, [6]), model.model.norm(expected.hidden_states[2][0]))
    assert llarp.train(SHORT | {"run.dir": tmp_path / "run", "policy.language": folder}).metrics

    config = json.loads((path := tmp_path / "lora/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"target_modules": ["k_proj"]}))
    with pytest.raises(InputError, match="does not fit its base model"):
        loaded(folder)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "would differ"),
        (
            "gpt_oss",
            {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8},
            "its attention takes s_aux",
        ),
        ("llama", {"is_causal": False}, "would differ"),
        ("bloom", {}, "cannot be a backbone"),
        ("mamba", {}, "cannot be a backbone"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused_at_load(llarp, tmp_path, name, changes, cause):
    folder = saved(tiny_model(name, **changes), tmp_path / "model")
    code, printed = llarp("train", "preset=smoke", f"policy.language={folder}")
    assert (code, cause in printed, (tmp_path / "runs").exists()) == (2, True, False)


@torch.no_grad()
def test_a_sequence_that_would_change_its_own_rotations_is_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model, tokens = (
        tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=12),
        torch.randn(13, 32),
    )
    ours = Backbone.checked(model, "phi3")
    close(ours.forward(tokens[:12], [12]), stock(model, tokens[:12]))
    with pytest.raises(InputError, match="at most 12 tokens"):
        ours.forward(tokens, [13])


def encoder(name):
    """A whole model, and its image tower."""
    torch.manual_seed(0)
    if name == "idefics3":
        return (model := tiny_model(name)), model.model.vision_model
    text = {key: TOWER[key] for key in list(TOWER)[:4]} | {"vocab_size": 8}
    fields = {"vision_config": TOWER, "text_config": text} if name in ("clip", "siglip") else TOWER
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **fields)).eval()
    return model, getattr(model, "vision_model", model)


@torch.no_grad()
@pytest.mark.parametrize("name", ["clip", "clip_vision_model", "siglip", "dinov2", "idefics3"])
def test_an_encoder_in_transformers_format_gives_its_own_features_and_trains(tmp_path, name):
    (model, tower), statistics = encoder(name), {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.6, 0.5, 0.4]}
    model.save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(**statistics).save_pretrained(tmp_path)
    frames = np.ascontiguousarray(tiny_env(2).reset(seed=0)[0]["image"][:, ::2, ::2])
    mean, deviation = map(torch.tensor, statistics.values())
    expected = tower(pixel_values=((torch.from_numpy(frames) / 255 - mean) / deviation).permute(0, 3, 1, 2))
    pooled = expected.last_hidden_state.mean(dim=1) if name == "idefics3" else expected.pooler_output
    settings = PolicySettings(vision=str(tmp_path), image_size=16)
    for output, features in (("pooled", pooled), ("tokens", expected.last_hidden_state)):
        close(Vision(settings, torch.float32, output).encode(frames, range(len(frames))), features)
    assert llarp.train(SHORT | {"run.dir": tmp_path / "run", "policy.vision": tmp_path}).metrics


@pytest.mark.slow
def test_real_dinov2_trains_and_gives_the_features_of_its_own_processor(tmp_path):
    name, frames = "facebook/dinov2-small", tiny_env(2).reset(seed=0)[0]["image"]
    assert llarp.train(SHORT | {"run.dir": tmp_path, "policy.vision": name}).metrics
    vision = Vision(PolicySettings(vision=name, image_size=frames.shape[1]), torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(name, do_resize=False, do_center_crop=False)
    expected = transformers.AutoModel.from_pretrained(name)(**processor(list(frames), return_tensors="pt"))
    close(vision.encode(frames, range(len(frames))), expected.pooler_output, atol=2e-3)


def test_an_encoder_that_masks_patches_at_random_is_refused(tmp_path):
    encoder("vit_mae")[0].save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="other features each time"):
        Vision(PolicySettings(vision=str(tmp_path), image_size=32), torch.float32)
