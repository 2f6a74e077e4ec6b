"""A policy, computed the slow and plain way, and what every policy is held to."""

import json
from dataclasses import replace

import torch
from tiny import each_span, rollouts, spans_of, tiny_env, tiny_policy, whole
from torch.testing import assert_close

from llarp import Actor, Policy
from llarp.models.loading import load_language_model
from llarp.policy.decoders.base import Decision


def plain_forward(policy, spans):
    """Each episode alone and whole through stock transformers, with no cache."""
    model = load_language_model(policy.settings.language, policy.settings.layers, torch.float32)[0]
    if policy.settings.lora_rank:
        model = policy.language.model
    decisions = []
    for trajectory, start, stop in each_span(spans):
        text, alone = (
            policy.settings.prompt.format(instruction=trajectory.text),
            spans_of((trajectory, start, stop)),
        )
        words = model.embed_tokens(
            torch.tensor([*policy.language.tokeniser.start, *policy.language.tokeniser.encode(text)])
        )
        steps = policy.embed(alone.context)
        hidden = model(inputs_embeds=torch.cat([words, steps.flatten(0, 1)])[None]).last_hidden_state[0]
        read = torch.nn.functional.layer_norm(hidden[: len(words)], hidden.shape[1:])
        plain = alone.with_instructions(
            [replace(alone.instructions[0], hidden_TD=read, pooled_D=read.mean(0))]
        )
        decisions.append(policy.decode(hidden[len(words) :].view_as(steps)[start:, -1], steps[start:], plain))
    return Decision(*map(torch.cat, zip(*decisions, strict=True)))


def assert_equals_plain_forward(policy, env):
    collect = rollouts(env, policy)
    collect(5)
    spans = whole(collect(8))
    assert set(spans.start_B > 0) == {True, False}

    weights, outcomes = policy.deciding_parameters(), []
    for decision in (policy(spans), plain_forward(policy, spans)):
        loss = decision.log_probabilities_NA.exp().square().sum() + decision.values_N.sum()
        outcomes.append((decision, torch.autograd.grad(loss, weights)))
    (fast, fast_gradients), (plain, plain_gradients) = outcomes
    assert_close(fast, plain, atol=1e-3, rtol=1e-3)
    for ours, theirs in zip(fast_gradients, plain_gradients, strict=True):
        assert 0 < theirs.norm() > 1000 * (ours - theirs).norm()
    assert_close(spans.steps["value"], plain.values_N, atol=1e-3, rtol=1e-3)


def assert_each_number_counts_and_is_saved(folder, numbers, **parts):
    """`numbers` are settings of a policy with the tied decoder, as (section, key)."""
    env = tiny_env(2)
    policy = tiny_policy(env, head="tied", history=True, validity=True, **parts)
    policy.step_features.validity.examples_A.data += 30
    policy.save_pretrained(folder)
    seen = env.reset(seed=0)[0]

    def scores():
        actor = Actor(Policy.from_pretrained(folder), 2)
        steps = (None, 0), (9, 0), (17, 1), (53, 0)
        decisions = [actor.observe(seen | {"holding": [hand] * 2}, {0: s, 1: s}) for s, hand in steps]
        return torch.cat([decision.log_probabilities_NA for decision in decisions])

    saved, usual = (folder / "config.json").read_text(), scores()
    for section, key in numbers:
        changed = json.loads(saved)
        changed["settings"][section][key] *= 0.1
        (folder / "config.json").write_text(json.dumps(changed))
        assert not torch.equal(scores(), usual), key
