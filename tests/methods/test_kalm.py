import dataclasses
import itertools
import json
import math
import random

import numpy as np
import pytest
import torch
from helpers import SKILL, episode, task_of
from hypothesis import given, settings
from hypothesis import strategies as st

from language_rearrangement import SKILLS, evaluation_episodes, training_episodes
from language_rearrangement.catalogue import CATEGORIES, PLACE, RECEPTACLES
from llarp.methods.kalm import imagination, offline
from llarp.methods.kalm.comparison import new_goals
from llarp.methods.kalm.naming import NamingWorldModel
from llarp.methods.kalm.networks import Pointer
from llarp.methods.kalm.rollouts import Rollout, played, replayed
from llarp.methods.kalm.settings import GroundingSettings, OfflineSettings
from llarp.methods.kalm.symbols import FIRST_OBJECT, HELD, SIZES
from llarp.methods.kalm.world_model import TASKS, Item, WorldModel

TINY = GroundingSettings(
    model="random:tiny", layers=None, train_embeddings=True, epochs=160, learning_rate=1e-2
)
APPLE = 7 + CATEGORIES.index("apple")
MOVE = played(episode())


def tiny_model(kind=WorldModel):
    torch.manual_seed(0)
    return kind(TINY)


def test_symbols_follow_a_move():
    table, sofa = PLACE["black table"], PLACE["sofa"]
    assert [(s[0], s[1], s[APPLE]) for s in MOVE.states] == [
        (16, len(CATEGORIES), RECEPTACLES.index(table)),
        (table, len(CATEGORIES), RECEPTACLES.index(table)),
        (table, CATEGORIES.index("apple"), len(RECEPTACLES)),
        (sofa, CATEGORIES.index("apple"), len(RECEPTACLES)),
        (sofa, len(CATEGORIES), RECEPTACLES.index(sofa)),
    ]
    assert MOVE.rewards == pytest.approx([4.99, 4.99, 4.99, 14.99])


@settings(max_examples=30)
@given(st.integers(0, 999))
def test_a_faithful_imagination_earns_the_simulators_rewards(number):
    real, task = played(its := training_episodes(1000)[number]), task_of(its)
    imagined = Rollout.at_start_of(task)
    for skill, state in zip(real.skills, real.states[1:], strict=True):
        imagined.take(task, skill, state)
    assert (imagined, imagined.success) == (real, True)


def test_random_rollouts_fall_evenly_on_the_families():
    episodes = list(training_episodes(150))
    spoiled = [its.family for its in episodes if played(its, 0.2) != played(its)]
    assert 15 <= len(spoiled) <= 45
    assert len(set(spoiled)) >= 5


def test_a_teleport_is_rewarded_as_imagined_and_exposed_by_the_replay():
    imagined = Rollout.at_start_of(task := task_of(episode()))
    imagined.take(task, SKILL["pick cup"], MOVE.states[0])
    imagined.take(task, SKILL["nav sofa"], MOVE.states[-1])
    # Success, and two subgoals: being near the apple with an empty hand, and its being on the sofa.
    assert (imagined.rewards, imagined.success) == (pytest.approx([-0.11, 19.99]), True)
    found = replayed(episode(), imagined.skills, imagined.states)
    assert found == {"legal steps": 0.5, "states foreseen": 0.5, "wholly legal": False, "true success": False}
    assert set(replayed(episode(), MOVE.skills, MOVE.states).values()) == {1}


def test_each_task_has_its_own_targets_and_gives_none_of_them_away():
    model, (s0, s1, s2, s3, s4), (a0, a1, a2, a3) = tiny_model(), MOVE.states, MOVE.skills
    goal = model._words(f" {MOVE.goal}")
    expected = {
        "generation": ([s0], [a0, s1, a1, s2, a2, s3, a3, s4]),
        "dynamics": ([s2, a2], [s3]),
        "consequence": ([s0], [s4]),
        "explanation": ([s0, a0, s1, a1, s2, a2, s3, a3, s4], goal),
    }
    for task, (given_items, targets) in expected.items():
        items = model.posed(task, MOVE, step=2)
        assert [i.value for i in items if not i.is_target and i.kind != "word"] == given_items
        assert [i.value for i in items if i.is_target] == targets
        said = [i.value for i in items if not i.is_target and i.kind == "word"]
        assert (said[-len(goal) :] == goal) == (task in ("generation", "consequence"))


def test_the_loss_of_a_model_that_knows_nothing_by_hand():
    model = tiny_model()
    for head in (model.skill_out, model.state_out, model.staying, model.whole.model.norm):
        for weight in head.parameters():
            weight.data.zero_()
    losses = model.losses([model.posed(task, MOVE, 0) for task in TASKS])
    state, skill, word = sum(map(math.log, SIZES)), math.log(70), math.log(4096)
    assert {kind: loss.item() for kind, loss in losses.items()} == pytest.approx(
        {"state": state, "skill": skill, "word": word, "total": state / 2 + skill / 2 + word}
    )


@pytest.mark.parametrize("kind", [WorldModel, NamingWorldModel])
def test_a_grounded_model_imagines_the_rollout_of_each_goal_and_stops_at_it(kind):
    pear = episode([("apple", "sink")], instruction="The other apple too, and do be quick about it.", seed=1)
    model, real, logged = tiny_model(kind), [MOVE, played(pear)], []
    imagination.ground(model, real * 2, TINY, random.Random(0), False, logged.append)
    assert imagination.imagine(model, [episode(), pear], most_steps=9) == real
    assert [len(rollout.skills) for rollout in imagination.imagine(model, [episode()], most_steps=2)] == [2]
    astray = dataclasses.replace(MOVE, states=[*MOVE.states[:2], *MOVE.states[1:-1]])
    assert [imagination.is_consistent(model, rollout) for rollout in (MOVE, astray)] == [True, False]
    for loss in ("grounding/state_loss", "grounding/skill_loss", "grounding/word_loss"):
        assert logged[-1][loss] < logged[0][loss] / 2


@pytest.mark.parametrize(
    ("rate", "head_rate", "moved"),
    [(0, 1e-2, {"heads"}), (1e-2, 0, {"layers"}), (1e-2, None, {"heads", "layers"}), (0, None, set())],
)
def test_the_heads_learn_at_their_own_rate_or_else_at_the_models(rate, head_rate, moved):
    model, plan = tiny_model(), dataclasses.replace(TINY, epochs=1, learning_rate=rate, head_rate=head_rate)
    first = {name: weight.clone() for name, weight in model.named_parameters()}
    imagination.ground(model, [MOVE] * 4, plan, random.Random(0), False, lambda _: None)
    changed = [name for name, weight in model.named_parameters() if not weight.equal(first[name])]
    assert {"layers" if name.startswith("whole.") else "heads" for name in changed} == moved


@settings(max_examples=15)
@given(st.permutations(range(len(CATEGORIES))), st.integers(0, len(MOVE.skills) - 1))
def test_naming_heads_tell_categories_apart_by_their_names_alone(order, step):
    """Category `order[n]` becomes category n, name and all, and every chance follows it."""
    model, state, skill = tiny_model(NamingWorldModel), MOVE.states[step], MOVE.skills[step]
    for head in (model.informed, model.state_out, model.staying):
        torch.nn.init.normal_(head.weight, std=0.1)
    picks, hands = [SKILL[f"pick {name}"] for name in CATEGORIES], [*order, len(CATEGORIES)]
    skills = [picks[order[picks.index(n)]] if n in picks else n for n in range(len(SKILLS))]
    fields = [*range(FIRST_OBJECT), *(FIRST_OBJECT + n for n in order)]

    @torch.no_grad()
    def chances(state, skill):
        items = [Item("state", state), Item("skill", skill)]
        hidden = model.backbone.forward(model.embed(items), [2])
        return model.skill_logits(hidden[:1], [state])[0], model.state_logits(hidden[1:], [state])[0]

    of_skills, of_fields = chances(state, skill)
    of_fields[HELD] = of_fields[HELD, hands]
    renamed = [state[n] for n in fields]
    renamed[HELD] = hands.index(state[HELD])
    model.names_CD = model.names_CD[order]
    found = chances(tuple(renamed), skills.index(skill))
    torch.testing.assert_close(found, (of_skills[skills], of_fields[fields]), atol=1e-4, rtol=1e-4)


def test_the_cql_loss_by_hand():
    q, online, target = torch.tensor([[[1.0, 2], [0, 0]], [[5, 3], [9, 9]], [[2, 100], [9, 9]]])
    batch = offline.Transitions(
        None, None, torch.tensor([0, 1]), torch.tensor([0.5, 3]), None, torch.tensor([False, True])
    )
    # The targets are 0.5 + 0.5 * 2, by the online network's choice, and 3, since that episode has ended.
    huber = (0.5 * 0.5**2 + (3 - 0.5)) / 2
    conservative = (math.log(math.e + math.e**2) - 1 + math.log(2)) / 2
    assert offline.cql_loss(q, online, target, batch, 0.5, 10).item() == pytest.approx(
        huber + 10 * conservative
    )


@pytest.mark.parametrize(("algorithm", "chosen"), [("bc", 1), ("cql", 2)])
def test_cloning_follows_the_majority_and_cql_the_delayed_reward(algorithm, chosen):
    s0, s1, s2, s3, _ = MOVE.states
    rollouts = [Rollout("a", [s0, s1], [1], [0], True)] * 3 + [
        Rollout("a", [s0, s2, s3], [2, 3], [0, 50], True)
    ] * 2
    plan = OfflineSettings(updates=150, bc_batch=32, cql_batch=32, cql_weight=1, target_every=10)
    network = offline.train(
        algorithm, rollouts, lambda texts: np.ones((len(texts), 2), "f"), plan, 0, torch.device("cpu")
    )
    assert network(torch.ones(1, 2), torch.tensor([s0])).argmax() == chosen


def test_a_pointer_walks_to_an_object_in_a_place_where_it_never_saw_that_object():
    places, names = ["sofa", "sink", "black table", "TV stand"], ["apple", "cup", "pear", "bowl"]

    def embed(texts):
        return np.eye(4, dtype="f")[[names.index(text) for text in texts]][:, None]

    def fetching(name, where):
        rollout = Rollout.at_start_of(task_of(episode(list(zip(names, where, strict=True)))))
        return Rollout(name, rollout.states * 2, [SKILL[f"nav {where[names.index(name)]}"]], [0], True)

    seen, unseen = [], []
    for where in itertools.permutations(places):
        for name in names:
            (unseen if (name, where[0]) == ("apple", "sofa") else seen).append(fetching(name, where))
    plan = OfflineSettings(network="pointer", updates=250, bc_batch=32, bc_rate=4e-3, annealed=True)
    network = offline.train("bc", seen, embed, plan, 0, torch.device("cpu"))
    states = torch.tensor([rollout.states[0] for rollout in unseen])
    chosen = network(torch.from_numpy(embed(["apple"] * 6)), states, states).argmax(dim=1)
    assert chosen.tolist() == [SKILL["nav sofa"]] * 6


def test_a_pointers_scores_do_not_depend_on_the_longer_goals_in_its_batch():
    torch.manual_seed(0)
    goals, states = torch.randn(2, 5, 8), torch.tensor(MOVE.states[:2])
    goals[0, 3:] = 0
    network = Pointer(goals)
    alone = network(goals[:1, :3], states[:1], states[:1])
    torch.testing.assert_close(network(goals, states, states)[:1], alone)


def test_the_command_keeps_imagined_goals_apart_and_labels_its_policies(llarp, tmp_path):
    words = "kalm", "preset=smoke", "run.dir=run", "data.new_splits=[context,novel_objects]"
    assert llarp(*words)[0] == 0
    goals = [rollout["goal"] for rollout in json.loads((tmp_path / "run/imagined.json").read_text())["data"]]
    assert goals == [e.instruction for e in new_goals(["context", "novel_objects"], 6, seed=1)]
    assert goals[0] != evaluation_episodes("context", 1)[0].instruction
    tables = json.loads((tmp_path / "run/tables.json").read_text())["tables"]
    assert [list(rows)[:2] for rows in tables.values()] == [
        ["context", "novel_objects"],
        ["BC: real", "BC: real + imagined"],
    ]
    _, printed = llarp("report", "run/cql-imagined-0")
    assert all(note in printed for note in ("Privileged", "Trained on context, novel_objects"))
    assert "Trained on" not in llarp("report", "run/bc-real-0")[1]
    code, printed = llarp(*words)
    assert (code, "Working on" in printed) == (0, False)


def test_only_the_rollouts_that_the_model_confirms_join_the_consistent_source(llarp, monkeypatch):
    verdicts, sizes, train = itertools.cycle([True, False, False]), [], offline.train
    monkeypatch.setattr(imagination, "is_consistent", lambda *_: next(verdicts))
    monkeypatch.setattr(offline, "train", lambda *given: sizes.append(len(given[1])) or train(*given))
    words = "data.consistent=true", "offline.network=pointer", "grounding.heads=names"
    code, printed = llarp("kalm", "preset=smoke", *words)
    assert (code, "The 2 consistent ones" in printed) == (0, True)
    assert sizes == [16, 16 + 6, 16 + 2, 16 + 6] * 2
