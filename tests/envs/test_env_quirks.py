"""Environments that share things, count other steps or rename actions are scored rightly, or refused."""

import enum
import itertools
import json
import os
import random
import secrets
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import MaxAndSkipObservation, StickyAction, TimeLimit, TransformAction
from processes import weights
from rich.console import Console

import llarp as package
from language_rearrangement import InputError
from llarp.config.settings import PPOSettings, TrainSettings
from llarp.envs.contract import examine
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.rearrangement import examined, training_envs
from llarp.envs.workers import Workers

NAME = "Quirk-v0"
FRAME = np.zeros((8, 8, 3), np.uint8)


class Tasks(gymnasium.Env):
    """A task is a number. It takes `length` steps, and the last action must be its parity."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 255, FRAME.shape, np.uint8)
    length = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.task = self.draw(seed)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        return self.observe(), 0.0, ends, self.is_late(), {"success": ends and self.score(action)}

    def draw(self, seed):
        return int(self.np_random.integers(10**6))

    def observe(self):
        return {"image": FRAME, "goal": str(self.task)}

    def score(self, action):
        return action == self.task % 2

    def is_late(self):
        return False


def variant(**members):
    return type("Variant", (Tasks,), members)


@pytest.fixture
def register(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda make, **more: monkeypatch.setitem(gymnasium.registry, NAME, EnvSpec(NAME, make, **more))


def obey(turn):
    return [int(turn.observation["instruction"][row]) % 2 for row in turn.previous_skills]


def records(count, agent=obey, **kwargs):
    quiet = {"out": "out", "gif_episodes": 0, "report_frames": 0}
    package.evaluate(agent, {"env": NAME, "env_kwargs": kwargs, "count": count, **quiet})
    return [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]


def examine_for_training(**ppo):
    return examined(TrainSettings(env=NAME, ppo=PPOSettings(**ppo)), Console(quiet=True))


def obedience_in_training(**ppo):
    """Whether each of three instances, as training makes them, succeeds by doing its own task."""
    settings = TrainSettings(env=NAME, ppo=PPOSettings(num_envs=3, **ppo))
    (env,) = training_envs(settings, (), findings=examined(settings, Console(quiet=True)))
    successes = []
    with closing(env):
        for seed in range(8):
            tasks = np.array(env.reset(seed=seed)[0]["instruction"], int)
            successes += env.step(tasks % 2)[-1]["success"].tolist()
    return successes


def in_one_simulator(read, write):
    """Only the score shows whose task the simulator has."""

    def draw(self, seed):
        task = Tasks.draw(self, seed)
        write(str(task))
        return task

    return variant(draw=draw, score=lambda _, action: action == int(read()) % 2)


def test_instances_with_one_simulator_are_scored_in_turn_and_trained_in_a_process_each(register):
    loaded = []
    register(in_one_simulator(lambda: loaded[-1], loaded.append))
    assert [record["success"] for record in records(20)] == [True] * 20
    for workers in (0, 2):
        with pytest.raises(InputError, match="disturb each other"):
            examine_for_training(num_envs=4, env_workers=workers)
    assert obedience_in_training() == [True] * 24
    with pytest.raises(InputError, match="disturb each other"):
        examine_for_training(
            num_envs=1, env_workers=0
        )  # Validation would reset the simulator in mid-episode.


def test_a_run_whose_instances_have_a_process_each_resumes_exactly(register, llarp):
    loaded = []
    kind = in_one_simulator(lambda: loaded[-1], loaded.append)
    kind.length = 3
    register(kind)
    words = "preset=smoke", f"env={NAME}", "ppo.num_envs=2", "ppo.rollout_steps=5", "ppo.anneal=false"
    for name, steps in (("whole", 12), ("run", 1), ("run", 12)):
        assert (
            llarp("train", *words, "run.eval_episodes=0", f"run.dir={name}", f"run.total_steps={steps}")[0]
            == 0
        )
    assert weights(Path("run")) == weights(Path("whole"))


def test_a_simulator_that_processes_share_is_refused(register):
    register(in_one_simulator(Path("scene").read_text, Path("scene").write_text))
    with pytest.raises(InputError, match="even from other processes"):
        examine_for_training(num_envs=2)


def test_an_unseeded_shared_simulator_is_isolated_too(register):
    loaded = []

    def draw(self, _):
        loaded.append(secrets.randbelow(10**6))
        return loaded[-1]

    register(variant(draw=draw, score=lambda _, action: action == loaded[-1] % 2))
    assert obedience_in_training() == [True] * 24
    assert [record["success"] for record in records(20)] == [True] * 20


def test_a_sound_environment_stays_in_this_process_unless_it_is_declared_nondeterministic(register):
    ours = os.getpid()
    for is_declared in (False, True):
        register(variant(score=lambda *_: os.getpid() == ours), nondeterministic=is_declared)
        assert obedience_in_training() == [not is_declared] * 24


@pytest.mark.parametrize("every", [2, 3, 4, 6])
def test_one_that_strays_from_its_seed_in_some_instances_is_not_refused(register, every):
    made = itertools.count()

    def begin(self):
        self.strays = next(made) % every == every - 1 and random.Random().random()

    def observe(self):
        return {"image": FRAME, "goal": str(self.task), "noise": float(self.time and self.strays)}

    register(variant(__init__=begin, observe=observe))
    assert obedience_in_training() == [True] * 24


def listed(tasks, rewinds=False):
    def draw(self, seed):
        return 0 if rewinds and seed is not None else (self.task + 1) % tasks

    return variant(task=-1, draw=draw)


@pytest.mark.parametrize("tasks", [4, 30])
def test_a_list_of_episodes_is_played_once_through_and_is_not_trained_on(register, tasks):
    register(listed(tasks))
    assert [int(record["instruction"]) for record in records(tasks)] == list(range(tasks))
    with pytest.raises(InputError, match=f"repeats its episodes after {tasks},"):
        records(tasks + 1)
    with pytest.raises(InputError, match="from a list, whatever the seed"):
        examine_for_training()


def test_a_list_that_every_seed_rewinds_is_refused_and_a_single_task_is_not(register):
    register(listed(30, rewinds=True))
    with pytest.raises(InputError, match="first episode of its list"):
        records(5)
    register(listed(1))
    assert len(records(5)) == 5


GLOBAL_DRAWS = {
    "random": lambda: random.randrange(10**9),
    "numpy": lambda: np.random.randint(10**9),
    "torch": lambda: int(torch.randint(10**9, ())),
}


@pytest.mark.parametrize("draw", GLOBAL_DRAWS.values(), ids=GLOBAL_DRAWS)
def test_draws_from_a_global_generator_follow_the_episodes_seed_alone(register, draw):
    register(variant(length=5, observe=lambda _: {"image": FRAME, "goal": str(draw())}))
    actions = np.zeros(4, int)
    with closing(Workers(lambda rows: GymnasiumBatch(NAME, rows, image_size=8), 4, 8, 4, 60)) as workers:
        texts = workers.reset(seed=0)[0]["instruction"] + workers.step(actions)[0]["instruction"]
    assert len(set(texts)) == 8

    original = GymnasiumBatch(NAME, 4, image_size=8)
    original.reset(seed=0)
    original.step(actions)
    resumed = GymnasiumBatch(NAME, 4, image_size=8)
    resumed.restore(json.loads(json.dumps(original.snapshot())))
    outside = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert resumed.step(actions)[0]["instruction"] == original.step(actions)[0]["instruction"]
    assert outside == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_modules_generator_is_refused_for_workers_and_for_groups(register):
    source = random.Random(0)
    register(variant(draw=lambda *_: source.randrange(10**6)))
    examine_for_training(env_workers=0)
    with pytest.raises(InputError, match="every process would repeat"):
        examine_for_training()
    with pytest.raises(InputError, match="a group must play one episode"):
        GymnasiumBatch(NAME, 2, image_size=8).reset(seed=0, options={"group_size": 2})


def test_workers_do_not_inherit_what_a_constructor_draws(register):
    def begin(self):
        self.source = np.random.default_rng(np.random.randint(10**9))

    register(variant(__init__=begin, draw=lambda self, _: self.source.integers(10**12)))
    examine_for_training(env_workers=2)
    with closing(Workers(lambda rows: GymnasiumBatch(NAME, rows, image_size=8), 3, 8, 3, 60)) as workers:
        assert len(set(workers.reset(seed=0)[0]["instruction"])) == 3


@pytest.mark.parametrize(("share", "solved"), [(0.25, False), (0.99, False), (sum([0.1] * 10), True)])
def test_a_share_of_the_task_is_a_success_only_when_it_is_whole(register, share, solved):
    register(variant(score=lambda *_: share))
    assert records(1)[0]["success"] == solved


@pytest.mark.parametrize("said", [-1, 25])
def test_a_success_that_is_no_share_is_refused(register, said):
    register(variant(score=lambda *_: said))
    with pytest.raises(InputError, match=f"gave {said} as its success"):
        examine(NAME)


def race(goal=12, late=None, **members):
    """Action 1 at each of the first `goal` steps wins, which random play does not find."""

    def step(self, action):
        self.time += 1
        self.streak = action * (self.time == 1 or self.streak)
        wins = bool(self.streak) and self.time == goal
        return FRAME, 0.0, wins, self.time == late, {"success": wins}

    return variant(step=step, observe=lambda _: FRAME, **members)()


def skipping(env):
    return MaxAndSkipObservation(env, 2)


@pytest.mark.parametrize(
    ("make", "kwargs", "steps", "limit"),
    [
        (lambda: skipping(TimeLimit(race(24), 80)), {}, 12, 40),
        (lambda: skipping(TimeLimit(race(23), 79)), {}, 12, 40),
        (lambda: TimeLimit(skipping(race(24)), 80), {}, 12, 80),
        (lambda: skipping(race(24, late=80, max_steps=80)), {"max_episode_steps": 60}, 12, 40),
        (lambda: race(late=20, max_steps=20), {"max_episode_steps": 1000}, 12, 20),
        (lambda: race(late=20, max_steps=20), {"max_episode_steps": 15}, 12, 15),
        (lambda: race(max_steps=3), {"max_episode_steps": 30}, 12, 30),
    ],
    ids=[
        "skip over TimeLimit",
        "a last skip that is cut short",
        "skip under TimeLimit",
        "skip between two limits",
        "raised over its own",
        "lowered",
        "max_steps that is no limit",
    ],
)
def test_efficiency_is_measured_against_the_limit_that_ends_episodes(register, make, kwargs, steps, limit):
    register(make)
    (won,) = records(1, lambda _: [1], **kwargs)
    assert (won["steps"], won["efficiency"]) == (steps, pytest.approx(1 - steps / limit))
    assert records(1, lambda _: [0], **kwargs)[0]["steps"] == limit


def test_a_limit_in_the_metadata_holds_though_the_environment_leaves_it_to_its_caller(register):
    register(lambda: race(metadata={"max_episode_steps": 10}))
    (record,) = records(1, lambda _: [1])
    assert (record["steps"], record["success"]) == (10, False)


def test_the_benchmarks_limit_can_be_raised_from_above_its_wrappers(register):
    register(lambda: gymnasium.make("LanguageRearrangement-v0", image_size=8, draw="none"))
    env = GymnasiumBatch(NAME, 1, image_size=8, kwargs={"max_episode_steps": 40})
    env.reset(seed=0)
    assert [env.step(np.array([69]))[3][0] for _ in range(40)] == [False] * 39 + [True]


SIDES = enum.IntEnum("Sides", {"right": 1, "left": 0})


def swapped(**metadata):
    env = TransformAction(variant(actions=SIDES)(), lambda action: 1 - action, None)
    env.metadata = metadata
    return env


@pytest.mark.parametrize(
    ("make", "skills"),
    [
        (variant(actions=SIDES), [("left", ""), ("right", "")]),
        (lambda: StickyAction(variant(actions=SIDES, length=9)(), 0.5), [("left", ""), ("right", "")]),
        (lambda: swapped(skills=[("go", "east"), ("go", "west")]), [("go", "east"), ("go", "west")]),
        (lambda: swapped(skills=["east", "west"]), [("east", ""), ("west", "")]),
    ],
)
def test_actions_have_the_names_of_the_outermost_layer_that_names_them(register, make, skills):
    register(make)
    examine(NAME)
    assert GymnasiumBatch(NAME, 1, image_size=8).metadata["skills"] == skills


def test_a_wrapper_that_swaps_actions_under_their_old_names_is_refused(register):
    register(swapped)
    with pytest.raises(InputError, match="names from beneath it are wrong"):
        examine(NAME)
