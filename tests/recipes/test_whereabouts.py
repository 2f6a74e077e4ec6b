"""What the policy has put down, and where."""

import numpy as np
import torch
from helpers import SKILL
from tiny import tiny_env, tiny_policy
from torch.testing import assert_close

from language_rearrangement import SKILLS
from llarp import Actor
from llarp.policy.spans import Spans
from llarp.recipes import whereabouts
from llarp.recipes.settings import TiedRecipeSettings
from llarp.storage import upgrade
from llarp.storage.checkpoint_format import under


def test_whereabouts_equal_a_look_back_over_the_episode():
    env = tiny_env(3)
    actor, seen = Actor(tiny_policy(env, head="tied", whereabouts=True), 3), env.reset(seed=0)[0]
    rng, left, held, marks = np.random.default_rng(0), {}, {}, 0
    for time in range(60):
        last = {}
        for row in range(3):
            if row not in left or rng.random() < 0.05:
                left[row], held[row], last[row] = [], None, None
            elif rng.random() < 0.3:
                last[row] = SKILL["nav sofa"]
            elif held[row] is None:
                held[row] = last[row] = SKILL[rng.choice(["pick apple", "pick pear"])]
            else:
                last[row] = SKILL[rng.choice(["place sofa", "place sink", "place chair"])]
                left[row].append((held[row], SKILLS[last[row]].argument))
                held[row] = None
        seen |= {"instruction": [f"A new sentence after {time // 7} times seven steps."] * 3}
        actor.observe(seen | {"holding": [held[row] is not None for row in range(3)]}, last)
        for row in range(3):
            steps = Spans.latest([actor.trajectories[row]]).steps
            places = {place for thing, place in left[row] if thing == held[row]}
            assert steps[whereabouts.LEFT_THERE][0].tolist() == [s.argument in places for s in SKILLS]
            assert steps[whereabouts.WAS_LEFT][0].tolist() == [n in dict(left[row]) for n in range(70)]
            marks += len(places)
    assert marks > 20


@torch.no_grad()
def test_a_thing_that_was_put_down_is_less_wanted_by_the_discount():
    def odds(discount):
        env = tiny_env(1)
        policy = tiny_policy(
            env, head="tied", whereabouts=True, tied=TiedRecipeSettings(left_discount=discount)
        )
        policy.head.by_verb.weight.zero_()
        policy.head.by_verb.bias.zero_().view(5, -1)[:, 1] = 50
        actor, seen = Actor(policy, 1), env.reset(seed=0)[0]
        for skill, holding in ((None, 0), ("pick apple", 1), ("place sofa", 0)):
            (scores,), _ = actor.observe(seen | {"holding": [holding]}, {0: SKILL.get(skill)})
        return scores[SKILL["pick apple"]] - scores[SKILL["pick pear"]]

    assert_close(odds(0) - odds(3), torch.tensor(3.0), atol=1e-3, rtol=0)


def test_an_earlier_checkpoints_table_becomes_the_same_whereabouts():
    env = tiny_env(1)
    actor, seen = Actor(tiny_policy(env, head="tied", whereabouts=True), 1), env.reset(seed=0)[0]
    actor.observe(seen | {"holding": [0]}, {0: None})
    actor.observe(seen | {"holding": [1]}, {0: SKILL["pick apple"]})
    record, tensors = actor.save_row(0)
    left_TAA, held_T1A = torch.zeros(2, 70, 70, dtype=torch.bool), torch.zeros(2, 1, 70, dtype=torch.bool)
    left_TAA[1, SKILL["pick pear"]] = torch.tensor([skill.argument == "sink" for skill in SKILLS])
    held_T1A[1, 0, SKILL["pick apple"]] = True
    old = {"0/steps/whereabouts": left_TAA, "0/steps/held_thing": held_T1A}
    new = upgrade.checkpoint({"format_version": 3, "ranks": []}, old)
    actor.load_row(
        0, record, {k: x for k, x in tensors.items() if "npy/whereabouts" not in k} | under("0/", new)
    )
    actor.refresh_cache([0])

    for skill, holding in (("place sofa", 0), ("pick pear", 1)):
        actor.observe(seen | {"holding": [holding]}, {0: SKILL[skill]})
    steps = Spans.latest([actor.trajectories[0]]).steps
    assert steps[whereabouts.LEFT_THERE][0].tolist() == [skill.argument == "sink" for skill in SKILLS]
    assert steps[whereabouts.WAS_LEFT][0].tolist() == [str(s) in ("pick apple", "pick pear") for s in SKILLS]
