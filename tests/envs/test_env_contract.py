"""Other people's environments work, or are refused by cause."""

import json
import random
import struct
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minigrid import wrappers
from processes import metrics, weights
from tiny import SMOKE, assert_learning_sees_what_acting_saw, rollouts, tiny_policy

import llarp as package
from llarp.envs.gymnasium_batch import GymnasiumBatch

TRAIN = "train", "preset=smoke", "run.dir=run", "run.eval_episodes=0", "ppo.num_envs=2", "policy.head=flat"
EVAL = "eval", "out=out", "count=6", "gif_episodes=0", "report_frames=0"
MINE = "env=Mine-v0"


class Buttons(gymnasium.Env):
    """The goal names a button, and pressing it at the last step pays."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8))

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.wanted = 0, self.draw()
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        return self.observe(), float(ends and action == self.wanted), ends, False, self.info()

    def draw(self):
        return int(self.np_random.integers(2))

    def text(self):
        return f"press {self.wanted}"

    def observe(self):
        return {"image": np.full((8, 8, 3), self.time % 256, np.uint8), "goal": self.text()}

    def info(self):
        return {}


@pytest.fixture
def mine():
    """Registers `Mine-v0`: buttons with some members replaced, or what a function makes."""

    def register(make=None, **members):
        gymnasium.register("Mine-v0", make or type("Mine", (Buttons,), members))

    yield register
    gymnasium.registry.pop("Mine-v0", None)


def records():
    return [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]


def batch(rows=3, **kwargs):
    return GymnasiumBatch("Mine-v0", rows, image_size=SMOKE.policy.image_size, kwargs=kwargs)


def test_a_policy_learns_from_a_text_that_comes_later_and_the_records_have_it(llarp, mine):
    mine(text=lambda self: Buttons.text(self) if self.time else "wait")
    quick = "ppo.num_envs=32", "ppo.rollout_steps=6", "ppo.learning_rate=3e-3", "ppo.reward_scale=1"
    assert (
        llarp(
            *TRAIN,
            MINE,
            "env_kwargs.length=2",
            "run.total_steps=5000",
            "policy.head=tied",
            "policy.step_layers=1",
            "policy.history=true",
            "precision=fp32",
            "measure=success",
            *quick,
        )[0]
        == 0
    )
    assert llarp(*EVAL, "policy=run", "count=50", "gif_episodes=1")[0] == 0
    assert sum(record["success"] for record in records()) > 42
    for record in records():
        assert record["instruction"] == "wait"
        assert (record["later_instructions"] == {"1": f"press {record['skills'][1][-1]}"}) == record[
            "success"
        ]


@pytest.mark.parametrize("settings", [{"head": "flat"}, {"head": "tied", "history": True}, {"core": "lstm"}])
def test_steps_are_learned_from_under_the_text_and_memory_that_they_were_chosen_with(mine, settings):
    mine(text=lambda self: f"press {self.wanted} {min(self.time // (2 + self.wanted), 2)}")
    collect = rollouts(env := batch(length=17), policy := tiny_policy(env, memory_steps=6, **settings))
    for length in (4, 9, 7):
        assert_learning_sees_what_acting_saw(policy, rollout := collect(length))
        assert max(len(segment.trajectory.slots) for segment in rollout.segments) <= 7
    assert [episode.steps for episode in rollout.finished] == [17] * 3


def never_the_forbidden(self, action):
    assert action != self.time % 3
    return Buttons.step(self, action)


def mask(self):
    return np.arange(3) != self.time % 3


@pytest.mark.parametrize(
    "members",
    [
        {"observe": lambda self: Buttons.observe(self) | {"action_mask": mask(self).astype(np.int8)}},
        {"info": lambda self: {"action_mask": mask(self).tolist()}},
        {"action_masks": mask},
    ],
    ids=["observation", "info", "method"],
)
def test_a_mask_is_obeyed_in_training_and_by_every_agent(llarp, mine, members):
    mine(step=never_the_forbidden, **members)
    policy = tiny_policy(env := batch(length=4), head="flat")
    assert_learning_sees_what_acting_saw(policy, rollout := rollouts(env, policy)(9))
    assert rollout.invalid == 0
    assert llarp(*TRAIN, MINE, "env_kwargs={length: 4}", "run.total_steps=40")[0] == 0
    for agent in ("run", "random"):
        assert llarp(*EVAL, MINE, "env_kwargs={length: 4}", f"policy={agent}", "num_envs=4")[0] == 0
        assert [record["valid"] for record in records()] == [[True] * 4] * 6
    stubborn = {
        "env": "Mine-v0",
        "env_kwargs": {"length": 4, "max_episode_steps": 5},
        "count": 1,
        "out": "out",
    }
    package.evaluate(lambda turn: [1], stubborn)
    assert records()[0]["valid"] == [True, False, True, True]


@pytest.mark.parametrize(("at", "solved"), [(1, True), (9, False)])
def test_success_counts_at_any_step_and_what_the_environment_says_outranks_its_reward(
    llarp, mine, at, solved
):
    mine(info=lambda self: {"success": np.float32(self.time == at)}, draw=lambda _: 0)
    summary = package.evaluate(lambda turn: [0], {"env": "Mine-v0", "env_kwargs.length": 3, "count": 1})
    assert (summary["splits"]["Mine-v0"]["success"], summary["splits"]["Mine-v0"]["return"]) == (solved, 1)


def test_efficiency_is_measured_against_each_episodes_own_limit(llarp, mine):
    mine(max_steps=property(lambda self: (4, 10)[self.wanted]), info=lambda s: {"success": s.time > 1})
    assert llarp(*EVAL, MINE, "policy=random", "env_kwargs.length=2")[0] == 0
    assert {(r["instruction"], r["efficiency"]) for r in records()} == {("press 0", 0.5), ("press 1", 0.8)}


@pytest.mark.parametrize(("length", "steps"), [(1200, 1200), (-1, 10_000)])
def test_an_episode_with_no_limit_plays_to_its_end_or_to_ours(llarp, mine, length, steps):
    mine(max_steps=None)
    code, printed = llarp(*EVAL, MINE, "policy=random", "count=1", f"env_kwargs.length={length}")
    assert (code, "declares no step limit" in printed, records()[0]["steps"]) == (0, True, steps)


def test_a_simulator_with_signed_seeds_trains(llarp, mine):
    mine(reset=lambda self, seed, options: struct.pack("i", seed) and Buttons.reset(self, seed=seed))
    assert llarp(*TRAIN, MINE, "run.total_steps=40")[0] == 0
    assert sum(line["episodes"] for line in metrics(Path("run"))) >= 40


def test_an_environment_that_ignores_its_seed_is_recorded_as_played_and_resumes(llarp, mine):
    source = random.SystemRandom()
    mine(draw=lambda _: source.randrange(2))
    code, printed = llarp(*EVAL, MINE, "policy=random", "count=40", "gif_episodes=2", "measure=success")
    assert (code, "does not follow its seed" in printed) == (0, True)
    assert all((r["instruction"][-1] == r["skills"][0][-1]) == r["success"] for r in records())
    for steps in (20, 60):
        assert llarp(*TRAIN, MINE, "env_kwargs.length=5", f"run.total_steps={steps}")[0] == 0


def test_a_run_with_masks_and_changing_text_resumes_exactly(llarp, mine):
    mine(action_masks=mask, text=lambda self: f"press {self.wanted} {self.time // 2}")
    words = *TRAIN, MINE, "env_kwargs.length=7", "ppo.anneal=false", "ppo.rollout_steps=5"
    for name, steps in (("whole", 40), ("run", 10), ("run", 40)):
        assert llarp(*words, f"run.dir={name}", f"run.total_steps={steps}")[0] == 0
    assert weights(Path("run")) == weights(Path("whole"))


def test_train_and_doctor_say_what_is_missing(llarp, mine):
    mine(observe=lambda self: Buttons.observe(self)["image"])
    for command in ("train", "doctor"):
        code, printed = llarp(command, *TRAIN[1:], MINE, "run.total_steps=1", "habitat.python=none")
        assert (code, "has no text" in printed) == (0, True)


def rewarding(reward, after=0):
    def step(self, action):
        seen, usual, *rest = Buttons.step(self, action)
        return seen, reward if self.time > after else usual, *rest

    return step


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self: Buttons.reset(self)[0]}, "older interface"),
        ({"reset": lambda self, **given: Buttons.reset(self, **given)[0]}, "older interface|must end on"),
        ({"step": lambda self, action: (self.observe(), 0, False, {})}, "older interface"),
        ({"step": rewarding(float("nan"))}, "nan as its reward"),
        ({"step": rewarding(np.ones(2))}, "as its reward"),
        ({"step": rewarding(None)}, "None as its reward"),
        ({"observe": lambda _: {"image": np.zeros((3, 8, 8), np.uint8)}}, "image: uint8 (3, 8, 8)"),
        ({"observe": lambda _: {"image": np.zeros((8, 8, 3))}}, "image: float64"),
        ({"text": lambda self: None if self.time else "go"}, "changed its form"),
        ({"action_masks": lambda _: [0, 0, 0]}, "allow one"),
        ({"step": lambda *_: 1 / 0}, 'test_env_contract.py", line'),
    ],
)
def test_a_breach_is_named_at_the_start_by_every_command(llarp, mine, members, message):
    mine(**members)
    for words, expected in ((TRAIN, 2), ((*EVAL, "policy=random"), 2), (("doctor", "preset=smoke"), 1)):
        code, printed = llarp(*words, MINE, "env_kwargs.length=3", "habitat.python=none")
        assert (code, any(part in printed for part in message.split("|"))) == (expected, True), printed
    assert not list(Path().iterdir())


def test_a_reward_that_goes_wrong_later_is_blamed_and_no_json_holds_nan(llarp, mine):
    mine(step=rewarding(float("inf"), after=8))
    assert "inf as its reward" in llarp(*TRAIN, MINE, "env_kwargs.length=20")[1]
    package.register_reward("broken", lambda **_: float("nan"))
    assert "the reward 'broken' gave nan" in llarp(*TRAIN, "task.reward=broken")[1]
    package.train([*TRAIN[1:], "run.total_steps=1"], [lambda _, line: line.update(mine=torch.nan)])
    assert '"mine": null' in Path("run/metrics.jsonl").read_text()


def test_a_module_in_the_working_folder_gets_its_keyword_arguments_as_typed(llarp, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("my_buttons.py").write_text(
        f"import gymnasium\nfrom {__name__} import Buttons\n"
        "def make(**given):\n    return type('B', (Buttons,), {'text': lambda _: repr(given)})()\n"
        "gymnasium.register('Typed-v0', make)\n"
    )
    words = "env=my_buttons:Typed-v0", "env_kwargs={a: no, b: '5', c: [1e-3, true]}", "env_kwargs.d=010"
    assert llarp(*TRAIN, *words, "run.total_steps=1")[0] == 0
    assert llarp("train", "config=run/config.yaml", "run.total_steps=60")[0] == 0
    assert llarp(*EVAL, "policy=run")[0] == 0
    assert records()[0]["instruction"] == repr({"a": "no", "b": "5", "c": [0.001, True], "d": "010"})


@pytest.mark.parametrize(
    ("wrap", "view"),
    [
        (lambda env: wrappers.ViewSizeWrapper(env, 5), 5),
        (wrappers.FullyObsWrapper, None),
        (wrappers.SymbolicObsWrapper, None),
        (wrappers.RGBImgObsWrapper, None),
        (wrappers.ImgObsWrapper, 7),
        (wrappers.FlatObsWrapper, 7),
        (wrappers.OneHotPartialObsWrapper, 7),
        (wrappers.DictObservationSpaceWrapper, 7),
        (lambda env: wrappers.ImgObsWrapper(wrappers.RGBImgPartialObsWrapper(env)), 7),
    ],
)
def test_minigrids_wrappers_give_pixels_and_the_mission(mine, wrap, view):
    mine(lambda: wrap(gymnasium.make("MiniGrid-DoorKey-6x6-v0")))
    stock = gymnasium.make("MiniGrid-DoorKey-6x6-v0", agent_view_size=view or 7)
    expected = (wrappers.RGBImgPartialObsWrapper if view else wrappers.RGBImgObsWrapper)(stock).reset(seed=4)[
        0
    ]
    seen = GymnasiumBatch("Mine-v0", 1, image_size=len(expected["image"]), seeds=[4]).reset()[0]
    assert np.array_equal(seen["image"][0], expected["image"])
    assert seen["instruction"] == (expected["mission"],)
