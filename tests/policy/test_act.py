"""`policy.act` takes what an environment gives, and plays as `llarp eval` does."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tasks
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minigrid.wrappers import FullyObsWrapper
from tiny import tiny_env, tiny_policy

import llarp as package
from language_rearrangement import evaluation_episodes
from language_rearrangement.envs import RearrangementEnv
from llarp import InputError, Policy
from llarp.envs.gymnasium_batch import GymnasiumBatch

QUIET = {"out": "out", "gif_episodes": 0, "report_frames": 0}
WORDS = {"head": "words", "lora_rank": 2}


class Shifted(tasks.Short):
    """Neither its actions nor its observations count from 0."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Tuple([spaces.Discrete(2, start=7), spaces.Box(0, 9, (1,))])

    def observe(self):
        return 7 + self.cue, np.float32([self.left])


class Grey(tasks.Short):
    """Its action has a shape, and one number without bounds."""

    action_space = spaces.Box(np.array([[0.0], [-np.inf]]), np.array([[0.5], [np.inf]]), dtype=np.float64)

    def observe(self):
        return self.np_random.integers(256, size=(20, 24), dtype=np.uint8)

    def reward(self, action):
        return action.sum()


class Masked(Shifted):
    def info(self):
        return {"action_mask": np.arange(3) != self.left % 3}


class MaskedByAMethod(Shifted):
    def action_masks(self):
        return np.arange(3) != self.left % 3


class Heard(gymnasium.Wrapper):
    """Notes the actions that reach the environment, by the episode's seed."""

    def __init__(self, env, heard):
        super().__init__(env)
        self.heard = heard

    def reset(self, *, seed=None, options=None):
        self.its_seed, self.actions_so_far = seed, []
        return self.env.reset(seed=seed)

    def step(self, action):
        assert isinstance(action, str) or self.action_space.contains(action)
        self.actions_so_far.append(action)
        # Random play comes later, on the same seeds.
        self.heard.setdefault(self.its_seed, self.actions_so_far)
        return self.env.step(action)


@pytest.fixture
def register(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda make: monkeypatch.setitem(gymnasium.registry, "Mine-v0", EnvSpec("Mine-v0", make))


def saved(env="Mine-v0", **settings):
    policy = tiny_policy(GymnasiumBatch(env, 1, image_size=32), **settings)
    policy.save_pretrained("policy")
    return Policy.from_pretrained("policy")


def records():
    return [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]


def seed_of(record):
    return int(record["id"].rpartition("/")[2])


def play(policy, env, seed, greedy=False):
    observation, info = env.reset(seed=seed)
    policy.reset(seed)
    actions, rewards, has_ended = [], [], False
    while not has_ended:
        if env.has_wrapper_attr("action_masks"):
            info["action_mask"] = env.get_wrapper_attr("action_masks")()
        actions.append(policy.act(observation, info, greedy=greedy))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        rewards.append(reward)
        has_ended = terminated or truncated
    return actions, rewards


def level():
    return gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", max_steps=6)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Shifted, {}),
        (tasks.Dial, {"head": "gaussian"}),
        (Grey, {"head": "gaussian"}),
        (tasks.Switches, {"head": "factored"}),
        (tasks.Robot, {}),
        (tasks.Doors, WORDS),
        (Masked, {}),
        (MaskedByAMethod, {}),
        (level, {}),
    ],
)
def test_it_gives_the_environment_what_an_evaluation_gave_it(register, make, settings):
    heard = {}
    register(lambda: Heard(make(), heard))
    policy = saved(**settings)
    for greedy in (False, True):
        heard.clear()
        package.evaluate(policy, QUIET, env="Mine-v0", count=3, num_envs=1, greedy=greedy)
        for record in records():
            actions, rewards = play(policy, make(), seed_of(record), greedy)
            evaluated = heard[seed_of(record)]
            assert list(map(type, actions)) == list(map(type, evaluated))
            assert np.ravel(actions).tolist() == pytest.approx(np.ravel(evaluated).tolist(), abs=1e-4)
            assert rewards == pytest.approx(record["rewards"], abs=1e-4)


def test_it_plays_the_benchmarks_single_environment_as_an_evaluation_did(register):
    policy = tiny_policy(tiny_env())
    package.evaluate(policy, QUIET, splits=["context"], count=2)
    for episode, record in zip(evaluation_episodes("context", 2), records(), strict=True):
        env = RearrangementEnv(episodes=[episode], shuffle=False, image_size=32)
        actions, _ = play(policy, env, episode.seed)
        assert [" ".join(policy.skills[action]).strip() for action in actions] == record["skills"]


def test_a_policy_of_several_tasks_gives_each_its_own_numbers(register):
    short = {"run.total_steps": 1, "run.eval_episodes": 4, "ppo.num_envs": 2, "ppo.rollout_steps": 2}
    package.train({"preset": "smoke", "env": ["Bell-v0", "Lift-v0"], "run.dir": "run"} | short)
    Path("run/eval").rename("out")
    policy = Policy.from_pretrained("run")
    with pytest.raises(InputError, match="Name one"):
        policy.act(0)
    for record in records():
        policy.reset(task=record["split"])
        actions, _ = play(
            policy, env := gymnasium.make(record["split"], disable_env_checker=True), seed_of(record)
        )
        assert [env.metadata["skills"][action] for action in actions] == record["skills"]


def test_running_statistics_and_a_whole_grid_need_the_policys_wrapper(register):
    def normalised():
        return gymnasium.wrappers.NormalizeObservation(tasks.Dial())

    def whole():
        return FullyObsWrapper(level())

    moments = {"NormalizeObservation": {"mean": [0.3], "var": [0.01], "count": 9}}
    for make, head, cause in ((normalised, "gaussian", "policy.wrap"), (whole, "flat", "neither")):
        register(make)
        policy = saved(head=head)
        policy.env_statistics = {"Mine-v0": moments} if make is normalised else {}
        package.evaluate(policy, QUIET, env="Mine-v0", count=2)
        with pytest.raises(InputError, match=cause):
            play(policy, make(), 0)
        for record in records():
            actions, _ = play(policy, policy.wrap(make()), seed_of(record))
            if make is normalised:
                np.testing.assert_allclose(
                    actions, np.clip(list(map(json.loads, record["skills"])), 10, 14), 1e-4
                )
            else:
                assert [policy.skills[action][0] for action in actions] == record["skills"]


@pytest.mark.parametrize(
    ("make", "settings", "observation", "cause"),
    [
        (Masked, {}, (7, np.float32([1])), r"act\(observation, info\)"),
        (tasks.Doors, WORDS, "the red door is lit", r"act\(observation, info\)"),
        (MaskedByAMethod, {}, (7, np.float32([1])), "a method action_masks"),
        (tasks.Dial, {"head": "gaussian"}, np.zeros((4, 1)), r"\(4, 1\), where Mine-v0 has vector \(1,\)"),
    ],
)
def test_what_would_change_its_play_is_refused(register, make, settings, observation, cause):
    register(make)
    with pytest.raises(InputError, match=cause):
        saved(**settings).act(observation)


def test_wrap_holds_the_statistics_that_training_has_reached_by_then(tmp_path):
    def make():
        return gymnasium.wrappers.NormalizeObservation(tasks.Dial())

    def compare(policy, _):
        (moments,) = policy.env_statistics["Normalised-v0"].values()
        raw, _ = tasks.Dial().reset(seed=0)
        expected.append((raw - moments["mean"]) / np.sqrt(moments["var"]))
        seen.append(policy.wrap(make()).reset(seed=0)[0])

    seen, expected = [], []
    gymnasium.register("Normalised-v0", make)
    short = ["run.total_steps=24", "ppo.num_envs=2", "ppo.rollout_steps=4", "run.eval_episodes=0"]
    package.train(["preset=smoke", "env=Normalised-v0", f"run.dir={tmp_path}", *short], [compare])
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(seen, expected, rtol=1e-5)
