"""Each hook of a user's feature does what it says, alike in acting and in learning."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import metrics, weights
from tiny import (
    SMOKE,
    assert_learning_sees_what_acting_saw,
    rollouts,
    saved_llama,
    tiny_env,
    tiny_policy,
    updates,
)
from torch.testing import assert_close

import llarp
from llarp.policy.spans import Spans

WORDS = ["?", "go", "to", "sofa", "sink", "apple", "so"]
SKILLS = [("nav", "sofa"), ("nav", "sink"), ("nav", "apple")]
HOOKS = "before_adapter", "after_adapter", "embed", "entry", "name_logits", "by_skill", "summarise"


class Everything(llarp.Feature):
    """Each hook has a gain, and at 0 changes nothing. They go by a step's age and by what follows "so"."""

    skill_features = 1
    summary_width = 1

    def __init__(self, policy):
        super().__init__()
        self.gains = torch.nn.ParameterDict({f"of_{hook}": torch.zeros(()) for hook in HOOKS})
        self._backbone = policy.language.backbone
        self._so = policy.language.tokeniser.encode_after_word(" so")

    def prefill(self, cache, hidden_BD):
        rows = range(len(hidden_BD))
        tokens = self._backbone.embed(self._so * len(rows))
        read = self._backbone.prefill(tokens, [1] * len(rows), cache, appends_to=rows)
        return {"after_prompt": hidden_BD, "after_so": read.hidden_ND}

    def begin(self, trajectories):
        for trajectory in trajectories:
            trajectory.state["age"] = np.zeros((), np.float32)

    def observe(self, spans):
        for trajectory in spans.trajectories:
            trajectory.state["age"] += 1
        ages = torch.tensor([float(trajectory.state["age"]) for trajectory in spans.trajectories])
        return {"age": ages, "so": torch.stack([one.read_on["after_so"] for one in spans.instructions])}

    def before_adapter(self, encoded):
        return encoded + self.gains.of_before_adapter * encoded.flip(-1)

    def after_adapter(self, tokens_NSD, steps):
        return tokens_NSD * (1 + self.gains.of_after_adapter * steps["age"][:, None, None])

    def embed(self, steps):
        return self.gains.of_embed * steps["so"]

    def entry(self, stream_ND, steps):
        return stream_ND + self.gains.of_entry * steps["so"].flip(1)

    def name_logits(self, logits_N2A, naming, steps):
        return logits_N2A + self.gains.of_name_logits * (torch.arange(logits_N2A.shape[2]) == 1)

    def by_skill(self, steps, logits_NA):
        is_last_NA = steps["previous_skill"][:, None] == torch.arange(logits_NA.shape[1])
        return self.gains.of_by_skill * is_last_NA[..., None]

    def summarise(self, steps):
        return self.gains.of_summarise * steps["age"][:, None]


llarp.register_extension("everything", Everything)
PARTS = {"extensions": ["everything"], "head": "tied", "step_layers": 1, "own_state": False}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return saved_llama(folder, WORDS)[0], str(folder)


@pytest.fixture
def policy(llama):
    torch.manual_seed(0)
    policy = llarp.Policy(replace(SMOKE.policy, language=llama[1], **PARTS), SKILLS, precision="fp32")
    return policy.requires_grad_(False)


def second_step(policy, **gains):
    """Its decision and its spans, after `nav sofa`."""
    for hook, gain in gains.items():
        policy.everything.gains[f"of_{hook}"].fill_(gain)
    actor = llarp.Actor(policy, 1)
    for skill in (None, 0):
        image = np.random.default_rng(skill is None).integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
        decision = actor.observe({"image": image, "instruction": ["go to sink"], "holding": [0]}, {0: skill})
    return decision, Spans.latest([actor.trajectories[0]])


def stock(model, text):
    return model.model(torch.tensor([list(map(WORDS.index, text.split()))]), output_hidden_states=True)


def test_prefill_reads_on_after_each_prompt_and_leaves_the_prompt_as_it_was(llama, policy):
    texts = ["go to sink", "apple", "go to sofa"]
    for text, instruction in zip(texts, policy.language.instructions(texts), strict=True):
        *_, after_prompt, after_so = stock(llama[0], f"{text} so").last_hidden_state[0]
        expected = {"after_prompt": after_prompt, "after_so": after_so}
        assert_close(instruction.read_on, expected, atol=1e-4, rtol=1e-4)
        assert len(instruction.past_TL2HE) == len(text.split())


def test_the_hooks_of_a_steps_token_and_its_entry_equal_stock_transformers(llama, policy):
    model = llama[0]
    decision, spans = second_step(policy, before_adapter=0.5, after_adapter=0.25, embed=2, entry=3)
    so_D = stock(model, "go to sink so").last_hidden_state[0, -1]
    encoded = spans.context["features"]
    tokens = policy.adapter(encoded + 0.5 * encoded.flip(-1))[:, 0] * torch.tensor([[1.25], [1.5]]) + 2 * so_D

    def enter(_layer, arguments):
        prompt = arguments[0][0, :3]
        stream = prompt[-1] + 3 * so_D.flip(0)
        return torch.cat([prompt, stream + stream.abs().median() * tokens])[None], *arguments[1:]

    with model.model.layers[-1].register_forward_pre_hook(enter):
        expected = stock(model, "go to sink ? ?").last_hidden_state[:, -1]
    assert_close(decision.extras["hidden"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("hook", "shifts"),
    # The decoder multiplies a skill's features by policy.tied.feature_gain, and here by a weight of 0.5.
    [("name_logits", [0, 2, 0]), ("by_skill", [3 * 0.5 * 2, 0, 0])],
)
def test_the_hooks_by_skill_shift_the_tied_decoders_logits(policy, hook, shifts):
    policy.head.by_verb.weight.zero_()
    # For its one verb: the gate takes the named argument, whose one feature has that weight.
    policy.head.by_verb.bias.copy_(torch.tensor([0, 50, 0, 0.5, 0, 0]))
    plain, shifted = (second_step(policy, **{hook: gain})[0].log_probabilities_NA for gain in (0, 2))
    assert_close(shifted, (plain + torch.tensor(shifts)).log_softmax(dim=1), atol=1e-4, rtol=0)


def test_a_summary_reaches_the_tied_decoders_mlp(policy):
    summaries = []
    policy.head.from_summary.register_forward_pre_hook(lambda _, inputs: summaries.extend(inputs))
    second_step(policy, summarise=7)
    # It stands between the verb's entropy and the verb's mean feature.
    assert [summary[0, 1].item() for summary in summaries] == [7, 14]


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"memory_steps": 4, "tokens_per_frame": 2}], ids=str)
def test_learning_sees_what_acting_saw_and_trains_through_every_hook(more):
    env = tiny_env(patience=6)
    policy = tiny_policy(env, **PARTS | more)
    before = {name: gain.item() for name, gain in policy.everything.gains.items()}
    next_rollout, update = rollouts(env, policy), updates(policy, learning_rate=0.01)
    for _ in range(3):
        assert_learning_sees_what_acting_saw(policy, rollout := next_rollout(5))
        update(rollout)
    unmoved = [name for name, gain in policy.everything.gains.items() if gain.item() == before[name]]
    assert unmoved == []


def test_a_run_with_it_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"preset": "smoke", "policy": PARTS, "run.eval_episodes": 0, "run.total_steps": 24}
    settings |= {"ppo.num_envs": 2, "ppo.rollout_steps": 4}
    llarp.train(settings | {"run.dir": "whole"})
    llarp.train(settings | {"run.dir": "parts"}, [lambda *_: True])
    llarp.train(settings | {"run.dir": "parts"})
    assert (weights(Path("parts")), metrics(Path("parts"))) == (
        weights(Path("whole")),
        metrics(Path("whole")),
    )


class Unsized(llarp.Feature):
    def by_skill(self, steps, logits):
        return logits[..., None]


class Flat(llarp.Feature):
    skill_features = 1

    def by_skill(self, steps, logits):
        return logits


class RawLogits(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.layer = torch.nn.Linear(policy.language.width, len(policy.skills))

    def forward(self, hidden, tokens, spans):
        return llarp.Decision(self.layer(hidden), hidden[:, 0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["policy.head=tied", "policy.extensions=unsized"], "needs both by_skill and skill_features"),
        (["policy.head=tied", "policy.extensions=flat"], "must give the tied decoder (8, 70, 1)"),
        (["policy.head=raw_logits"], "Apply log_softmax"),
    ],
)
def test_a_likely_slip_in_a_plug_in_is_refused_with_its_mend(words, message, tmp_path):
    llarp.register_extension("unsized", Unsized)
    llarp.register_extension("flat", Flat)
    llarp.register_decoder("raw_logits", RawLogits)
    with pytest.raises(llarp.InputError, match=re.escape(message)):
        llarp.train(["preset=smoke", f"run.dir={tmp_path}", *words])
