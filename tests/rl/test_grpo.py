import ast
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from processes import SMOKE, metrics, weights
from tiny import FEATURED, collector_of, objective_of, tiny_env, tiny_policy

import llarp as package
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.workers import Workers, share_out
from llarp.rl import grpo
from llarp.rl.collection import collect_groups

TRAIN = "train", *SMOKE, *FEATURED, "algorithm=grpo", "ppo.group_size=4"


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_env(6),
        lambda: Workers(tiny_env, 6, 32, 2, 60),
        lambda: GymnasiumBatch("BabyAI-GoToLocal-v0", 6, image_size=32),
    ],
)
def test_a_group_starts_from_one_frame_and_sentence_and_the_next_from_another(make):
    with closing(make()) as env:
        seen = env.reset(seed=0, options={"group_size": 3})[0]
        starts = [
            (frame.tobytes(), text) for frame, text in zip(seen["image"], seen["instruction"], strict=True)
        ]
    assert starts == [starts[0]] * 3 + [starts[3]] * 3
    assert starts[0] != starts[3]


def test_each_row_is_one_whole_episode_with_its_return_standardised_in_its_group_and_no_critic_learns():
    policy = tiny_policy(env := tiny_env(8, patience=5), head="flat")
    rollout = collect_groups([collector_of(env, policy)], 4, np.random.default_rng(0))
    assert [(s.row, s.start, s.time) for s in rollout.segments] == [(row, 0, 0) for row in range(8)]
    assert sorted(s.length for s in rollout.segments) == sorted(e.steps for e in rollout.finished)
    assert len({s.length for s in rollout.segments}) > 1

    assert [e.efficiency for e in rollout.finished] == [
        e.success * (1 - e.steps / 32) for e in rollout.finished
    ]

    objective = objective_of(policy, grpo.GRPO, group_size=4)
    objective.add_targets(rollout)
    returns = np.array([rollout["reward"][: s.length, s.row].sum() for s in rollout.segments])
    assert sorted(returns) == pytest.approx(sorted(e.reward for e in rollout.finished), abs=1e-4)
    for s in rollout.segments:
        group = returns[s.row // 4 * 4 :][:4]
        expected = (returns[s.row] - group.mean()) / (group.std(ddof=1) + 1e-4)
        assert rollout["advantage"][: s.length, s.row] == pytest.approx([expected] * s.length, abs=1e-3)
    objective.set_gradients(rollout, rollout.segments)
    moved = {name for name, weight in policy.trained_parameters().items() if torch.any(weight.grad != 0)}
    assert {name for name in policy.trained_parameters() if "critic" not in name} == moved


class Slow(gymnasium.Env):
    """It declares no limit, and pays at its ninth step."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((8, 8, 3), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.zeros((8, 8, 3), np.uint8), float(self.time == 9), self.time == 9, False, {}


def test_an_episode_plays_to_its_end_beyond_what_efficiency_is_measured_against(monkeypatch):
    monkeypatch.setattr("llarp.envs.gymnasium_batch.USUAL_STEPS", 5)
    monkeypatch.setitem(gymnasium.registry, "Slow-v0", gymnasium.envs.registration.EnvSpec("Slow-v0", Slow))
    env = GymnasiumBatch("Slow-v0", 2, image_size=32)
    rollout = collect_groups([collector_of(env, tiny_policy(env, head="flat"))], 2, np.random.default_rng(0))
    assert [(episode.steps, episode.reward) for episode in rollout.finished] == [(9, 1)] * 2
    assert rollout["acted"].tolist() == [[1, 1]] * 9 + [[0, 0]]


def test_workers_and_batches_get_whole_groups_and_a_run_with_them_resumes_exactly(llarp):
    assert share_out(64, 3, 8) == [24, 24, 16]
    assert share_out(16, 4, 8) == [8, 8]
    words = *TRAIN, "ppo.group_size=2", "ppo.num_envs=10", "ppo.env_groups=2", "ppo.env_workers=4"
    words += "task.patience=1", "ppo.anneal=false"
    for name, steps in (("whole", 25), ("run", 1), ("run", 25)):
        assert llarp(*words, f"run.dir={name}", f"run.total_steps={steps}")[0] == 0
    assert {line["episodes"] for line in metrics(Path("run"))} == {10}
    assert weights(Path("run")) == weights(Path("whole"))


def test_a_groups_instruction_is_prefilled_once_while_it_is_played(monkeypatch):
    env = tiny_env(4, patience=2)
    policy = tiny_policy(env, lora_rank=2)
    collector, prefill, read = collector_of(env, policy), policy.language.prefill, []
    monkeypatch.setattr(
        policy.language, "prefill", lambda texts, **k: read.extend(texts) or prefill(texts, **k)
    )
    rollout = collect_groups([collector], 2, np.random.default_rng(0))
    assert sorted(read) == sorted({segment.trajectory.text for segment in rollout.segments})


def test_it_learns_and_resumes_exactly(llarp):
    words = *TRAIN, "task.families=[go_to]", "task.patience=2", "ppo.num_envs=32", "ppo.anneal=false"
    for name, steps in (("whole", 500), ("run", 200), ("run", 500)):
        assert llarp(*words, "ppo.learning_rate=0.005", f"run.dir={name}", f"run.total_steps={steps}")[0] == 0
    assert weights(Path("run")) == weights(Path("whole"))
    assert llarp(*words, "ppo.learning_rate=0.005", "run.total_steps=2500")[0] == 0
    lines = metrics(Path("run"))
    assert (
        np.mean([line["success"] for line in lines[-5:]]) > np.mean([x["success"] for x in lines[:5]]) + 0.2
    )
    assert not {"value_loss", "explained_variance"} & set(lines[0])
    assert "multiple of the group's 4" in llarp(*TRAIN, "ppo.num_envs=6", "run.dir=odd")[1]


def test_it_imports_public_names_only():
    imports = [
        n for n in ast.walk(ast.parse(Path(grpo.__file__).read_bytes())) if isinstance(n, ast.ImportFrom)
    ]
    (ours,) = (node for node in imports if node.module.startswith(("llarp", "language")))
    assert (ours.module, {alias.name for alias in ours.names} <= set(package.__all__)) == ("llarp", True)
