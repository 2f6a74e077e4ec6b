"""A reading that was carried out, and did not end the episode, gives way to the next."""

import math

import numpy as np
import pytest
import torch
from helpers import SKILL
from tiny import (
    assert_learning_sees_what_acting_saw,
    collector_of,
    newest,
    rollouts,
    tiny_env,
    tiny_policy,
    whole,
)
from torch.testing import assert_close

from language_rearrangement import SKILLS
from llarp import Actor, Policy
from llarp.common.ranks import Ranks
from llarp.policy.decoders.tied import NAME_LOGITS
from llarp.recipes.giving_way import UNTRIED
from llarp.recipes.reply import HIDDEN, LOG_WEIGHT
from llarp.recipes.settings import GivingWaySettings
from llarp.rl.collection import collect

GIVES_WAY = {"head": "tied", "step_layers": 1, "replies": True, "whereabouts": True, "gives_way": True}


def play(policy, *skills):
    """The hand is full after a pick, and until a place. Yields each step's columns and decision."""
    actor, seen, holding = Actor(policy, 1), tiny_env(1).reset(seed=0)[0], False
    for skill in (None, *skills):
        holding = skill and (skill.startswith("pick") or (holding and not skill.startswith("place")))
        decision = actor.observe(seen | {"holding": [bool(holding)]}, {0: SKILL.get(skill)})
        yield newest(actor), decision


def share_of_each_place(policy, steps):
    """From the whole vocabulary's logits after the held line: by the first token, and then by the last."""
    hidden = steps[HIDDEN][0, 1, steps[LOG_WEIGHT][0, 1].argmax()]
    logits = policy.language.backbone.logits(hidden).tolist()
    encode = policy.language.tokeniser.encode_after_word
    tokens = {skill.argument: encode(f" {skill.argument}") for skill in SKILLS if skill.verb == "place"}
    odds = {}
    for name, its in tokens.items():
        alike = sum(math.exp(logits[other[-1]]) for other in tokens.values() if other[0] == its[0])
        odds[name] = math.exp(logits[its[0]] + logits[its[-1]]) / alike
    return {name: its / sum(odds.values()) for name, its in odds.items()}


@pytest.mark.parametrize("seed", range(3))
def test_a_thing_keeps_the_share_of_the_places_where_it_has_not_been_left(seed):
    policy, rng = tiny_policy(tiny_env(1), **GIVES_WAY), np.random.default_rng(seed)
    errands = [
        (rng.choice(["apple", "pear"]), rng.choice(["sofa", "sink", "left counter"])) for _ in range(8)
    ]
    skills = [x for thing, place in errands for x in (f"pick {thing}", "nav chair", f"place {place}")]
    steps = [its for its, _ in play(policy, *skills)]
    for done in range(1, len(errands) + 1):
        expected = torch.ones(len(SKILLS))
        for thing, place in set(errands[:done]):
            held = steps[1 + 3 * errands.index((thing, place))]
            expected[SKILL[f"pick {thing}"]] -= share_of_each_place(policy, held)[place]
        assert_close(steps[3 * done][UNTRIED][0], expected, atol=1e-4, rtol=0)
    assert len(set(errands)) < len(errands), "a place must be tried twice"


def test_a_second_guess_avoids_the_first_and_goes_by_where_episodes_have_ended():
    def name_logits(**settings):
        policy = tiny_policy(tiny_env(1), **GIVES_WAY, giving_way=GivingWaySettings(**settings))
        policy.step_features["giving_way"].endings_A[SKILL["nav sink"]] = 9
        played = play(policy, "pick apple", "place sofa", "pick apple", "place chair", "pick pear")
        return [decision.extras[NAME_LOGITS][0] for _, decision in played]

    none, struck, with_habit = (
        name_logits(struck_discount=discount, habit_weight=weight)
        for discount, weight in ((0, 0), (5, 0), (0, 2))
    )
    for step in range(6):
        is_second_guess = step == 3
        at_sofa = torch.tensor([skill.argument == "sofa" for skill in SKILLS])
        assert_close(struck[step] - none[step], -5.0 * at_sofa * is_second_guess, atol=1e-4, rtol=0)
        gained = with_habit[step] - none[step]
        odds = gained[SKILL["place sink"]] - gained[SKILL["place TV stand"]]
        assert odds >= 2 * math.log(10) - 1e-3 if is_second_guess else odds == 0


def test_it_counts_where_episodes_end_with_a_full_hand_and_keeps_that_with_the_policy(tmp_path):
    env = tiny_env()
    policy = tiny_policy(env, **GIVES_WAY)
    rollout = collect([collector_of(env, policy)], 30, np.random.default_rng(0), demonstrate=True)
    policy.step_features["giving_way"].after_update(whole(rollout), None, None, Ranks())
    ends = rollout["skill"][rollout["terminated"] > 0].tolist()
    places = [SKILLS[skill].argument for skill in ends if SKILLS[skill].verb == "place"]
    policy.save_pretrained(tmp_path)
    counts = Policy.from_pretrained(tmp_path).step_features["giving_way"].endings_A.tolist()
    assert len(places) > 5
    assert {SKILLS[n].argument: x for n, x in enumerate(counts) if x} == {x: places.count(x) for x in places}


def test_learning_sees_what_acting_saw():
    env = tiny_env(patience=5)
    policy = tiny_policy(env, **GIVES_WAY)
    assert_learning_sees_what_acting_saw(policy, rollouts(env, policy)(12))


def test_without_a_reply_or_whereabouts_every_place_has_an_equal_share():
    policy = tiny_policy(tiny_env(1), head="tied", gives_way=True)
    *_, (steps, _) = play(policy, *["pick apple", "place sofa"] * 2, "pick apple", "place sink")
    places = sum(skill.verb == "place" for skill in SKILLS)
    assert_close(steps[UNTRIED][0, SKILL["pick apple"]].item(), 1 - 2 / places)
