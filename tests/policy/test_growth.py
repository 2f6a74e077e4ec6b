"""What a policy keeps grows no faster than its actions, its offered texts and its steps."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from tiny import FEATURED, SMOKE, bytes_kept

from llarp import Actor, Policy
from llarp.common.interface import Interface
from llarp.envs.protocol import ONE_SKILL
from llarp.policy.verbs import Verbs

SEEN = {"image": np.zeros((1, 32, 32, 3), np.uint8), "instruction": ["Go."], "holding": [0]}


def policy_of(skills, interface=None, **settings):
    return Policy(dataclasses.replace(SMOKE.policy, **settings), skills, interface=interface)


def test_a_past_step_keeps_a_few_bytes_for_each_offered_text():
    actor = Actor(policy_of(ONE_SKILL, Interface(cameras=0, offers_texts=True), head="words"), 1)
    for step in range(3):
        offered = [f"move{step} {' '.join(f'{number:03}')}" for number in range(1000)]
        actor.observe(SEEN | {"offered": [offered]}, {0: 7 if step else None}, scores=False)
    *past, latest = actor.trajectories[0].lines
    assert len(pickle.dumps(past)) < 2 * 1000 * 30
    assert len(pickle.dumps(latest)) < 1000 * 150
    assert [len(line["offered"]) for line in actor.save_row(0)[0]["lines"]] == [1, 1, 1000]


def test_an_instruction_that_keeps_changing_takes_one_slot_for_each_step_and_gives_them_back():
    actor = Actor(policy_of([("left", ""), ("right", "")]), 1)
    learned_from = []
    for step in range(20):
        actor.observe(SEEN | {"instruction": [f"{step} to go."]}, {0: step % 2 if step else None})
        learned_from.append(actor.trajectories[0])
    capacity = len(actor.store.columns["holding"])
    assert capacity - len(actor.store.free) == 20

    learned_from.clear()
    assert capacity - len(actor.store.free) == 20
    actor.trajectories.clear()
    assert sorted(actor.store.free) == list(range(capacity))


@pytest.mark.parametrize("verbs", [5, None], ids=["named", "numbered"])
def test_four_times_the_actions_take_at_most_four_times_the_weights_and_the_bytes_of_a_step(verbs):
    more, fewer = (bytes_kept(["preset=smoke", *FEATURED], count, verbs) for count in (1000, 250))
    assert (more <= 4 * fewer).all()


@pytest.mark.parametrize("verbs", [3, 90])
def test_totals_by_verb_are_the_sums_over_each_verbs_skills(verbs):
    values_NAF = torch.randn(2, 2 * verbs, 4)
    totals = Verbs([f"do{n % verbs}" for n in range(2 * verbs)]).totals
    expected_NVF = values_NAF[:, :verbs] + values_NAF[:, verbs:]
    torch.testing.assert_close(totals(values_NAF), expected_NVF)
    torch.testing.assert_close(totals(values_NAF[..., 0]), expected_NVF[..., 0])
