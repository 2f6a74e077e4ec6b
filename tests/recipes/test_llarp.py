"""The default preset, held to what the core's tests ask of every policy."""

from unittest.mock import patch

import pairings
import pytest
from families import FAMILIES, saved, tiny_model
from meta_device import LENGTH, meta_policy, train_once
from processes import assert_kills_change_nothing
from recipes.tiny_llarp import LLARP
from references import assert_each_number_counts_and_is_saved
from tiny import (
    TIED,
    assert_learning_sees_what_acting_saw,
    bytes_kept,
    rollouts,
    tiny_env,
    tiny_policy,
    whole,
)

from llarp.config.parsing import bench_settings, train_settings

RECIPES = {"replies": True, "whereabouts": True}


def test_it_is_the_default():
    assert train_settings([]) == train_settings(["preset=llarp"])
    assert train_settings([]).run.dir == "runs/llarp"


def test_the_benchmark_of_the_words_decoder_starts_from_its_preset():
    assert bench_settings(["words"]).policy == train_settings(["preset=words"]).policy


def test_each_recipe_trains_with_every_other_part_or_is_refused_with_the_mend(tmp_path, monkeypatch):
    cases = pairings.sample(pairings.CORE | dict.fromkeys(RECIPES, pairings.SWITCH), set(RECIPES.items()))
    pairings.assert_each_trains_as_typed_or_as_its_refusal_says(cases, tmp_path, monkeypatch)


def test_their_numbers_in_the_tied_decoder_change_what_it_computes_and_are_saved(tmp_path):
    numbers = [("tied", "reply_share"), ("tied", "left_discount")]
    assert_each_number_counts_and_is_saved(tmp_path, numbers, **RECIPES)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_each_family_of_models_learning_sees_what_acting_saw(family, tmp_path):
    env = tiny_env(2, patience=3)
    policy = tiny_policy(
        env, language=saved(tiny_model(family), tmp_path), head="tied", step_layers=1, **RECIPES
    )
    assert_learning_sees_what_acting_saw(policy, rollouts(env, policy)(6))


def test_learning_sees_what_acting_saw_when_the_oldest_steps_are_forgotten():
    env = tiny_env(2, patience=30)
    policy = tiny_policy(env, **TIED, **RECIPES, memory_steps=4)
    assert_learning_sees_what_acting_saw(policy, rollout := rollouts(env, policy)(12))
    assert any(trajectory.forgotten for trajectory in whole(rollout).trajectories)


@pytest.mark.parametrize("verbs", [5, None], ids=["named", "numbered"])
def test_four_times_the_actions_take_at_most_four_times_the_weights_and_the_bytes_of_a_step(verbs):
    more, fewer = (bytes_kept([*LLARP, "policy.replies=false"], count, verbs) for count in (1000, 250))
    assert (more <= 4 * fewer).all()


def test_it_waits_for_the_device_once_a_step_and_while_new_instructions_are_prefilled():
    policy = meta_policy(tiny_env(), **TIED, **RECIPES, trust=True)
    with patch("llarp.recipes.replier.to_host", lambda x: [1] * len(x)):
        assert train_once(policy) == 2 * LENGTH


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_identical(tmp_path):
    assert_kills_change_nothing(tmp_path, 1, *LLARP)
