import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import ID, episode, node
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    VARIANTS,
    collectors_of,
    objective_of,
    rollouts,
    spans_of,
    tiny_env,
    tiny_policy,
    updates,
    whole,
)

from llarp.rl.collection import collect
from llarp.rl.ppo import minibatches
from llarp.rl.rollout import Rollout, Segment
from llarp_base.errors import RunError

numbers, shares = st.floats(-10, 10), st.floats(0, 1)
episodes = st.tuples(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=8), numbers, st.booleans())


@given(st.lists(episodes, min_size=1, max_size=4), shares, shares)
def test_gae_equals_a_plain_loop_over_each_episode(played, gamma, gae_lambda):
    table, expected = [], []
    for steps, last_value, terminated in played:
        estimates, running, following = [], 0.0, 0.0 if terminated else last_value
        for reward, value in reversed(steps):
            running = 0.5 * reward + gamma * following - value + gamma * gae_lambda * running
            estimates.insert(0, running)
            following = value
        expected += [*estimates, 0]
        table += [(1, *step, terminated and n == len(steps)) for n, step in enumerate(steps, 1)]
        table.append((0, 0, last_value, 0))
    rollout = Rollout(len(table) - 1, 1, torch.device("cpu"))
    for name, column in zip(("acted", "reward", "value", "terminated"), torch.tensor(table).T, strict=True):
        rollout[name][:, 0] = column
    objective = objective_of(None, gamma=gamma, gae_lambda=gae_lambda, reward_scale=0.5)
    assert objective.advantages(rollout)[:, 0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("variant", [*VARIANTS.values(), {"core": "lstm"}, {"train_language": True}])
def test_the_ratio_is_one_before_each_update_across_resets_and_rollouts(variant):
    env = tiny_env(patience=6)
    policy = tiny_policy(env, **variant)
    next_rollout, update, starts = rollouts(env, policy), updates(policy, learning_rate=0.01), []

    def log_ratios(rollout):
        spans = whole(rollout)
        now = policy(spans).log_probabilities_NA.gather(1, spans.steps["skill"][:, None])[:, 0]
        return (now - spans.steps["log_probability"]).abs()

    for _ in range(6):
        rollout = next_rollout(4)
        assert log_ratios(rollout).max() < 1e-4
        update(rollout)
        assert log_ratios(rollout).max() > 1e-2
        starts += [segment.start for segment in rollout.segments]
    assert starts.count(0) > 8
    assert max(starts) >= 4


def test_only_termination_is_worth_nothing_afterwards():
    at_once = episode(goal=node("AND"), instruction="done")
    never = episode(goal=node("OR"), instruction="never")
    env = tiny_env(episodes=[at_once, never], patience=5)
    policy = tiny_policy(env, head="flat")
    rollout = rollouts(env, policy)(23)
    objective_of(policy, gamma=1, gae_lambda=0, reward_scale=0).add_targets(rollout)
    endings = set()
    for segment in rollout.segments:
        steps, afterwards = segment.length, rollout.spans([segment]).steps["return"][-1].item()
        if segment.trajectory.text == "done":
            endings.add("terminated")
            assert (steps, afterwards) == (1, 0)
        else:
            endings.add("time limit" if steps == 5 else "rollout's end")
            value = policy(spans_of((segment.trajectory, steps, steps + 1))).values_N.item()
            assert 0 != afterwards == pytest.approx(value, abs=1e-4)
    assert endings == {"terminated", "time limit", "rollout's end"}
    assert rollout.steps == sum(segment.length for segment in rollout.segments) == rollout["acted"].sum()
    assert {(f.success, f.steps) for f in rollout.finished} == {(True, 1), (False, 5)}


@given(st.lists(st.integers(1, 32), min_size=1, max_size=40), st.integers(1, 8))
def test_an_epoch_visits_each_step_once_in_even_batches(lengths, count):
    segments = [Segment(None, 0, row, 0, length) for row, length in enumerate(lengths)]
    batches = minibatches(segments, count, np.random.default_rng(0))
    assert sorted(segment.row for batch in batches for segment in batch) == list(range(len(segments)))
    assert all(sum(s.length for s in batch) <= sum(lengths) / count + max(lengths) for batch in batches)


@pytest.fixture
def four_steps():
    env = tiny_env(1)
    policy = tiny_policy(env, head="flat")
    return policy, whole(rollouts(env, policy)(4))


def test_the_loss_is_the_clipped_objective(four_steps):
    policy, spans = four_steps
    spans.steps["log_probability"] -= torch.tensor([2, 2, 0.5, 0.5]).log()
    spans.steps.update({"advantage": torch.tensor([1.0, -1, 1, -1]), "return": spans.steps["value"] + 2})
    terms = objective_of(policy, entropy_weight=0.1, verb_entropy_weight=0).losses(spans, policy(spans))
    entropy = torch.distributions.Categorical(logits=policy(spans).log_probabilities_NA).entropy()
    expected = torch.tensor([-1.2, 2, -0.5, 0.8]) + 0.5 * 2 - 0.1 * entropy
    torch.testing.assert_close(terms["loss"], expected, atol=1e-3, rtol=1e-3)


def test_a_value_that_has_moved_past_the_clip_counts_as_at_it_and_gets_no_gradient(four_steps):
    policy, spans = four_steps
    now = spans.steps["value"]
    moved = now - torch.tensor([0.1, -0.1, 0.5, -0.5])
    spans.steps.update({"value": moved, "advantage": torch.zeros(4), "return": now + 1})
    objective = objective_of(policy, value_clip=0.2, value_weight=1, entropy_weight=0, verb_entropy_weight=0)
    loss = objective.losses(spans, policy(spans))["loss"]
    torch.testing.assert_close(loss, torch.tensor([1, 1, 1.3, 0.7]) ** 2 / 2, atol=1e-3, rtol=1e-3)
    weights = policy.deciding_parameters()
    gradients = (torch.autograd.grad(one, weights, retain_graph=True, allow_unused=True) for one in loss)
    assert [any(g is not None and g.any() for g in its) for its in gradients] == [True, True, False, False]


def test_training_changes_every_trained_weight_and_no_frozen_one():
    env = tiny_env()
    policy = tiny_policy(env).train()
    before = copy.deepcopy(policy.state_dict())
    next_rollout, update = rollouts(env, policy), updates(policy)
    for _ in range(2):
        update(next_rollout(8))
    changed = {name for name, value in policy.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if name.startswith(("adapter.", "step_embeddings.", "head."))}
    assert any("running_mean" in name for name in before)


@pytest.mark.parametrize("head", ["flat", "tied"])
def test_a_tiny_policy_learns_from_reward_to_go_where_it_is_told(head):
    places = "sofa", "sink", "brown table"
    goals = [episode([], node("AND", f"robot_at({ID[p]})"), instruction=f"go to the {p}") for p in places]
    env = tiny_env(32, episodes=goals, patience=1)
    policy = tiny_policy(env, shaken=False, head=head)
    update = updates(
        policy, learning_rate=3e-3, entropy_weight=0.05, verb_entropy_weight=0, gamma=0, epochs=2
    )
    next_rollout, success = rollouts(env, policy), []
    for _ in range(50):
        rollout = next_rollout(8)
        success.append(np.mean([finished.success for finished in rollout.finished]))
        update(rollout)
    assert success[0] < 0.25
    assert np.mean(success[-5:]) > 0.85


@pytest.mark.parametrize("variant", ["tied decoder", "lora and prompt"])
def test_micro_batches_and_recomputed_activations_leave_the_gradient_alone(variant):
    env = tiny_env(patience=6)
    policy = tiny_policy(env, **VARIANTS[variant])
    rollout, objective = rollouts(env, policy)(12), objective_of(policy, micro_batch_tokens=40)
    objective.add_targets(rollout)
    spans, weights = whole(rollout), policy.deciding_parameters()
    expected = torch.autograd.grad(objective.losses(spans, policy(spans))["loss"].mean(), weights)

    passes = []
    policy.language.model.layers[0].mlp.act_fn.register_forward_pre_hook(
        lambda _, x: passes.append(len(x[0]))
    )
    policy.language.backbone.recomputes = True
    objective.set_gradients(rollout, rollout.segments)
    assert max(passes) <= 40
    words = sum(len(policy.language.tokens(trajectory.text)) for trajectory in spans.trajectories)
    assert sum(passes) == 2 * (spans.stop_B.sum() + words * policy.language.is_trained)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=1e-5, rtol=1e-3)


def test_uneven_episodes_hold_no_more_memory_in_a_backward_pass_than_even_ones():
    env = tiny_env(48)
    policy = tiny_policy(env)
    rollout, objective = rollouts(env, policy)(24), objective_of(policy, micro_batch_tokens=320)
    objective.add_targets(rollout)
    long = [segment for segment in rollout.segments if segment.length == 24]
    uneven = long[:1] + [dataclasses.replace(segment, length=2) for segment in long[1:]]

    def most_held(segments):
        passes = []

        def note(tensor):
            passes[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hook = policy.register_forward_pre_hook(lambda *_: passes.append({}))
        with hook, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            objective.set_gradients(rollout, segments)
        return max(sum(held.values()) for held in passes)

    assert len(uneven) > 40
    assert most_held(uneven) <= most_held(long)


def test_a_loss_that_is_not_finite_stops_before_the_weights_change():
    env = tiny_env()
    policy = tiny_policy(env)
    rollout, before = rollouts(env, policy)(4), copy.deepcopy(policy.state_dict())
    rollout["reward"][0, 0] = float("nan")
    with pytest.raises(RunError, match="not finite"):
        updates(policy)(rollout)
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


def test_two_groups_take_turns_and_a_rollout_cut_short_is_still_valued():
    envs, order = [tiny_env(2, episodes=[episode(goal=node("OR"))]) for _ in range(2)], []
    policy = tiny_policy(envs[0])
    collectors = collectors_of(envs, policy)
    for name, env in zip("ab", envs, strict=True):
        env.step = lambda skills, name=name, step=env.step: order.append(name) or step(skills)
    rollout = collect(collectors, 10, np.random.default_rng(0), is_late=lambda done: done == 3)
    assert ("".join(order), rollout.steps) == ("ababab", 12)
    values = policy(spans_of(*((segment.trajectory, 0, 4) for segment in rollout.segments))).values_N.view(
        4, 4
    )
    torch.testing.assert_close(rollout["value"][:4].T, values, atol=1e-4, rtol=0)


def test_the_store_of_steps_stays_bounded_and_keeps_a_rollout_for_as_long_as_it_is_held():
    env = tiny_env(patience=3)
    policy = tiny_policy(env, head="flat")
    next_rollout = rollouts(env, policy)
    held = next_rollout(8)
    features = whole(held).steps["features"]
    for _ in range(20):
        next_rollout(8)
    assert torch.equal(whole(held).steps["features"], features)
    assert len(held.segments[0].trajectory.slots.store.columns["features"]) <= 4 * 4 * 8
