"""What a user sees of a run in an environment of their own."""

import base64
import io
import itertools
import json
import os
import re
import runpy
import secrets
from contextlib import closing
from pathlib import Path
from typing import ClassVar

import gymnasium
import imageio.v3 as iio
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from rich.console import Console
from tiny import rollouts, tiny_policy

import llarp as package
from llarp.envs.gymnasium_batch import GymnasiumBatch
from llarp.envs.workers import Workers
from llarp.training.metrics import progress_display
from llarp_base.errors import RunError

QUIET = {"out": "out", "gif_episodes": 0, "report_frames": 0, "env": "Walk-v0"}
SHORT = "preset=smoke", "env=Walk-v0", "run.dir=run", "ppo.num_envs=2", "ppo.rollout_steps=4"


class Walk(gymnasium.Env):
    """Four steps, of which each with action 1 pays. Its picture gets brighter with those."""

    action_space = spaces.Discrete(2)
    metadata: ClassVar = {"render_modes": ["rgb_array"], "max_episode_steps": 4}

    def __init__(self, render_mode=None, **_):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.far = 0
        return self.observe(), {}

    def step(self, action):
        self.far += action
        return self.observe(), action, False, False, self.info()

    def observe(self):
        return np.array([self.far])

    def info(self):
        return {}

    def render(self):
        return self.picture() if self.render_mode else None

    def picture(self):
        return np.full((20, 20, 3), 50 * self.far, np.uint8)


@pytest.fixture
def walk(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def register(**members):
        monkeypatch.setitem(gymnasium.registry, "Walk-v0", EnvSpec("Walk-v0", type("Mine", (Walk,), members)))

    register()
    return register


def onwards(turn):
    return [1] * len(turn.previous_skills)


def records(folder="out"):
    return [json.loads(line) for line in Path(folder, "episodes.jsonl").read_text().splitlines()]


def page_of(folder):
    return json.loads(re.search(r'json">(.*?)</script>', Path(folder, "report.html").read_text())[1])


def brightness(frames):
    return [round(frame[len(frame) // 2, len(frame) // 4, 0] / 50) for frame in frames]


def test_the_terminal_has_the_latest_episodes_and_how_learning_goes():
    console = Console(file=io.StringIO(), width=200)
    learning = {"entropy": 0.5, "kl": 0.012, "explained_variance": 0.75, "steps_per_second": 1}
    with progress_display(console, 4, 16) as show:
        for steps, (episodes, mean) in enumerate([(200, 18), (6, 400), (0, None), (4, 500)], start=1):
            show(learning | {"steps": steps, "episodes": episodes, "episode_reward": mean})
    last = console.file.getvalue().splitlines()[-1]
    assert last.endswith("return 440 (last 10 episodes)  entropy 0.5  KL 0.012  explained variance 0.75")


def stumble(*_, **__):
    return {}["my key"]


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_an_error_in_the_users_code_keeps_its_traceback(llarp, walk, method):
    walk(**{method: stumble})
    code, printed = llarp("train", *SHORT)
    assert (code, 'in stumble\n    return {}["my key"]' in printed) == (2, True)


def test_so_it_does_from_a_worker_and_a_wrong_keyword_has_none(llarp, walk):
    walk(step=stumble)
    with closing(Workers(lambda rows: GymnasiumBatch("Walk-v0", rows, image_size=8), 1, 8, 1, 60)) as env:
        env.reset(seed=0)
        with pytest.raises(RunError, match=r'in stumble\n    return {}\["my key"\]'):
            env.step(np.zeros(1, int))
    code, printed = llarp("eval", "policy=random", "env=CartPole-v1", "env_kwargs.poles=2")
    assert (code, "'poles'" in printed, "Traceback" in printed) == (2, True, False)


def test_the_last_info_is_recorded_and_gives_crafters_score(walk, monkeypatch, capsys):
    def info(self):
        unlocked = {"far": np.int64(self.far), "never": 0}
        left_out = {"map": np.ones((64, 64)), "handle": object(), "dtype": np.float32}
        return {"achievements": unlocked, "at": np.ones(2), **left_out}

    walk(info=info)
    package.evaluate(onwards, QUIET, count=2)
    assert [r["info"] for r in records()] == [{"achievements": {"far": 4, "never": 0}, "at": [1, 1]}] * 2
    monkeypatch.setattr("sys.argv", ["", "out/episodes.jsonl"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/crafter_score.py"))
    assert capsys.readouterr().out.split()[-1] == f"{101**0.5 - 1:.2f}%"


def test_a_withheld_text_that_info_repeats_stays_out_of_the_records(llarp, walk):
    walk(info=lambda _: {"tried": ["ada:hunter2", 3], "room": "the cellar"})
    keywords = "env_kwargs.login={key: hunter2, hint: ''}", "env_kwargs.room=cellar", "public_env_kwargs=room"
    assert (
        llarp("eval", "policy=random", *keywords, *(f"{k}={x}" for k, x in QUIET.items()), "count=1")[0] == 0
    )
    assert records()[0]["info"] == {"tried": ["(withheld)", 3], "room": "the cellar"}


def test_a_clock_in_info_does_not_make_a_finished_runs_evaluation_another(llarp, walk):
    clock = itertools.count()
    walk(info=lambda _: {"time": next(clock)})
    times = set()
    for _ in range(2):
        assert llarp("train", *SHORT, "run.total_steps=1", "run.eval_episodes=1")[0] == 0
        times.add(records("run/eval")[0]["info"]["time"])
    assert (len(times), [folder.name for folder in Path("run").glob("eval*")]) == (2, ["eval"])


def test_a_taken_folder_is_refused_before_any_random_play(walk, monkeypatch):
    monkeypatch.setattr("llarp.evaluation.random_play.scores", stumble)
    Path("out").mkdir()
    Path("out/results.json").write_text("mine")
    with pytest.raises(package.InputError, match=r"results\.json"):
        package.evaluate(onwards, QUIET, count=1)


def test_efficiency_counts_the_step_at_which_success_came(walk):
    walk(info=lambda _: {"success": True})
    package.evaluate(onwards, QUIET, count=1)
    assert [(r["steps"], r["success_step"], r["efficiency"]) for r in records()] == [(4, 1, 0.75)]
    env = GymnasiumBatch("Walk-v0", 1, image_size=32)
    assert [(e.steps, e.efficiency) for e in rollouts(env, tiny_policy(env))(5).finished] == [(4, 0.75)]


def test_a_report_has_settings_losses_random_play_and_renderings_and_no_secret(llarp, walk, tmp_path):
    keywords = "env_kwargs.key=hunter2", f"env_kwargs.maps={tmp_path}/maps/a.txt", "public_env_kwargs=maps"
    words = *SHORT, *keywords, "run.total_steps=24", "run.eval_episodes=30", "ppo.gamma=0.5"
    code, printed = llarp("train", *words)
    page = page_of("run/eval")
    (method,) = page["methods"]
    settings = method["settings"]
    assert [settings[key] for key in ("ppo.gamma", "env_kwargs.key", "env_kwargs.maps")] == [
        "0.5",
        "(withheld)",
        "a.txt",
    ]
    assert ("hunter2" in json.dumps(page), str(tmp_path) in json.dumps(settings)) == (False, False)

    log = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [point[:2] for point in method["losses"]["value_loss"]] == [
        [u["steps"], u["value_loss"]] for u in log
    ]

    assert llarp("eval", "policy=random", "env=Walk-v0", "count=30", "out=out")[0] == 0
    expected = np.mean([sum(record["rewards"]) for record in records()[:20]])
    assert (code, "random play" in printed, method["random_play"]["Walk-v0"]["return"]) == (0, True, expected)

    shown = next(episode for episode in page["episodes"] if episode["frames"])
    frames = [iio.imread(base64.b64decode(page["images"][n].partition(",")[2])) for n in shown["frames"]]
    assert brightness(frames) == np.cumsum([0, *shown["rewards"]]).tolist()
    assert llarp("replay", "out", records()[0]["id"], "out=again.gif")[0] == 0
    assert Path("again.gif").read_bytes() == Path("out/episodes.gif").read_bytes()


@pytest.mark.parametrize("render", [stumble, lambda _: os._exit(1)], ids=["error", "crash"])
def test_a_renderer_that_fails_costs_the_pictures_alone(llarp, walk, render):
    walk(render=render)
    code, printed = llarp("eval", "policy=random", "env=Walk-v0", "count=1", "out=out")
    assert (code, "no pictures" in printed, page_of("out")["images"]) == (0, True, [])


def test_episodes_that_no_seed_repeats_are_shown_as_they_were_played(llarp, walk):
    walk(observe=Walk.picture, step=lambda self, _: Walk.step(self, secrets.randbelow(2)))
    assert llarp("eval", "policy=random", "env=Walk-v0", "count=3", "out=out")[0] == 0
    expected = np.cumsum([0, *records()[0]["rewards"]]).tolist()
    assert brightness(iio.imread("out/episodes.gif")) == expected


def test_a_frame_is_traced_to_the_step_that_first_had_it(walk):
    walk(observe=Walk.picture)
    env = GymnasiumBatch("Walk-v0", 1, image_size=8)
    env.reset(seed=0)
    assert [env.step(np.array([action]))[-1]["frame_since"][0] for action in (0, 1, 0, 1)] == [0, 2, 2, 4]


def test_a_replay_that_strays_shows_only_what_came_out_the_same(walk):
    turns = []

    def step(self, action):
        """Once the agent has played, its third step goes nowhere."""
        return Walk.step(self, 0 if len(turns) == 4 and self.far == 2 else action)

    walk(observe=Walk.picture, step=step)
    package.evaluate(lambda turn: turns.append(turn) or [1], QUIET, count=1, report_frames=1)
    assert len(page_of("out")["episodes"][0]["frames"]) == 3


@pytest.mark.parametrize("members", [{}, {"observe": Walk.picture}], ids=["rendering", "camera"])
def test_play_shows_a_policy_in_its_own_environment(llarp, walk, members):
    walk(**members)
    assert llarp("train", *SHORT, "run.total_steps=1", "run.eval_episodes=1")[0] == 0
    (record,) = records("run/eval")
    code, printed = llarp("play", "policy=run", "out=play.gif")
    assert (code, f"Return {sum(record['rewards']):g}, after 4 steps." in printed) == (0, True)
    assert brightness(iio.imread("play.gif")) == np.cumsum([0, *record["rewards"]]).tolist()
    assert "instruction is for Language Rearrangement" in llarp("play", "policy=run", "Walk on.")[1]
