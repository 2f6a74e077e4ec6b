"""A VLM as the policy: its own processor, tower, connector, chat template and positions."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import SMOKE, rollouts, tiny_env, tiny_policy, updates, whole
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForImageTextToText, AutoProcessor
from vlms import WORDS, saved_vlm

from llarp import Actor, InputError, Policy
from llarp.evaluation.chat.local import LocalChat
from llarp.evaluation.chat.protocol import Question

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SKILLS = [("nav", "sofa"), ("pick", "apple"), ("nav", "sink")]
INSTRUCTION = "the apple to the sink"
OWN = {"vision": "own", "layers": None, "head": "words"}


@pytest.fixture(scope="module", params=["llava", "qwen2_vl", "qwen2_5_vl"])
def vlm(request, tmp_path_factory):
    return saved_vlm(request.param, tmp_path_factory.mktemp(request.param))


def our_logits(name, frames):
    settings = dataclasses.replace(SMOKE.policy, language=name, image_size=frames.shape[1], **OWN)
    policy = Policy(settings, SKILLS, precision="fp32")
    actor = Actor(policy, 1)
    logits = []
    for frame, previous in zip(frames, [None, 1, 0], strict=False):
        seen = {"image": frame[None], "instruction": [INSTRUCTION], "holding": [0]}
        logits.append(policy.language.backbone.logits(actor.observe(seen, {0: previous}).extras["hidden"])[0])
    return torch.stack(logits), policy.settings.tokens_per_frame


@torch.no_grad()
def stock_logits(name, frames, tokens=None, **processing):
    processor = AutoProcessor.from_pretrained(name)
    processor.image_seq_len = tokens
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    turns = [{"role": "user", "content": [{"type": "text", "text": INSTRUCTION}]}]
    logits = []
    for step, answer in zip(range(len(frames)), ["pick apple", "nav sofa", ""], strict=False):
        turns.append({"role": "user", "content": [{"type": "image"}]})
        text = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(text=[text], images=[list(frames[: step + 1])], return_tensors="pt", **processing)
        logits.append(model(**inputs).logits[0, -1])
        turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    return torch.stack(logits)


def frames_of(count, size):
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def test_before_training_the_logits_are_those_of_transformers(vlm):
    ours, tokens = our_logits(vlm, frames_of(3, 32))
    torch.testing.assert_close(ours, stock_logits(vlm, frames_of(3, 32)), atol=1e-4, rtol=1e-4)
    assert (tokens, our_logits(vlm, frames_of(1, 17))[1]) == (16, 4)


def test_a_prompted_vlm_reads_one_start_token_as_in_transformers(vlm, tmp_path, monkeypatch):
    """LLaVA's template leaves it to the tokenizer, and the others here write it themselves."""
    processor = AutoProcessor.from_pretrained(folder := shutil.copytree(vlm, tmp_path / "vlm"))
    processor.tokenizer.bos_token = "<s>"
    starting = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", WORDS.index("<s>"))])
    processor.tokenizer.backend_tokenizer.post_processor = starting
    processor.save_pretrained(folder)
    chat, given = LocalChat(str(folder), True, 1, "cpu", "fp32"), {}

    def generate(**inputs):
        given.update(inputs)
        return torch.nn.functional.pad(inputs["input_ids"], (0, 1), value=WORDS.index("</s>"))

    monkeypatch.setattr(chat._model, "generate", generate)
    chat.answer([Question([("user", "pick apple")], frame := frames_of(1, 32)[0])])

    content = [{"type": "image", "image": Image.fromarray(frame)}, {"type": "text", "text": "pick apple"}]
    turns = [{"role": "user", "content": content}]
    (stock,) = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True)
    assert given["input_ids"].tolist() == [list(stock)]
    assert stock[0] == WORDS.index("<s>") != stock[1]


def test_a_prompted_model_writes_up_to_its_context_and_is_asked_nothing_longer(tmp_path, monkeypatch):
    chat, given = LocalChat(saved_vlm("llava", tmp_path), True, 100, "cpu", "fp32"), {}
    chat._model.config.text_config.max_position_embeddings = 12

    def generate(**inputs):
        given.update(inputs)
        return torch.nn.functional.pad(inputs["input_ids"], (0, 1), value=WORDS.index("</s>"))

    monkeypatch.setattr(chat._model, "generate", generate)
    # The template adds "USER :" and "ASSISTANT :".
    chat.answer([Question([("user", "pick apple")])])
    assert given["max_new_tokens"] == 12 - 6
    with pytest.raises(InputError, match=r"takes 12 tokens, and the context of agent\.model has 12"):
        chat.answer([Question([("user", "pick apple " * 4)])])


@pytest.mark.slow
def test_smolvlms_logits_are_those_of_transformers():
    frames = frames_of(2, 128)
    ours, tokens = our_logits(SMOLVLM, frames)
    small = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
    assert tokens == 4
    stock = stock_logits(SMOLVLM, frames, 4, do_image_splitting=False, **small)
    torch.testing.assert_close(ours, stock, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("encoder", "connector", "head"),
    [("frozen", "frozen", "flat"), ("lora", "trained", "words"), ("trained", "lora", "words")],
)
def test_what_is_tuned_learns_and_the_ratio_is_one_in_every_rollout(vlm, encoder, connector, head, tmp_path):
    env = tiny_env(2)
    tuning = {"tune_vision": encoder, "tune_connector": connector, "head": head}
    policy = tiny_policy(env, language=vlm, **OWN | tuning)
    before = {name: weight.clone() for name, weight in policy.named_parameters()}
    next_rollout = rollouts(env, policy)
    updates(policy)(next_rollout(2))

    spans = whole(next_rollout(2))
    again = policy(spans).log_probability(spans.steps["skill"])
    torch.testing.assert_close(again, spans.steps["log_probability"], atol=1e-4, rtol=1e-4)
    changed = [name for name, weight in policy.named_parameters() if not weight.equal(before[name])]
    for part, how in (("vision.", encoder), ("adapter.", connector), ("language.", "frozen")):
        is_lora = {"lora_" in name for name in changed if name.startswith(part)}
        assert is_lora == {"frozen": set(), "lora": {True}, "trained": {False}}[how]

    policy.save_pretrained(tmp_path)
    seen = env.reset(seed=1)[0]
    values = [
        Actor(p, 2).observe(seen, {0: None}).values_N for p in (policy, Policy.from_pretrained(tmp_path))
    ]
    torch.testing.assert_close(*values)


def test_a_random_connector_is_the_only_thing_that_its_control_changes(vlm):
    own, control = (
        dict(
            tiny_policy(
                tiny_env(1), False, language=vlm, random_connector=is_random, **OWN
            ).named_parameters()
        )
        for is_random in (False, True)
    )
    pretrained = [name for name in own if name.startswith(("vision.", "adapter.", "language."))]
    assert {name.partition(".")[0] for name in pretrained if not own[name].equal(control[name])} == {
        "adapter"
    }


def test_a_frozen_random_connector_and_qwens_positions_come_out_the_same_in_every_layout(vlm, tmp_path):
    env = tiny_env(1)
    bare = {"language": vlm, "random_connector": True, "tune_connector": "frozen", "step_prompt": "{frame}"}
    tiny_policy(env, False, **OWN | bare | {"head": "flat"}).save_pretrained(tmp_path)
    policies = Policy.from_pretrained(tmp_path), tiny_policy(env, False, **OWN | bare)
    torch.testing.assert_close(
        *(Actor(p, 1).observe(env.reset(seed=0)[0], {0: None}).extras["hidden"] for p in policies)
    )


def test_own_vision_needs_a_vlm():
    with pytest.raises(InputError, match="needs a VLM"):
        tiny_policy(tiny_env(1), **OWN)


def test_a_recurring_frame_is_encoded_once_and_alike_in_any_batch():
    frames = frames_of(3, 32)
    vision = tiny_policy(tiny_env(1), frame_cache_mb=1).vision
    encoded = []
    vision.register_forward_hook(lambda _, given, __: encoded.append(len(given[0])))
    together = vision.encode(frames, [0, 1, 0])
    assert vision.encode(frames, [2, 1])[1].equal(together[1])
    assert encoded == [1, 1, 1]
    torch.testing.assert_close(together, tiny_policy(tiny_env(1)).vision.encode(frames, [0, 1, 0]))
