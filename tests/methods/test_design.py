"""`llarp design`, with a scripted endpoint in the model's place."""

import json
from pathlib import Path

import gymnasium
import pytest
import tasks
import yaml
from tiny import saved_llama

from llarp.evaluation.chat.protocol import Exchange
from llarp.methods.design import prompt
from llarp.methods.design.settings import parse

TASK = (
    "design",
    "preset=smoke",
    "run.dir=run",
    "env=Toll-v0",
    "names=[left,right]",
    "description=Pay the toll.",
)
LEARNING = "train.run.total_steps=384", "train.ppo.learning_rate=0.02", "train.ppo.gamma=0", "episodes=8"
WAITS = "idle = 50 * (action == 0)"
PAYS = "Here it is:\n```python\npay = action  # It must.\nbase = 2\n```"


class Toll(tasks.Named):
    """Success costs reward, so the task's own return misleads too."""

    def step(self, action):
        observation, _, ended, _, info = super().step(action)
        return observation, -float(action), ended, False, info | {"success": ended and action == 1}


gymnasium.register("Toll-v0", Toll, kwargs={"skills": ["wait", "pay"]})


@pytest.fixture
def design(llarp, server):
    """One proposal a round, so that the script's order is theirs."""
    return lambda *words: llarp(*TASK, server.setting, "agent.model=m", "proposals=1", *words)


def asked(server):
    return ["\n".join(turn["content"] for turn in request["messages"]) for request in server.requests]


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_the_model_is_told_what_happened_and_the_winner_is_the_one_with_most_true_success(
    design, server, llarp
):
    server.script = [WAITS, "bad = open('made', 'w')", PAYS, WAITS]
    code, printed = design(*LEARNING, "rounds=4")
    assert code == 0, printed
    first, second, third, fourth, *controls = asked(server)
    assert "Pay the toll." in first
    assert "left, right, old_left, old_right, action, info_steps_left, reward, terminated, success" in first
    assert (WAITS in second, "idle paid" in second, " 0% success" in second) == (True, True, True)
    assert (WAITS in third, "is not allowed" in third, Path("made").exists()) == (True, True, False)
    assert ("base paid 2, then 2, then 2" in fourth, WAITS in fourth) == (True, False)
    assert controls == [first] * 3
    assert {request["temperature"] for request in server.requests} == {1}

    assert yaml.safe_load(Path("run/reward.yaml").read_text())["terms"] == {"pay": "action", "base": "2"}
    assert list(yaml.safe_load(Path("run/reward-no_feedback.yaml").read_text())["terms"]) == ["idle"]
    fresh = json.loads(Path("run/tables.json").read_text())["tables"]["On fresh seeds"]
    success = {part: row["Success, %"][0] for part, row in fresh.items()}
    assert success == pytest.approx({"feedback": 100, "no_feedback": 0, "own_reward": 0}, abs=25)
    # A reward that was proposed five times has been trained on once, and the winners on other seeds.
    assert (
        sorted(path.name for path in Path("run").glob("trials/*/seed-?")) == ["seed-0"] * 2 + ["seed-1"] * 3
    )
    train = "train", "preset=smoke", "env=Toll-v0", "run.total_steps=1", "run.eval_episodes=0"
    assert llarp(*train, "reward_file=run/reward.yaml")[0] == 0


def test_a_search_goes_on_where_it_stopped_and_overwrites_nothing(design, server):
    words = "run.only=feedback", "agent.retries=0", server.setting.replace("//", "//me:hunter2@")
    words += ("env_kwargs.skills=[stay,give]",)
    Path("run").mkdir()
    Path("run/reward.yaml").write_text("mine")
    assert (design(*words)[0], contents()) == (2, {Path("run/reward.yaml"): b"mine"})
    Path("run/reward.yaml").unlink()

    server.script = [WAITS, 500]
    assert design(*words)[0] == 1
    stopped = {path: content for path, content in contents().items() if len(path.parts) > 2}
    server.requests.clear()
    server.script = [WAITS]
    assert (design(*words)[0], len(server.requests)) == (0, 1)
    assert stopped.items() < contents().items()
    scored = [json.loads(path.read_text()) for path in Path("run").glob("trials/*/*/eval/results.json")]
    assert [its["env_kwargs"] for its in scored] == [{"skills": ["stay", "give"]}] * 2

    Path("run/reward.yaml").write_text("edited")
    assert (design(*words)[0], len(server.requests)) == (0, 1)
    assert Path("run/reward-earlier.yaml").read_text() == "edited"
    assert not any(b"hunter2" in content for content in contents().values())
    code, printed = design(*words, "train.ppo.gamma=0.5")
    assert (code, "cannot go on with these settings" in printed) == (2, True)


def test_a_local_model_samples_by_the_seed_and_no_winner_is_made_up(llarp, tmp_path):
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    saved_llama(tmp_path / "model", ["?", "end", "a", "b", "\n"], eos_token="end", chat_template=template)

    def replies(folder, seed, *more):
        own = "agent.model=model", "agent.reply_tokens=64", "rounds=1", "proposals=4", *more
        code, printed = llarp(*TASK, *own, f"run.dir={folder}", f"run.seed={seed}")
        assert (code, "no reply was a reward" in printed) == (1, True), printed
        assert not Path(folder, "reward.yaml").exists()
        return json.loads(Path(folder, "rounds/1.json").read_text())["data"]["replies"]

    first = replies("one", 0)
    assert len(set(first)) > 1
    assert replies("again", 0) == first != replies("other", 1)
    started = replies("started", 0, "agent.starts=[a,b b]")
    rests = [reply.removeprefix(start) for reply, start in zip(started, ["a", "b b"] * 2, strict=True)]
    assert (rests != first, [reply[0] for reply in started]) == (True, ["a", "b", "a", "b"])


def test_a_line_that_was_cut_off_is_no_term():
    kept = [prompt.whole_lines("a =", Exchange(" 1\nb = 0.", "", cut_off, 1, 1)) for cut_off in (True, False)]
    assert kept == ["a = 1", "a = 1\nb = 0."]


def test_the_example_parses_as_it_is_written():
    settings = parse([f"config={Path(__file__).parents[2] / 'examples/mountain_car.yaml'}"])
    assert (settings.names, settings.train["run.total_steps"]) == (["position", "velocity"], "20_000")


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("description=null", "say what it asks"),
        ("run.only=fedback", "Did you mean 'feedback'?"),
        ("env=Tol-v0", "cannot make Tol-v0"),
        ("names=[one]", "observes 2 numbers"),
        ("train.ppo.gama=0.9", "Did you mean 'ppo.gamma'?"),
        ("train.run.seed=1", "train.run.seed is set by"),
        ("train.env_kwargs.key=secret", "train.env_kwargs.key is set by"),
        ("agent.starts=[a =]", "for a local model"),
        ("agent.endpoint=nowhere", "must be a URL"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_asked(design, server, tmp_path, word, cause):
    code, printed = design(word)
    assert (code, cause in printed, server.requests, list(tmp_path.iterdir())) == (2, True, [], []), printed
