"""A score is the task's own, whatever the seeds, the mask and the wrappers."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers.utils import RunningMeanStd
from tiny import rollouts, tiny_policy

import llarp as package
from llarp.envs.checked_env import CheckedEnv
from llarp.envs.contract import examine
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.evaluation.policy_agent import PolicyAgent

QUIET = {"out": "out", "gif_episodes": 0, "report_frames": 0}
SHORT = "preset=smoke", "run.dir=run", "run.eval_episodes=0", "ppo.num_envs=2", "ppo.rollout_steps=8"


@pytest.fixture
def register(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def named(make, name="Mine-v0"):
        monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, make))

    return named


def scored(agent, env="Mine-v0", count=3, **more):
    return package.evaluate(agent, QUIET | {"env": env, "count": count} | more)


def always(action):
    return lambda turn: [action] * len(turn.previous_skills)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Hidden(gymnasium.Env):
    """One of four doors pays, and nothing shows which."""

    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = self.np_random.integers(4)
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), float(action == self.door), True, False, self.told(action == self.door)

    def told(self, is_right):
        return {"success": is_right}


def test_an_agent_finds_a_hidden_door_by_chance_alone(register):
    register(Hidden)
    assert scored("random", count=300)["splits"]["Mine-v0"]["success"] == pytest.approx(1 / 4, abs=0.08)


def test_each_of_several_tasks_is_trained_on_all_of_its_episodes(register):
    class Halves(Hidden):
        def reset(self, *, seed=None, options=None):
            gymnasium.Env.reset(self, seed=seed)
            return np.array([self.np_random.random()]), {}

    register(Halves, "A-v0")
    register(Halves, "B-v0")
    seen, info = GymnasiumBatch("A-v0,B-v0", 200, image_size=8).reset(seed=0)
    assert seen["vector"][info["family"] == "A-v0"].mean() == pytest.approx(0.5, abs=0.1)


def test_numpys_and_torchs_global_generators_draw_apart(register):
    class Both(Hidden):
        def reset(self, *, seed=None, options=None):
            return np.array([np.random.randint(4) == int(torch.randint(4, ()))]), {}

    register(Both)
    seen = GymnasiumBatch("Mine-v0", 100, image_size=8).reset(seed=0)[0]
    assert seen["vector"].mean() == pytest.approx(1 / 4, abs=0.15)


@pytest.mark.parametrize(("low", "high"), [(5, np.inf), (-np.inf, -5), (0, np.inf), (5, 1e30)])
def test_an_untrained_policy_explores_a_box_with_one_bound(register, low, high):
    taken = []

    class Pump(Hidden):
        action_space = spaces.Box(low, high, (1,))

        def step(self, action):
            taken.append(action[0])
            return np.zeros(1), 0.0, True, False, {}

    register(Pump)
    env = GymnasiumBatch("Mine-v0", 32, image_size=32)
    rollouts(env, tiny_policy(env, shaken=False, head="gaussian"))(4)
    assert np.mean([low < speed < high for speed in taken]) > 0.3


def swing(turn):
    return [2 * int(turn.observation["vector"][row][1] >= 0) for row in turn.previous_skills]


def test_a_task_that_only_costs_is_scored_by_its_return(register):
    summary = scored(swing, "MountainCar-v0")
    records = lines("out/episodes.jsonl")
    assert (summary["measure"], {record["cause"] for record in records}) == ("return", {None})
    assert summary["splits"]["MountainCar-v0"]["return"] == -np.mean([r["steps"] for r in records]) > -200


class Untold(Hidden):
    def told(self, is_right):
        return {}


@pytest.mark.parametrize(("declared", "measure"), [("auto", "return"), ("success", "success")])
def test_a_task_that_reports_no_success_has_one_only_if_the_user_declares_it(register, declared, measure):
    register(Untold)
    summary = scored(always(0), count=20, measure=declared)
    assert summary["measure"] == measure
    assert summary["splits"]["Mine-v0"][measure] == summary["splits"]["Mine-v0"]["return"] > 0


def test_a_success_that_random_play_never_meets_is_scored(register):
    class Safe(Hidden):
        action_space = spaces.Discrete(10_000)

        def step(self, action):
            opens = action == 1234 and self.door > 0
            return np.zeros(1), -1.0, True, False, {"success": True} if opens else {}

    register(Safe)
    summary = scored(always(1234), count=12, num_envs=1)
    records = lines("out/episodes.jsonl")
    opened = [np.random.default_rng(int(r["id"].rpartition("/")[2])).integers(4) > 0 for r in records]
    assert (summary["measure"], [record["success"] for record in records]) == ("success", opened)
    assert [record["cause"] is None for record in records] == opened


def test_each_of_several_tasks_has_its_own_measure_in_metrics_results_and_exports(register, llarp):
    register(Hidden, "Told-v0")
    register(lambda: wrappers.TransformReward(Untold(), float), "Untold-v0")
    words = "env=[Told-v0,Untold-v0]", "run.total_steps=1", "ppo.num_envs=8", "run.eval_episodes=20"
    assert llarp("train", *SHORT, *words)[0] == 0
    logged = lines("run/metrics.jsonl")[0]
    assert logged["success"] == logged["success/Told-v0"]
    assert ("episode_reward/Untold-v0" in logged, "success/Untold-v0" in logged) == (True, False)

    records = lines("run/eval/episodes.jsonl")
    told, untold = (
        np.mean([r["rewards"] for r in records if r["split"] == s]) for s in ("Told-v0", "Untold-v0")
    )
    for name in ("t.md", "t.csv", "t.tex", "t.png", "t.html"):
        assert llarp("report", "run", "run", f"out={name}")[0] == 0
    table = Path("t.md").read_text()
    assert "| Told-v0 (success) | Untold-v0 (return) |" in table
    assert re.search(rf"\| {100 * told:.0f} <sub>.*\| {untold:.4g} <sub>", table)
    assert f"Told-v0,1,20,success,{told}," in Path("t.csv").read_text()
    assert f"(success {told:.0%})" in Path("run/policy/README.md").read_text()


def test_latex_keeps_every_minus(register, llarp):
    low, high = scored(swing, "MountainCar-v0")["splits"]["MountainCar-v0"]["return_ci95"]
    llarp("report", "out", "out=t.tex")
    assert f"($-${-low:.4g} to $-${-high:.4g})" in Path("t.tex").read_text()


def test_a_forbidden_action_pays_what_an_allowed_one_would_and_results_say_so(register, llarp):
    class Toll(Hidden):
        def action_masks(self):
            return [0, 1, 1, 0]

        def step(self, action):
            assert action in (1, 2)
            return np.zeros(1), -3.0, False, False, {}

    register(lambda: wrappers.TimeLimit(Toll(), 5))
    score = scored(always(0))["splits"]["Mine-v0"]
    assert (score["return"], score["forbidden"]) == (-15, 1)
    assert "the mask forbade 100% of the actions" in " ".join(llarp("report", "out")[1].split())
    assert llarp("replay", "out", lines("out/episodes.jsonl")[0]["id"])[0] == 0


class Arcade(gymnasium.Env):
    """Three lives of four steps, each of which scores 25."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        return np.array([self.time]), 25, self.time == 12, False, {}


class Lives(gymnasium.Wrapper):
    """As Stable-Baselines3's: until the game is over, a reset only takes a step."""

    is_over = True

    def reset(self, **given):
        return self.env.reset(**given) if self.is_over else (self.env.step(0)[0], {})

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return seen, reward, terminated or seen[0] % 4 == 0, truncated, info


class Errand(gymnasium.Wrapper):
    """It makes a task of its own out of the game: two steps, for 7 each."""

    def step(self, action):
        seen, *_ = self.env.step(action)
        return seen, 7, seen[0] == 2, False, {}


class Pays(gymnasium.Wrapper):
    """`rule` gives the reward from the time and the reward beneath. The episode ends at the time `goal`."""

    def __init__(self, env, rule, goal=None):
        super().__init__(env)
        self.rule, self.goal = rule, goal

    def reset(self, **given):
        self.time = 0
        return self.env.reset(**given)

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.time += 1
        return seen, self.rule(self.time, reward), terminated or self.time == self.goal, truncated, info


class Sandbox(Arcade):
    """It never pays or ends."""

    def step(self, action):
        return super().step(action)[0], 0.0, False, False, {}


class Snapshot(Errand):
    start = None

    def reset(self, **given):
        self.start = self.start or self.env.reset(**given)
        self.unwrapped.time = 0
        return self.start


class Settling(Snapshot):
    def reset(self, **given):
        super().reset(**given)
        self.unwrapped.time = -1
        return self.env.step(0)[0], {}


class CountedLives(Lives):
    def step(self, action):
        stepped = super().step(action)
        self.is_over = stepped[0][0] == 12
        return stepped


def clipped(env):
    return Pays(env, lambda _, reward: max(-1, min(reward, 1)))


@pytest.mark.parametrize(
    ("make", "own"),
    [
        (lambda: wrappers.ClipReward(Lives(Arcade()), -1, 1), 300),
        (lambda: wrappers.NormalizeReward(Arcade()), 300),
        (lambda: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(Arcade(), -1, 1)), 300),
        (lambda: wrappers.ClipReward(Errand(Arcade()), -1, 1), 14),
        (lambda: Snapshot(Arcade()), 14),
    ],
    ids=["lives", "normalised", "score kept too late", "set by a wrapper", "restored from a snapshot"],
)
def test_a_return_is_the_tasks_own(register, llarp, make, own):
    register(make)
    assert scored("random", num_envs=2)["splits"]["Mine-v0"]["return"] == own
    assert llarp("replay", "out", lines("out/episodes.jsonl")[0]["id"])[0] == 0


@pytest.mark.parametrize(
    ("make", "own", "steps"),
    [
        (lambda: Pays(Sandbox(), lambda time, _: float(time == 3), 3), 1, 3),
        (lambda: Pays(Sandbox(), lambda time, reward: reward + (time == 3), 3), 1, 3),
        (lambda: clipped(Pays(Sandbox(), lambda time, reward: 5 if time == 300 else reward, 300)), 5, 300),
        (lambda: clipped(Pays(Arcade(), lambda time, _: time)), 78, 12),
        (lambda: wrappers.TransformReward(game := Arcade(), lambda _: -game.time), -78, 12),
        (lambda: Snapshot(Arcade()), 14, 2),
        (lambda: Settling(Arcade()), 14, 2),
        (lambda: CountedLives(Arcade()), 300, 10),
        (lambda: clipped(Lives(Arcade())), 300, 10),
        (lambda: Pays(Arcade(), lambda _, reward: (reward - 30) / 10), 300, 12),
        (lambda: Pays(Arcade(), lambda _, reward: math.log(reward)), 300, 12),
        (lambda: Pays(Arcade(), lambda time, reward: reward + time), 300, 12),
        (lambda: Pays(clipped(Arcade()), lambda _, reward: reward / 2, 3), 75, 3),
    ],
    ids=[
        *("goal", "added goal", "far goal", "from the state", "function of the state", "snapshot"),
        *(
            "snapshot and a step",
            "counted lives",
            "clipped",
            "scaled",
            "logarithm",
            "bonus",
            "scaled and ended",
        ),
    ],
)
def test_a_wrapper_sets_the_task_unless_it_builds_on_the_reward(register, make, own, steps):
    register(make)
    env = CheckedEnv("Mine-v0")
    for seed in range(2):
        env.reset(seed)
        played = [env.step(0) for _ in range(steps)]
        assert [step.terminated for step in played] == [False] * (steps - 1) + [True]
        assert sum(step.own_reward for step in played) == own


@pytest.mark.parametrize(
    ("rule", "success"), [(lambda time, _: float(time == 3), True), (lambda _, reward: reward, False)]
)
def test_a_goal_that_a_wrapper_sets_in_minigrid_is_its_success(register, rule, success):
    register(lambda: Pays(gymnasium.make("minigrid:MiniGrid-Empty-5x5-v0"), rule, 3))
    env = CheckedEnv("Mine-v0")
    env.reset(0)
    assert [env.step(0).success for _ in range(3)] == [False, False, success]


def test_giving_up_a_game_obeys_the_mask_and_leaves_the_statistics(register):
    class Narrow(Arcade):
        action_space = spaces.Discrete(1000)
        observation_space = spaces.Box(0, 12, (1,), np.float64)

        def action_masks(self):
            return np.arange(1000) == 0

        def step(self, action):
            assert action == 0
            return super().step(action)

    register(lambda: wrappers.NormalizeObservation(Lives(Narrow())))
    env = CheckedEnv("Mine-v0")
    env.statistics.is_running = True
    env.reset(0)
    env.step(0)
    env.reset(1)
    moments = env.statistics.moments["NormalizeObservation"]
    assert env.env.unwrapped.time == 0
    assert (moments["count"], moments["mean"][0]) == pytest.approx((3, 1 / 3), abs=1e-3)


def test_training_learns_from_the_wrappers_reward_and_logs_the_tasks(register):
    register(lambda: wrappers.ClipReward(Lives(Arcade()), -1, 1))
    env = GymnasiumBatch("Mine-v0", 1, image_size=32)
    rollout = rollouts(env, tiny_policy(env))(11)
    assert ([episode.reward for episode in rollout.finished], rollout["reward"].max()) == ([300], 1)


class Tank(Hidden):
    """Its level is 100 or 200 throughout an episode of three steps."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = np.array([100.0 + 100 * (self.door % 2)])
        return self.level, {}

    observation_space = spaces.Box(0, 200, (1,), np.float64)

    def step(self, action):
        return self.level, float(action), False, False, {}


def normalised_tank():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.TimeLimit(Tank(), 3)))


@pytest.mark.parametrize("how", ["ppo.env_workers=0", "ppo.env_workers=2", "algorithm=grpo"])
def test_running_statistics_resume_are_saved_and_are_frozen_in_evaluation(register, llarp, monkeypatch, how):
    register(normalised_tank)
    words = *SHORT, "env=Mine-v0", "ppo.anneal=false", "ppo.group_size=2", how
    for folder, steps in (("whole", 30), ("run", 5), ("run", 30)):
        assert llarp("train", *words, f"run.dir={folder}", f"run.total_steps={steps}")[0] == 0
    assert (
        Path("run/policy/model.safetensors").read_bytes()
        == Path("whole/policy/model.safetensors").read_bytes()
    )

    policy = package.Policy.from_pretrained("run")
    saved = policy.env_statistics["Mine-v0"]["NormalizeObservation"]
    assert saved["count"] > examine("Mine-v0").moments["NormalizeObservation"]["count"] + 10
    assert (saved["mean"][0], saved["var"][0]) == pytest.approx((150, 50**2), rel=0.1)

    saved.update(mean=[120.0], var=[20.0**2])
    shown = set()
    act = PolicyAgent.act
    monkeypatch.setattr(
        PolicyAgent, "act", lambda *a: shown.update(a[1].observation["vector"].flat) or act(*a)
    )
    scored(policy, count=8)
    assert sorted(shown) == pytest.approx([-1, 4])


class Drifting(Tank):
    """No seed repeats its level."""

    def step(self, action):
        return np.random.default_rng().random(1), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("make", "is_cut"),
    [
        (lambda: wrappers.NormalizeObservation(Tank()), False),
        (lambda: wrappers.NormalizeObservation(wrappers.FrameStackObservation(Tank(), 4)), False),
        (lambda: wrappers.FrameStackObservation(wrappers.NormalizeObservation(Tank()), 4), True),
        (lambda: wrappers.NormalizeObservation(Drifting()), True),
        (lambda: wrappers.NormalizeReward(Drifting()), True),
    ],
)
def test_a_resumed_episode_under_running_statistics_is_exact_or_cut(register, make, is_cut):
    register(make)
    env, resumed = (GymnasiumBatch("Mine-v0", 3, image_size=8) for _ in range(2))
    actions = np.ones(3, int)
    env.reset(seed=0)
    for _ in range(5):
        env.step(actions)
    resumed.restore(json.loads(json.dumps(env.snapshot())))
    seen, _, _, truncated, _ = resumed.step(actions)
    assert truncated.tolist() == [is_cut] * 3
    assert is_cut or np.array_equal(seen["vector"], env.step(actions)[0]["vector"])


@pytest.mark.parametrize(
    "holding",
    [lambda new: {"level": new()}, lambda new: [new()], lambda new: defaultdict(new)],
    ids=["dictionary", "list", "made late"],
)
def test_normalisers_in_containers_are_saved_and_frozen(register, holding):
    class Centred(gymnasium.ObservationWrapper):
        def __init__(self):
            super().__init__(wrappers.TimeLimit(Tank(), 3))
            self.held = holding(lambda: RunningMeanStd(shape=(1,)))

        def observation(self, seen):
            its = self.held["level" if isinstance(self.held, dict) else 0]
            centred = seen - its.mean
            its.update(seen[None])
            return centred

    register(lambda: Centred())
    env = GymnasiumBatch("Mine-v0", 8, image_size=8, seeds=range(8), findings=examine("Mine-v0"))
    saved = json.loads(json.dumps(env.statistics()))
    (moments,) = saved["Mine-v0"].values()
    assert moments["mean"] == pytest.approx([150], rel=0.1)
    moments.update(mean=[120.0], count=1)
    env.use_statistics(saved)
    shown = [env.reset()[0], *(env.step(np.zeros(8, int))[0] for _ in range(5))]
    assert {level for seen in shown for level in seen["vector"].flat} == {-20, 80}


def test_a_resumed_episode_that_offers_other_texts_is_cut(register):
    class Shop(gymnasium.Env):
        action_space = spaces.Text(9)
        items = 9

        def reset(self, *, seed=None, options=None):
            return "A shop.", {"offered": [f"item {n}" for n in range(self.items)]}

        def step(self, action):
            return "A shop.", 1.0, False, False, self.reset()[1]

    register(Shop)
    env = GymnasiumBatch("Mine-v0", 2, image_size=8)
    env.reset(seed=0)
    env.step(np.array([0, 8]))
    for items, is_cut in ((9, False), (2, True)):
        Shop.items = items
        resumed = GymnasiumBatch("Mine-v0", 2, image_size=8)
        resumed.restore(env.snapshot())
        assert resumed.step(np.array([8, 8]))[3].tolist() == [is_cut] * 2


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_an_atari_game_lasts_27000_steps_and_has_gymnasiums_own_frames(is_preprocessed):
    pytest.importorskip("ale_py")
    theirs = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1 if is_preprocessed else 4)
    if is_preprocessed:
        pytest.importorskip("cv2")
        theirs = wrappers.AtariPreprocessing(theirs)
    ours = CheckedEnv("ALE/Pong-v5", {"atari_preprocessing": is_preprocessed})
    ours.reset(3)
    theirs.reset(seed=3)
    for _ in range(20):
        assert (ours.step(2).seen.image == np.atleast_3d(theirs.step(2)[0])).all()
    assert ours.limits.lowest(ours.game.steps) == 27_000
