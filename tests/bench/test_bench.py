"""That the benchmark measures what it says. Its timings are never asserted."""

import json

import numpy as np
import pytest
import torch
from tiny import PLAIN_WORDS, TIED, VARIANTS, each_span, rollouts, spans_of, tiny_env, tiny_policy, whole

from language_rearrangement import training_episodes
from llarp import Actor
from llarp.bench.generating import GeneratingActor, RereadingPolicy
from llarp.bench.plain import PlainActor, PlainPolicy
from llarp.rl.collection import Collector, collect


@pytest.mark.parametrize("variant", ["flat", "resampler", "tied"])
def test_the_baseline_computes_the_same_policy(variant):
    episodes = [episode for episode in training_episodes(50) if len(episode.instruction.split()) < 20]
    env = tiny_env(3, episodes=episodes)
    ours = tiny_policy(env, **VARIANTS.get(variant, TIED))
    plain = PlainPolicy(ours.settings, ours.skills, precision="fp32")
    plain.load_trained(ours.trained_parameters(), "ours")

    played = []
    for actor in (Actor(ours, 3), PlainActor(plain, 3)):
        collector = Collector(env, actor)
        collector.begin(0)
        played.append(whole(collect([collector], 75, np.random.default_rng(0))).steps)
    assert torch.equal(played[0]["skill"], played[1]["skill"])
    torch.testing.assert_close(played[0]["value"], played[1]["value"], atol=1e-3, rtol=0)

    next_rollout = rollouts(env, ours)
    spans = spans_of(*(span for _ in range(2) for span in each_span(whole(next_rollout(5)))))
    outputs = [policy(spans).log_probabilities_NA.exp() for policy in (ours, plain)]
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)
    gradients = [
        torch.autograd.grad(output.square().sum(), policy.step_embeddings.own_state.previous_skill.weight)
        for output, policy in zip(outputs, (ours, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


def test_bench_train_gives_both_the_same_steps_and_counts_their_work(llarp, tmp_path):
    words = "preset=smoke", "policy.language=random:1x16x24x2x1", "ppo.num_envs=2", "repeats=1", "out=f.json"
    assert llarp("bench", "train", *words, *PLAIN_WORDS)[0] == 0
    figures = json.loads((tmp_path / "f.json").read_text())
    for kind in ("full_episodes", "short_episodes"):
        ours, baseline = figures[kind]["ours"], figures[kind]["baseline"]
        assert ours["steps"] == baseline["steps"]
        assert figures[f"speedup_{kind}"] == ours["steps_per_second"] / baseline["steps_per_second"]
        assert ours["frames_per_step"] <= baseline["frames_per_step"]
    ours, baseline = figures["full_episodes"]["ours"], figures["full_episodes"]["baseline"]
    assert ours["steps"] == 2 * 31
    # Per row: a padded instruction and 32 steps to act, then 62 tokens forwards and backwards to learn.
    assert baseline["tokens_per_step"] == pytest.approx((30 + 32 + 2 * 62) / 31)
    weights = 16 * (16 + 8 + 8 + 16 + 3 * 24)
    flops = baseline["language_flops"] * baseline["seconds"]["language"]
    assert flops == pytest.approx(2 * weights * baseline["tokens_per_step"] * baseline["steps"])
    assert ours["tokens_per_step"] < 5 < figures["short_episodes"]["baseline"]["tokens_per_step"] / 4


def test_the_loop_over_generate_computes_the_same_policy_as_the_words_decoder(llarp, tmp_path):
    env = tiny_env(3, patience=4)
    ours = tiny_policy(env, head="words", preamble="Do it.")
    plain = RereadingPolicy(ours.settings, ours.skills)
    plain.load_trained(ours.trained_parameters(), "ours")
    collector = Collector(env, GeneratingActor(plain, 3))
    collector.begin(0)
    spans = whole(collect([collector], 7, np.random.default_rng(0)))
    for decision in (ours(spans), plain(spans)):
        found = decision.log_probability(spans.steps["skill"]), decision.values_N
        torch.testing.assert_close(
            found, (spans.steps["log_probability"], spans.steps["value"]), atol=1e-3, rtol=0
        )

    tiny = "policy.language=random:tiny", "policy.vision=random:test_vit", "policy.image_size=32"
    assert (
        llarp("bench", "words", *tiny, "ppo.num_envs=2", "ppo.rollout_steps=3", "repeats=1", "out=f.json")[0]
        == 0
    )
    assert json.loads((tmp_path / "f.json").read_text())["short_episodes"].keys() == {
        "words",
        "tied",
        "generate",
    }


def test_bench_sim_measures_the_worlds_that_are_there(llarp, tmp_path):
    code, printed = llarp("bench", "sim", "repeats=1", "out=f.json")
    figures = json.loads((tmp_path / "f.json").read_text())
    assert (code, figures["habitat"], len(figures["builtin"]["by_repeat"])) == (0, None, 1)
    assert "habitat: not measured" in printed


def test_bench_host_times_every_phase_of_planner_length_episodes(llarp, tmp_path):
    words = "ppo.num_envs=4", "ppo.env_workers=2", "ppo.rollout_steps=12", "repeats=1", "out=f.json"
    assert llarp("bench", "host", *words)[0] == 0
    figures = json.loads((tmp_path / "f.json").read_text())
    assert figures["host_microseconds_per_step"] == pytest.approx(figures["by_repeat"][0])
    assert len(figures["by_phase"]) == 6
    assert min(figures["by_phase"].values()) > 0
    assert (figures["episode_steps"] < 9, figures["settings"]["policy"]["image_size"]) == (True, 224)
