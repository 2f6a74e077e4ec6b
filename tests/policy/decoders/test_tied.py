"""The tied decoder, and what feeds it: late entry, the preamble, history, validity and relevance."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from families import WORDS, saved, tiny_model
from processes import metrics as logged
from processes import weights
from references import assert_each_number_counts_and_is_saved
from rich.console import Console
from tiny import (
    FEATURED,
    SMOKE,
    TIED,
    as_mapping,
    each_span,
    rollouts,
    spans_of,
    tiny_env,
    tiny_policy,
    whole,
)
from torch.testing import assert_close

import llarp
from language_rearrangement import SKILLS, training_episodes
from language_rearrangement.worlds.builtin import BuiltinWorld
from llarp import Actor, Policy
from llarp.common.ranks import Ranks
from llarp.config.parsing import train_settings
from llarp.models.attention import origins
from llarp.models.backbone import Backbone
from llarp.models.loading import load_causal_model
from llarp.policy.decoders import evidence, tied
from llarp.policy.features import history, relevance, validity
from llarp.policy.features.settings import TiedFeatureSettings, ValiditySettings
from llarp.policy.spans import Spans
from llarp.training.learner import Learner

RUN = {"preset": "smoke", "run.eval_episodes": 0, "policy.preamble": TIED["preamble"]} | as_mapping(FEATURED)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock_decision(policy, model, span):
    """One text through stock transformers. A hook puts the steps' tokens into the last layer."""
    trajectory, start, stop = span
    names = ", ".join(dict.fromkeys(skill.argument for skill in SKILLS))
    words = [0, *policy.language.tokeniser.encode(f"With {names}: {trajectory.text}")]
    tokens = policy.embed(spans_of(span).context)

    def enter(_layer, arguments):
        (read,) = arguments[0][:, : len(words)]
        return (torch.cat([read, read[-1] + read[-1].abs().median() * tokens[:, 0]])[None], *arguments[1:])

    with model.layers[-1].register_forward_pre_hook(enter):
        (hidden,) = model(torch.tensor([words + [0] * stop]), use_cache=False).last_hidden_state
    return policy.decode(hidden[len(words) + start :], tokens[start:], spans_of(span))


def test_late_entry_after_a_preamble_equals_stock_in_acting_learning_and_gradients():
    policy = tiny_policy(env := tiny_env(patience=7), **TIED)
    model = load_causal_model("random:tiny", torch.float32, "")[0].model.requires_grad_(False)
    (collect := rollouts(env, policy))(5)
    spans = whole(collect(8))
    assert set(spans.start_B > 0) == {True, False}
    ours = policy(spans)
    stock = [
        torch.cat(part)
        for part in zip(*(stock_decision(policy, model, s) for s in each_span(spans)), strict=True)
    ]
    assert_close(list(ours), stock, atol=1e-3, rtol=1e-3)
    assert_close(spans.steps["value"], stock[1], atol=1e-3, rtol=1e-3)
    assert_close(ours[0].exp().sum(dim=1), torch.ones(len(ours[0])))
    losses = (scores.exp().square().sum() + values.sum() for scores, values in (ours, stock))
    gradients = (torch.autograd.grad(loss, policy.deciding_parameters()) for loss in losses)
    for got, expected in zip(*gradients, strict=True):
        assert 0 < expected.norm() > 1000 * (got - expected).norm()


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_named_argument_follows_the_models_own_output_layer_whatever_the_free_choice_learned(family):
    model = tiny_model(family, tie_word_embeddings=False)
    skills = [("take", f"{word} {kind}") for word in WORDS[1:6] for kind in WORDS[1:3]] + [("wait", "")]
    settings = replace(SMOKE.policy, head="tied", language=saved(model, Path("model")))
    policy, env = Policy(settings, skills), tiny_env(1)
    policy.head.by_verb.weight.zero_()
    policy.head.by_verb.bias.view(2, 3)[:, 1] = 50
    policy.head.free.bias.normal_(std=5)
    decision = Actor(policy, 1).observe(env.reset(seed=0)[0], {0: None})

    said = model.lm_head(decision.extras["hidden"][0])
    said = (cap := getattr(model.config, "final_logit_softcapping", 1e4)) * (said / cap).tanh()
    said -= 0.5 * model(torch.tensor([policy.language.tokens("") or [0]])).logits[0, -1]
    by_token = decision.log_probabilities_NA[0, :10].softmax(dim=0).view(5, 2).sum(dim=1)
    assert_close(by_token, said[1:6].softmax(dim=0), atol=1e-4, rtol=1e-3)


def remembered(skills, hands):
    """`history.FEATURES` after `skills`, by looking back. `hands` has the hand before each, and then now."""
    changes = [time for time in range(len(skills)) if hands[time] != hands[time + 1]]
    verbs, since = [SKILLS[s].verb for s in skills], max(changes, default=-1) + 1

    def latest(time):
        return {SKILLS[s].verb: s for s in skills[: time + 1]}.values()

    now = [SKILLS[skill] for skill in latest(len(skills))]
    return [
        set(skills),
        set(skills[since:]),
        {skill for time, skill in enumerate(skills) if len(set(verbs[time:])) == 1},
        {skills[time] for time in changes},
        set(latest(len(skills))),
        {skill for time in changes if hands[time + 1] for skill in latest(time)},
        {s for time in range(since, len(skills)) for s in latest(time) if SKILLS[s].verb != verbs[time]},
        {n for n, s in enumerate(SKILLS) if skills and s.argument == SKILLS[skills[-1]].argument},
        {n for n, s in enumerate(SKILLS) if any(s.argument == o.argument and s.verb != o.verb for o in now)},
    ]


@pytest.mark.parametrize("most", [None, 3])
def test_history_and_what_each_skill_led_to_equal_a_look_back_over_the_episode(most):
    policy = tiny_policy(env := tiny_env(3), **TIED, tied=replace(SMOKE.policy.tied, most_sightings=most))
    seen = env.reset(seed=0)[0]
    policy.step_features.validity.examples_A.data += 100
    actor, rng, past = Actor(policy, 3), np.random.default_rng(0), {}
    for _ in range(40):
        hands, images = rng.integers(2, size=3), rng.integers(256, size=seen["image"].shape, dtype=np.uint8)
        goes_on = [row in past and rng.random() < 0.9 for row in range(3)]
        last = {
            row: int(rng.choice([4, 9, 13, 16, 17, 53, 57, 60])) if goes_on[row] else None for row in range(3)
        }
        actor.observe(seen | {"holding": hands, "image": images}, last)
        for row, skill in last.items():
            steps = Spans.latest([actor.trajectories[row]]).steps
            past[row] = [*past.get(row, []) * goes_on[row], (skill, hands[row], steps["chances"][0])]
            (_, *skills), held, (_, *chances) = zip(*past[row], strict=True)
            assert [set(x.nonzero()[:, 0].tolist()) for x in steps["history"][0].T] == remembered(
                skills, held
            )

            expected = torch.zeros(70, 70)
            last_uses = {used: time for time, used in enumerate(skills)}
            for used, time in sorted(last_uses.items(), key=lambda use: -use[1])[:most]:
                expected[used] = chances[time]
                for later in skills[time:]:
                    if later != used and SKILLS[later].verb == SKILLS[used].verb:
                        break
                    expected[used, later] = 0
            led_to = torch.zeros(70, 70).index_add(
                0, steps["sighted_after"][0] % 70, steps["sighted"][0].float()
            )
            assert_close(led_to.bfloat16(), expected.bfloat16())


def test_more_verbs_than_the_bound_share_the_mean_of_their_sightings():
    env, logits_NA, found = tiny_env(1), torch.randn(1, 70), []
    for most in (5, 4):
        policy = tiny_policy(env, shaken=False, **TIED, tied=replace(SMOKE.policy.tied, most_sightings=most))
        actor, seen = Actor(policy, 1), env.reset(seed=0)[0]
        for skill in (None, 4, 16, 9):
            actor.observe(seen, {0: skill})
        features_NAF, _ = policy.head.evidence(logits_NA, Spans.latest([actor.trajectories[0]]).steps)
        found.append(features_NAF[0, :, len(history.FEATURES) + 1 :])
    by_verb_AV, shared_A1 = found
    assert by_verb_AV.any(dim=1).nonzero().flatten().tolist() == [4, 9, 16]
    assert_close(shared_A1, by_verb_AV.mean(dim=1, keepdim=True))


class Shelves:
    """Taking a colour works if its square is there, which then goes. The last colour never is."""

    num_envs = 32

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.metadata = {"skills": [("take", name) for name in ("red", "green", "blue", "grey")]}

    def shelf(self):
        image, there = np.zeros((32, 32, 3), np.uint8), self.rng.random(3) < 0.5
        for colour, cell in enumerate(self.rng.choice(16, 3, replace=False)):
            image[8 * (cell // 4) :, 8 * (cell % 4) :][:8, :8, colour] = 255 * there[colour]
        return image, there

    def reset(self, seed=None):
        self.images, self.there = map(np.stack, zip(*(self.shelf() for _ in range(32)), strict=True))
        return self.seen(), {}

    def seen(self):
        return {"image": self.images.copy(), "instruction": ["take"] * 32, "holding": np.zeros(32)}

    def step(self, skills):
        acts, valid = np.full(32, True), np.pad(self.there, ((0, 0), (0, 1)))[range(32), skills]
        for row in np.flatnonzero(valid):
            self.images[row, ..., skills[row]] = 0
        info = {"valid": valid, "success": valid, "family": ["shelf"] * 32}
        return self.seen(), np.zeros(32), ~acts, acts, info

    def restart(self):
        return self.reset()[0]


def test_validity_is_learned_from_the_policys_own_tries_and_an_unknown_skill_gets_its_verbs_chance():
    policy, env = (
        tiny_policy(Shelves(0), shaken=False, learned_validity=ValiditySettings(), **TIED),
        Shelves(1),
    )
    learner = Learner(
        train_settings(RUN | {"ppo.rollout_steps": 2, "ppo.anneal": False}), policy, [Shelves(0)], Ranks()
    )
    learner.begin()
    first, *_, last = (learner.iterate()["validity_loss"] for _ in range(25))
    actor = Actor(policy, 32)
    actor.observe(env.reset()[0], dict.fromkeys(range(32)))
    chances = Spans.latest(list(actor.trajectories.values())).steps["chances"].numpy()
    assert ((chances[:, :3] > 0.5) == env.there).mean() > 0.95
    assert (np.ptp(chances[:, 3]), last < first / 2) == (0, True)


def test_a_patch_is_learned_from_and_judged_with_the_same_surroundings():
    policy, seen = tiny_policy(env := tiny_env(2), **TIED), env.reset(seed=0)[0]
    noise = np.random.default_rng(0).integers(256, size=seen["image"].shape, dtype=np.uint8)
    (actor := Actor(policy, 2)).observe(seen | {"image": noise}, {0: None, 1: None})
    steps = Spans.latest(list(actor.trajectories.values())).steps
    grid = steps["features"][1].unflatten(0, (4, 4))
    around = [
        grid[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].amax(dim=(0, 1)) for y, x in np.ndindex(4, 4)
    ]
    expected = torch.cat([grid.flatten(0, 1), torch.stack(around)], dim=1)
    assert_close(validity._in_surroundings(steps["features"])[1], expected)
    assert_close(
        policy.step_features.validity._patches(steps, torch.ones(16, dtype=int), torch.arange(16)), expected
    )


def test_arrangements_give_new_scenes_for_the_instructions_of_the_pool(monkeypatch):
    played, load = [], BuiltinWorld.load
    monkeypatch.setattr(
        BuiltinWorld,
        "load",
        lambda world, rows: played.extend(e for e, _ in rows.values()) or load(world, rows),
    )
    llarp.train(RUN | {"run.total_steps": 1, "task.pool": 2, "task.arrangements": 1000})
    assert {episode.instruction for episode in played} == {e.instruction for e in training_episodes(2)}
    assert len({episode.objects for episode in played}) >= 8


class Signs:
    """A frame has a square of each colour. A step is rewarded if cell 5 has the named one."""

    num_envs, colours = 32, ("red", "green", "blue")

    def __init__(self, seed):
        self.rng, self.metadata = np.random.default_rng(seed), {"skills": [("touch", "")]}

    def reset(self, seed=None):
        self.asked, images = self.rng.integers(3, size=32), np.zeros((32, 32, 32, 3), np.uint8)
        self.cells = np.stack([(6 + self.rng.choice(15, 3, replace=False)) % 16 for _ in range(32)])
        self.cells[range(32), self.rng.integers(3, size=32)] = 5
        for (row, colour), cell in np.ndenumerate(self.cells):
            images[row, 8 * (cell // 4) :, 8 * (cell % 4) :][:8, :8, colour] = 255
        return {
            "image": images,
            "instruction": [self.colours[n] for n in self.asked],
            "holding": np.zeros(32),
        }, {}

    def step(self, skills):
        ended = np.full(32, True)
        rewarded = self.cells[range(32), self.asked] == 5
        info = {"valid": ended, "success": rewarded, "family": ["sign"] * 32}
        return {}, rewarded.astype(float), ended, ~ended, info

    def restart(self):
        return self.reset()[0]


def test_relevance_learned_from_rewards_in_one_place_marks_the_named_colour_in_another():
    policy, env = tiny_policy(Signs(0), shaken=False, head="tied", relevance=True), Signs(1)
    learner = Learner(
        train_settings(RUN | {"ppo.rollout_steps": 2, "ppo.anneal": False}), policy, [Signs(0)], Ranks()
    )
    learner.begin()
    for _ in range(12):
        learner.iterate()
    seen, actor, shown = env.reset()[0], Actor(policy, 32), np.arange(32) % 3
    seen["image"][:] = 0
    seen["image"][range(32), 16:24, 16:24, shown] = 255
    actor.observe(seen, dict.fromkeys(range(32)))
    marks = Spans.latest(list(actor.trajectories.values())).steps["relevance"].amax(dim=1)
    assert marks[shown == env.asked].min() > marks[shown != env.asked].max()


def test_a_run_resumes_exactly_and_its_saved_policy_decides_alike():
    policy, metrics = llarp.train(RUN | {"run.dir": "whole"})
    llarp.train(RUN | {"run.dir": "parts"}, callbacks=[lambda _, metrics: metrics["update"] == 2])
    llarp.train(RUN | {"run.dir": "parts"})
    assert (weights(Path("parts")), logged(Path("parts"))) == (weights(Path("whole")), logged(Path("whole")))
    assert metrics[-1]["validity_loss"] > 0 < metrics[-1]["relevance_loss"]
    seen = tiny_env(2).reset(seed=0)[0]
    ours, loaded = (
        Actor(p, 2).observe(seen, {0: None, 1: None}) for p in (policy, Policy.from_pretrained("whole"))
    )
    assert_close(ours, loaded, atol=0.02, rtol=0)


@pytest.mark.parametrize("changes", [{"task.require_stop": True}, {"env": "BabyAI-GoToObj-v0"}], ids=str)
def test_it_trains_with_a_ratio_of_one_where_skills_have_no_argument(changes):
    once = {"run.total_steps": 1, "ppo.minibatches": 1, "precision": "fp32"}
    (metrics,) = llarp.train(RUN | once | changes).metrics
    assert metrics["kl"] < 1e-6 < metrics["entropy"]


def test_its_code_names_no_verb_category_or_place():
    names = {word for skill in SKILLS for word in (skill.verb, skill.argument)}
    for module in (history, relevance, tied, evidence, validity):
        nodes = list(ast.walk(ast.parse(Path(module.__file__).read_bytes())))
        documentation = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in documentation]
        assert texts
        assert not [name for name in names if re.search(rf"\b{name}\b", " ".join(texts))]


def test_training_forgives_fewer_mistakes_as_it_goes_on_and_in_its_last_third_none():
    env, survived = tiny_env(1, require_stop=True, forgiven=7), []
    for share in (0, 0.25, 0.5, 0.67, 1):
        env.reset(seed=0)
        env.set_progress(share)
        survived.append(next(n for n in range(32) if env.step(np.array([70]))[2][0]))
    assert survived == [7, 3, 1, 0, 0]
    harder = {"task.require_stop": True, "task.forgiven": 30, "run.total_steps": 400, "task.patience": None}
    first, *_, last = llarp.train(RUN | harder).metrics
    assert last["episodes"] > 10 * max(first["episodes"], 1)


@pytest.mark.parametrize(("published", "kept"), [(torch.bfloat16, 2), (torch.float32, 4)])
def test_late_entry_keeps_a_model_in_the_precision_that_it_was_published_in_and_computes_in_fp32(
    published, kept
):
    for weight in (model := tiny_model("llama")).parameters():
        weight.data = weight.data.to(published).float()
    language = tiny_policy(tiny_env(1), language=saved(model, Path("model")), step_layers=1).language
    assert {w.element_size() for w in language.model.layers.parameters() if w.ndim == 2} == {kept}
    text = " ".join(WORDS[1:5])
    expected = model.model(torch.tensor([language.tokens(text)])).last_hidden_state[0]
    got = language.prefill([text])[0].hidden_TD
    assert_close(got, torch.nn.functional.layer_norm(expected, got.shape[1:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("count", "expected"), [(100, {100}), (400, range(200, 400)), (10**9, {0})])
def test_prefilling_ahead_fills_the_cache_unless_the_pool_is_far_larger(count, expected):
    language = tiny_policy(tiny_env(), step_layers=1).language
    (one,) = language.prefill(["Bring thing 100 to me."])
    language.cache.max_bytes = 300 * (one.nbytes + 1024)
    language.prefill_ahead(f"Bring thing {100 + number} to me." for number in range(count))
    assert len(language.cache.items()) in expected


@pytest.mark.parametrize(("step_layers", "reads"), [(1, True), (None, False)])
def test_a_policy_that_reads_ahead_says_so_before_the_wait(step_layers, reads):
    policy, console, said = tiny_policy(tiny_env(1), step_layers=step_layers), Console(record=True), []
    policy.prepare(lambda: said.append(console.export_text()) or ["Bring a pear."], console)
    assert len(list(policy.language.cache.items())) == reads
    assert any("Prefilling the instructions" in text for text in said) == reads


@pytest.mark.parametrize("fused", [True, False])
def test_texts_that_begin_alike_are_computed_once_and_read_as_each_would_alone(fused):
    backbone = Backbone(load_causal_model("random:tiny", torch.float32, "")[0], fused=fused)
    rng, passed = np.random.default_rng(0), []
    backbone.model.norm.register_forward_hook(lambda _, inputs, __: passed.append(inputs[0].shape[-2]))
    for _ in range(10):
        sentences = [rng.integers(2, size=rng.integers(1, 7)).tolist() for _ in range(6)]
        alone = [backbone.prefill(backbone.embed(s), [len(s)], entry=1) for s in sentences]
        tokens, counts = [token for s in sentences for token in s], [len(s) for s in sentences]
        together = backbone.prefill(backbone.embed(tokens), counts, entry=1, origin_N=origins(sentences))
        assert_close(list(together), [torch.cat(part) for part in zip(*alone, strict=True)])
        assert passed[-1] == len({tuple(s[: n + 1]) for s in sentences for n in range(len(s))})


@pytest.mark.parametrize(
    ("adapter", "gets_the_frame"), [("none", False), ("auto", True), ("resampler", True)]
)
def test_beside_validity_the_language_model_gets_a_visual_token_only_through_an_adapter(
    adapter, gets_the_frame
):
    env = tiny_env(2)
    # With no examples yet, validity predicts the same for every frame.
    policy = tiny_policy(env, shaken=False, head="tied", history=True, validity=True, adapter=adapter)
    seen = env.reset(seed=0)[0] | {"instruction": ["go"] * 2}
    one, other = Actor(policy, 2).observe(seen, {0: None, 1: None}).extras["hidden"]
    assert torch.allclose(one, other, atol=1e-5) != gets_the_frame


def test_with_lora_the_preamble_keeps_its_pretrained_keys_and_a_saved_policy_decides_alike(tmp_path):
    env = tiny_env(patience=5)
    policy = tiny_policy(env, head="tied", lora_rank=2, step_layers=1, preamble="Move things.")
    frozen = tiny_policy(env, head="tied", step_layers=1, preamble="Move things.")
    assert_close(policy.language.shared_PL2HE, frozen.language.shared_PL2HE)
    spans = whole(rollouts(env, policy)(6))
    decision = policy(spans)
    lora = [weight for name, weight in policy.named_parameters() if ".lora_" in name]
    assert all(gradient.any() for gradient in torch.autograd.grad(decision.values_N.sum(), lora))
    policy.save_pretrained(tmp_path)
    assert_close(Policy.from_pretrained(tmp_path, precision="fp32")(spans), decision)


def test_every_number_of_a_part_changes_what_the_policy_computes_and_is_saved(tmp_path):
    of_validity = "variance_floor", "middle_score", "first_trust", "gain", "half_known"
    # That one is a bound, which so few steps do not reach.
    numbers = [("tied", key) for key in vars(TiedFeatureSettings()) if key != "most_sightings"]
    numbers += [("learned_validity", key) for key in of_validity]
    assert_each_number_counts_and_is_saved(tmp_path, numbers)
