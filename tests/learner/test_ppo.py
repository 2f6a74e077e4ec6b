import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import ID, episode, node
from hypothesis import given
from hypothesis import strategies as st
from tiny import SMOKE, VARIANTS, collector_of, rollouts, tiny_env, tiny_policy

from language_rearrangement.errors import RunError
from llarp.policy.trajectory import Span
from llarp.ranks import Ranks
from llarp.training import ppo
from llarp.training.rollout import Segment, collect

numbers, shares = st.floats(-10, 10), st.floats(0, 1)


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=32), numbers, shares, shares)
def test_gae_equals_a_plain_loop(steps, next_value, gamma, gae_lambda):
    rewards, values = map(list, zip(*steps, strict=True))
    expected, running, following = [], 0.0, next_value
    for reward, value in reversed(steps):
        running = 0.5 * reward + gamma * following - value + gamma * gae_lambda * running
        expected.insert(0, running)
        following = value
    settings = dataclasses.replace(SMOKE.ppo, gamma=gamma, gae_lambda=gae_lambda, reward_scale=0.5)
    segment = Segment(None, 0, rewards=rewards, values=values, next_value=next_value)
    assert ppo.advantages(segment, settings) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("variant", [*VARIANTS.values(), {"core": "lstm"}, {"train_language": True}])
def test_the_ratio_is_one_before_each_update_across_resets_and_rollouts(variant):
    env = tiny_env(patience=6)
    policy, rng = tiny_policy(env, **variant), np.random.default_rng(0)
    settings = dataclasses.replace(SMOKE.ppo, learning_rate=0.01)
    next_rollout, optimiser, starts = rollouts(env, policy), ppo.make_optimiser(policy, settings), []

    def log_ratios(segments):
        skills = [skill for segment in segments for skill in segment.skills]
        now = policy([segment.span for segment in segments]).log_probabilities_NA[range(len(skills)), skills]
        return np.abs(now.detach().numpy() - np.concatenate([s.log_probabilities for s in segments]))

    for _ in range(6):
        segments = next_rollout(4).segments
        assert log_ratios(segments).max() < 1e-4
        ppo.update(policy, optimiser, segments, settings, rng, Ranks())
        assert log_ratios(segments).max() > 1e-2
        starts += [segment.start for segment in segments]
    assert starts.count(0) > 8
    assert max(starts) >= 4


def test_only_termination_is_worth_nothing_afterwards():
    at_once = episode(goal=node("AND"), instruction="done")
    never = episode(goal=node("OR"), instruction="never")
    env = tiny_env(episodes=[at_once, never], patience=5)
    policy = tiny_policy(env)
    rollout = rollouts(env, policy)(23)
    endings = set()
    for segment in rollout.segments:
        steps = len(segment.skills)
        if segment.trajectory.text == "done":
            endings.add("terminated")
            assert (steps, segment.next_value) == (1, 0)
        else:
            endings.add("time limit" if steps == 5 else "rollout's end")
            value = policy([Span(segment.trajectory, steps, steps + 1)]).values_N.item()
            assert 0 != segment.next_value == pytest.approx(value, abs=1e-4)
    assert endings == {"terminated", "time limit", "rollout's end"}
    assert rollout.steps == sum(len(segment.skills) for segment in rollout.segments)
    assert {(f.success, f.steps) for f in rollout.finished} == {(True, 1), (False, 5)}


@given(st.lists(st.integers(1, 32), min_size=1, max_size=40), st.integers(1, 8))
def test_an_epoch_visits_each_step_once_in_even_batches(lengths, count):
    pool = [ppo.Example(index, None, np.zeros(length)) for index, length in enumerate(lengths)]
    batches = ppo.minibatches(pool, count, np.random.default_rng(0))
    assert sorted(example.segment for batch in batches for example in batch) == list(range(len(pool)))
    assert all(sum(len(e.returns) for e in batch) <= sum(lengths) / count + max(lengths) for batch in batches)


def test_the_loss_is_the_clipped_objective():
    env = tiny_env(1)
    policy = tiny_policy(env)
    (segment,) = rollouts(env, policy)(4).segments
    segment.log_probabilities = list(segment.log_probabilities - np.log([2, 2, 0.5, 0.5]))
    example = ppo.Example(segment, np.array([1.0, -1, 1, -1]), np.array(segment.values) + 2)
    settings = dataclasses.replace(SMOKE.ppo, entropy_weight=0.1, verb_entropy_weight=0)
    terms = ppo.losses(policy, [example], settings)
    entropy = torch.distributions.Categorical(logits=policy([segment.span]).log_probabilities_NA).entropy()
    expected = torch.tensor([-1.2, 2, -0.5, 0.8]) + 0.5 * 2 - 0.1 * entropy
    torch.testing.assert_close(terms.loss, expected, atol=1e-3, rtol=1e-3)


def test_a_value_that_has_moved_past_the_clip_counts_as_at_it_and_gets_no_gradient():
    env = tiny_env(1)
    policy = tiny_policy(env)
    (segment,) = rollouts(env, policy)(4).segments
    now = np.array(segment.values)
    segment.values = list(now - [0.1, -0.1, 0.5, -0.5])
    example = ppo.Example(segment, np.zeros(4), now + 1)
    settings = dataclasses.replace(
        SMOKE.ppo, value_clip=0.2, value_weight=1, entropy_weight=0, verb_entropy_weight=0
    )
    loss = ppo.losses(policy, [example], settings).loss
    torch.testing.assert_close(loss, torch.tensor([1, 1, 1.3, 0.7]) ** 2 / 2, atol=1e-3, rtol=1e-3)
    weights = policy.deciding_parameters()
    gradients = (torch.autograd.grad(one, weights, retain_graph=True, allow_unused=True) for one in loss)
    assert [any(g is not None and g.any() for g in its) for its in gradients] == [True, True, False, False]


def test_training_changes_every_trained_weight_and_no_frozen_one():
    env = tiny_env()
    policy = tiny_policy(env).train()
    before = copy.deepcopy(policy.state_dict())
    next_rollout, optimiser = rollouts(env, policy), ppo.make_optimiser(policy, SMOKE.ppo)
    for _ in range(2):
        ppo.update(policy, optimiser, next_rollout(8).segments, SMOKE.ppo, np.random.default_rng(0), Ranks())
    changed = {name for name, value in policy.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if name.startswith(("adapter.", "head."))}
    assert any("running_mean" in name for name in before)


@pytest.mark.parametrize("head", ["flat", "grounded"])
def test_a_tiny_policy_learns_from_reward_to_go_where_it_is_told(head):
    places = "sofa", "sink", "brown table"
    goals = [episode([], node("AND", f"robot_at({ID[p]})"), instruction=f"go to the {p}") for p in places]
    env = tiny_env(32, episodes=goals, patience=1)
    policy, rng = tiny_policy(env, shaken=False, head=head), np.random.default_rng(0)
    settings = dataclasses.replace(
        SMOKE.ppo, learning_rate=3e-3, entropy_weight=0.05, verb_entropy_weight=0, gamma=0, epochs=2
    )
    next_rollout, optimiser, success = rollouts(env, policy), ppo.make_optimiser(policy, settings), []
    for _ in range(50):
        rollout = next_rollout(8)
        success.append(np.mean([finished.success for finished in rollout.finished]))
        ppo.update(policy, optimiser, rollout.segments, settings, rng, Ranks())
    assert success[0] < 0.25
    assert np.mean(success[-5:]) > 0.85


@pytest.mark.parametrize("variant", ["grounded", "lora and prompt"])
def test_micro_batches_and_recomputed_activations_leave_the_gradient_alone(variant):
    env = tiny_env(patience=6)
    policy = tiny_policy(env, **VARIANTS[variant])
    pool = ppo.examples(rollouts(env, policy)(12).segments, SMOKE.ppo, Ranks())
    weights = policy.deciding_parameters()
    expected = torch.autograd.grad(ppo.losses(policy, pool, SMOKE.ppo).loss.mean(), weights)

    passes = []
    policy.language.model.layers[0].mlp.act_fn.register_forward_pre_hook(
        lambda _, x: passes.append(len(x[0]))
    )
    policy.language.checkpoint_activations = True
    ppo.set_gradients(policy, pool, dataclasses.replace(SMOKE.ppo, micro_batch_tokens=40), Ranks())
    assert max(passes) <= 40
    assert sum(passes) == 2 * sum(policy.tokens_to_replay(example.segment.span) for example in pool)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=1e-5, rtol=1e-3)


def test_a_loss_that_is_not_finite_stops_before_the_weights_change():
    env = tiny_env()
    policy = tiny_policy(env)
    segments, before = rollouts(env, policy)(4).segments, copy.deepcopy(policy.state_dict())
    segments[0].rewards[0] = float("nan")
    with pytest.raises(RunError, match="not finite"):
        ppo.update(
            policy,
            ppo.make_optimiser(policy, SMOKE.ppo),
            segments,
            SMOKE.ppo,
            np.random.default_rng(0),
            Ranks(),
        )
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


def test_two_groups_take_turns_and_a_rollout_cut_short_is_still_valued():
    envs, order = [tiny_env(2, episodes=[episode(goal=node("OR"))]) for _ in range(2)], []
    policy = tiny_policy(envs[0])
    collectors = [collector_of(env, policy, seed) for seed, env in enumerate(envs)]
    for name, env in zip("ab", envs, strict=True):
        env.step = lambda skills, name=name, step=env.step: order.append(name) or step(skills)
    rollout = collect(collectors, 10, np.random.default_rng(0), is_late=lambda done: done == 3)
    assert ("".join(order), rollout.steps) == ("ababab", 12)
    values = policy([Span(segment.trajectory, 0, 4) for segment in rollout.segments]).values_N.view(4, 4)
    assert np.array([[*s.values, s.next_value] for s in rollout.segments]) == pytest.approx(
        values.detach(), abs=1e-4
    )
