"""The environment that a stored policy or evaluation names."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from processes import SMOKE
from tiny import tiny_env, tiny_policy

from language_rearrangement import InputError
from llarp.evaluation.stored_env import chosen, mark_as_own

PLAIN = "count=1", "gif_episodes=0", "report_frames=0"
STORED = {"env": "not_imported:Lamp-v0", "env_kwargs": {"size": 3}}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("env", ["not_imported:Lamp-v0", "Lamp-v0"])
def test_naming_the_same_environment_keeps_its_keywords(env):
    assert chosen(env, {"limit": 9}, STORED, "policy") == (env, {"size": 3, "limit": 9})
    assert chosen(env, {"size": 4}, STORED, "policy") == (env, {"size": 4})
    assert chosen("Door-v0", None, STORED, "policy") == ("Door-v0", None)


def test_a_stored_text_reaches_an_environment_only_once_the_user_gives_it():
    stored = {"env": "json:Lamp-v0", "env_kwargs": {"size": [1, 2.5], "plugins": ["theirs"]}}
    for env in (None, "json:Lamp-v0"):
        with pytest.raises(InputError, match=r"add 'env_kwargs\.plugins="):
            chosen(env, None, stored, "policy")
    assert chosen(None, {"plugins": ["theirs"]}, stored, "policy") == tuple(stored.values())


@pytest.mark.parametrize("inside", ["", "policy", "best", "policies/step-8", "eval"])
def test_a_run_is_trusted_where_it_was_trained_and_its_copy_is_not(inside):
    stored = STORED | {"env_kwargs": {"colour": "red"}}
    Path("run", inside).mkdir(parents=True)
    Path("run/config.yaml").write_text(yaml.safe_dump(stored | {"run": {"dir": "run"}}))
    with pytest.raises(InputError, match="If you trust it"):
        chosen(None, None, stored, f"run/{inside}")  # As if a colleague's were unpacked here.
    mark_as_own(Path("run"), *stored.values())
    shutil.copytree("run", "copy")
    assert chosen(None, None, stored, f"run/{inside}") == tuple(stored.values())
    for origin, its in (("copy", stored), ("run", stored | {"env": "another:Lamp-v0"})):
        with pytest.raises(InputError, match=f"add env={its['env']} env_kwargs.colour=red"):
            chosen(None, None, its, f"{origin}/{inside}")


def test_a_mark_holds_for_its_own_keywords_only():
    mark_as_own(Path("run"), STORED["env"], {"colour": "red"})
    with pytest.raises(InputError, match="colour=blue"):
        chosen(None, None, STORED | {"env_kwargs": {"colour": "blue"}}, "run")


def test_eval_imports_the_module_of_a_policy_only_when_the_user_names_it(llarp, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("not_imported.py").write_text("open('imported', 'w').close()\nraise ImportError")
    policy = tiny_policy(tiny_env())
    policy.history = [{"seed": 0, "steps": 1, "imitation_steps": 0, "seconds": 1, **STORED}]
    policy.history[0] |= {"algorithm": "ppo", "demonstration_steps": 0, "measure": "auto"}
    policy.save_pretrained("theirs")
    code, printed = llarp("eval", "policy=theirs", *PLAIN)
    assert (code, f"env={STORED['env']}" in printed, Path("imported").exists()) == (2, True, False)
    llarp("eval", "policy=theirs", f"env={STORED['env']}", *PLAIN)
    assert Path("imported").exists()


class Lamp(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    colours = itertools.repeat(0)
    reward = 1.0
    success = True

    def reset(self, *, seed=None, options=None):
        self.frame = np.full((8, 8, 3), next(self.colours) % 256, np.uint8)
        return self.frame, {}

    def step(self, action):
        return self.frame, self.reward, True, False, {"success": self.success}


@pytest.mark.parametrize(("cache", "code"), [("cache", 0), ("file/cache", 2)])
def test_training_marks_its_run_and_does_without_if_the_cache_cannot_be_written(
    llarp, monkeypatch, cache, code
):
    Path("file").touch()
    monkeypatch.setenv("LLARP_CACHE", cache)
    spec = gymnasium.envs.registration.EnvSpec("Named-v0", lambda name: Lamp())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert llarp("train", *SMOKE, "env=Named-v0", "env_kwargs.name=Ada", "run.total_steps=1")[0] == 0
    assert llarp("eval", "policy=run", *PLAIN)[0] == code


@pytest.mark.parametrize(
    ("name", "value"), [("colours", itertools.count()), ("reward", 2.0), ("success", False)]
)
def test_an_episode_that_comes_out_otherwise_is_not_replayed(llarp, monkeypatch, name, value):
    spec = gymnasium.envs.registration.EnvSpec("Replayed-v0", Lamp)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    llarp("eval", "policy=random", "env=Replayed-v0", "out=out", *PLAIN)
    its_id = json.loads(Path("out/episodes.jsonl").read_text())["id"]
    assert llarp("replay", "out", its_id, "out=same.gif")[0] == 0
    monkeypatch.setattr(Lamp, name, value)
    assert (llarp("replay", "out", its_id, "out=other.gif")[0], Path("other.gif").exists()) == (2, False)
