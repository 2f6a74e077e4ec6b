import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from minigrid.wrappers import RGBImgPartialObsWrapper
from processes import metrics, weights
from tiny import FEATURED

from llarp.envs.gymnasium_batch import TRAINING_SEEDS, GymnasiumBatch, trials

TINY = "train", "preset=smoke", "run.dir=run", "run.eval_episodes=0"


class Lamp(gymnasium.Env):
    """Action 4 is right if the lamp has the colour that the goal names, and action 3 if not."""

    action_space = spaces.Discrete(2, start=3)
    observation_space = spaces.Dict(view=spaces.Box(0, 255, (9, 12, 3), np.uint8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit, self.named = self.np_random.integers(2, size=2)
        self.seen = {"view": np.zeros((9, 12, 3), np.uint8)}
        self.seen["view"][:4, :6, self.lit] = 255
        self.seen |= {"goal": ["red", "green"][self.named]}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == 3 + (self.lit == self.named)), True, False, {}


gymnasium.register("Lamp-v0", Lamp, disable_env_checker=True)


def test_a_policy_learns_a_task_that_needs_both_the_image_and_the_text(llarp, tmp_path):
    quick = "ppo.num_envs=32", "ppo.rollout_steps=4", "ppo.learning_rate=3e-3", "ppo.reward_scale=1"
    assert llarp(*TINY, "env=Lamp-v0", "run.total_steps=7000", *quick)[0] == 0
    scores = []
    for agent in (["policy=run"], ["policy=random", "env=Lamp-v0"]):
        assert llarp("eval", *agent, "count=200", "out=out")[0] == 0
        results = json.loads((tmp_path / "out/results.json").read_text())
        assert (results["world"], results["total"]) == ("Lamp-v0", None)
        scores.append(results["splits"]["Lamp-v0"]["return"])
    assert scores[0] > 0.9 > 0.65 > scores[1]


def test_babyai_rows_show_the_pixels_and_rewards_of_minigrid_itself():
    (trial,), rng = trials("BabyAI-GoToObj-v0", 1, seed=3), np.random.default_rng(0)
    assert trial.seed < TRAINING_SEEDS[0]
    ours = GymnasiumBatch("BabyAI-GoToObj-v0", 1, image_size=56, seeds=[trial.seed])
    theirs = RGBImgPartialObsWrapper(gymnasium.make("BabyAI-GoToObj-v0"))
    assert (
        ours.reset()[0]["instruction"]
        == (theirs.reset(seed=trial.seed)[0]["mission"],)
        == (trial.instruction,)
    )
    assert ours.metadata["skills"][:3] == [("left", ""), ("right", ""), ("forward", "")]
    ended = False
    while not ended:
        action = rng.integers(3)
        (seen, *outcome, info), (expected, *wanted, _) = ours.step([action]), theirs.step(action)
        assert np.array_equal(seen["image"][0], expected["image"])
        assert [column[0] for column in outcome] == wanted
        ended = wanted[1] or wanted[2]
    assert info["success"][0] == (wanted[0] > 0)


def test_a_babyai_run_resumes_exactly(llarp, tmp_path):
    words = *TINY, *FEATURED, "env=BabyAI-GoToLocal-v0", "ppo.anneal=false"
    for name, steps in (("whole", 500), ("run", 200), ("run", 500)):
        assert llarp(*words, f"run.dir={name}", f"run.total_steps={steps}")[0] == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TINY, "env=[Lamp-v0,Lamp-v0]"], "twice"),
        ([*TINY, "env=[Lamp-v0"], "bracket"),
        ([*TINY, "env=BabyAI-GoToObjj-v0"], "Did you mean"),
        ([*TINY, "env=no_such_package:Room-v0"], "install the package"),
        (
            [*TINY, "env=Lamp-v0", "run.imitation_steps=5"],
            "run.imitation_steps is for Language Rearrangement",
        ),
        (["eval", "policy=planner", "env=Lamp-v0"], "Language Rearrangement only"),
        (["eval", "policy=random", "env=Lamp-v0", "splits=[train]"], "splits is for"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused_by_cause(llarp, tmp_path, words, message):
    code, printed = llarp(*words)
    assert (code, message in printed, list(tmp_path.iterdir())) == (2, True, [])
