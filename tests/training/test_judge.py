"""A language model's reward: what the model is told, what is paid for its verdicts, and what is refused."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import Mock, patch

import gymnasium
import pytest
import tasks  # noqa: F401
import torch
from gymnasium import spaces
from processes import metrics, weights
from tiny import saved_llama

import llarp as package
from llarp.config.settings import JudgeSettings
from llarp.training import wandb_mirror
from llarp.training.judge.answers import LocalAnswers
from llarp.training.judge.prompt import Case, Step
from llarp.training.judge.verdicts import Verdicts

SMALL = {"preset": "smoke", "run.eval_episodes": 0, "run.dir": "run", "run.total_steps": 60}
SMALL |= {"ppo.num_envs": 2, "ppo.rollout_steps": 3, "judge.model": "random:tiny"}
LENGTH = 8


class Kitchen(gymnasium.Env):
    """It pays nothing. `take` fills an empty hand, and `leave` empties a full one."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(instruction=spaces.Text(20), holding=spaces.Discrete(2))

    def __init__(self):
        self.metadata = {"skills": [("wait", ""), ("take", "tin mug"), ("leave", "tin mug")]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.holding = 0
        return {"instruction": "tidy", "holding": 0}, {}

    def step(self, action):
        self.holding = (self.holding, 1, 0)[action]
        return {"instruction": "tidy", "holding": self.holding}, 0.0, False, False, {}


gymnasium.register("Kitchen-v0", Kitchen, max_episode_steps=LENGTH)


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def write_prompt(question, answer="yes"):
    Path("prompt.yaml").write_text(json.dumps({"question": question, "answer": answer}))
    return {"judge.prompt": "prompt.yaml"}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def learned(monkeypatch):
    """By row, the skill and the reward of each step that the objective gets."""
    steps = defaultdict(list)
    update = package.PPO.update

    def noting(self, rollout, *more):
        for time, row in rollout["acted"].nonzero().tolist():
            steps[row].append((rollout["skill"][time, row].item(), rollout["reward"][time, row].item()))
        return update(self, rollout, *more)

    monkeypatch.setattr(package.PPO, "update", noting)
    return steps


@pytest.fixture
def asked(monkeypatch):
    """The questions that a local model gets. It believes a step the more, the more steps came before it."""
    questions = []

    def probabilities(_, batch):
        questions.extend(question for question, _ in batch)
        return [
            0.25 if "Do something" in question else 0.5 + question.count(";") / 16 for question, _ in batch
        ]

    monkeypatch.setattr(LocalAnswers, "probabilities", probabilities)
    return questions


WHOLE_STORY = "{{ instruction }}: {% for s in earlier %}{{ s.skill }} {{ s.hand }}; {% endfor %}"
WHOLE_STORY += "{{ step.skill }} {{ step.hand }}"


@pytest.mark.parametrize("more", [{}, {"algorithm": "grpo", "ppo.group_size": 2}], ids=["ppo", "grpo"])
def test_an_episode_is_paid_its_best_verdict_on_each_step_once_and_reports_the_tasks_own_return(
    learned, asked, more
):
    # A rollout is long enough for both verbs to change the hand in the first.
    own = {"env": "Kitchen-v0", "judge.weight": 4, "ppo.num_envs": 8, "run.total_steps": 140}
    logged = package.train(SMALL | own | more | write_prompt(WHOLE_STORY)).metrics

    stories = set()
    for steps in learned.values():
        for start in range(0, len(steps), LENGTH):
            holding, story, totals, best = 0, [], Counter(), Counter()
            for skill, reward in steps[start : start + LENGTH]:
                before, holding = holding, (holding, 1, 0)[skill]
                hand = {(0, 0): "empty", (0, 1): "fills", (1, 1): "full", (1, 0): "empties"}[before, holding]
                story.append(f"{['wait', 'take tin mug', 'leave tin mug'][skill]} {hand}")
                totals[story[-1]] += reward
                if skill == 0 or before != holding:
                    best[story[-1]] = 4 * (0.25 + (len(story) - 1) / 16)
                    stories.add("tidy: " + "; ".join(story))
            assert +totals == best
    assert {question for question in asked if question.startswith("tidy")} == stories
    assert len(asked) == len(set(asked)) == sum(line["judge_questions"] for line in logged)
    assert {line["episode_reward"] for line in logged if line["episodes"]} == {0}
    paid = sum(reward for steps in learned.values() for _, reward in steps)
    counts = torch.tensor([0, *(line["steps"] for line in logged)]).diff().tolist()
    assert sum(n * line["judge_reward"] for n, line in zip(counts, logged, strict=True)) == pytest.approx(
        paid
    )


def test_an_episode_that_outlasts_the_policys_memory_is_not_paid_again(learned, asked):
    package.train(SMALL | {"env": "Kitchen-v0", "policy.memory_steps": 4} | write_prompt("{{ instruction }}"))
    episodes = [steps[n : n + LENGTH] for steps in learned.values() for n in range(0, len(steps), LENGTH)]
    takes = [sum(reward for skill, reward in episode if skill == 1) for episode in episodes[1:4]]
    assert max(takes) == 0.25


@pytest.mark.usefixtures("asked")
def test_a_run_that_stops_within_its_episodes_ends_as_an_unbroken_one():
    settings = SMALL | {"env": "Kitchen-v0", "run.total_steps": 24} | write_prompt(WHOLE_STORY)
    package.train(settings | {"run.dir": "unbroken"})
    for _ in range(4):
        package.train(settings, callbacks=[lambda *_: True])
    package.train(settings)
    assert weights(Path("run")) == weights(Path("unbroken"))
    assert metrics(Path("run")) == metrics(Path("unbroken"))


def test_an_offered_text_is_judged_by_its_words(asked):
    own = {"env": "Doors-v0", "policy.head": "words", "policy.lora_rank": 2, "run.total_steps": 30}
    package.train(SMALL | own | write_prompt("{{ step.verb }}/{{ step.argument }}"))
    assert {"open/red door", "open/blue door"} <= set(asked)
    assert set(asked) <= {"open/red door", "open/blue door", "open/red door slowly", "wait/"}


def test_a_local_verdict_is_the_probability_that_the_instruction_adds():
    known = [
        "?",
        "Do",
        "something",
        ".",
        "ring",
        "pull",
        "the",
        "bell",
        "apple",
        "sofa",
        "go",
        "to",
        "a",
        "red",
        "move",
    ]
    model, tokenizer = saved_llama("model", known)
    write_prompt("{{ instruction }} {{ step.verb }}", "{{ step.argument }}")
    verdicts = Verdicts(JudgeSettings(model="model", prompt="prompt.yaml"), "cpu", "fp32")

    def next_word(text):
        return model(**tokenizer(text, return_tensors="pt")).logits[0, -1].softmax(dim=0)

    gains = (next_word("ring bell pull") - next_word("Do something. pull")).tolist()
    cases = [Case("ring bell", [], Step("pull", word, "empty")) for word in known]
    assert min(gains) < -0.01 < 0.01 < max(gains)
    assert verdicts.of(cases) == pytest.approx([max(gain, 0) for gain in gains], abs=1e-5)


def at(server):
    return {"judge.model": "m", "judge.endpoint": server.setting.partition("=")[2], "judge.retries": 0}


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("Yes.", 1), ("<think>No, wait.</think> **yes**, it did", 1), ("No, not yes.", 0), ("Yesterday", 0)],
)
def test_an_endpoints_verdict_is_whether_its_reply_begins_with_the_answer(server, reply, verdict):
    server.script = [reply]
    verdicts = Verdicts(JudgeSettings(model="m", endpoint=at(server)["judge.endpoint"]), "cpu", "auto")
    case = Case("Ring the bell.", [Step("take", "rope", "fills")], Step("pull", "rope", "full"))
    assert verdicts.of([case, case]).tolist() == [verdict] * 2
    ((message,),) = (request["messages"] for request in server.requests)
    assert all(text in message["content"] for text in ("Ring the bell.", "take rope", "pull rope", "full"))


def test_an_endpoints_address_stays_out_of_the_policy_and_of_wandb(server):
    server.script = ["Yes"]
    own = at(server) | {"run.total_steps": 6, "wandb.mode": "disabled"}
    own["judge.endpoint"] += "?key=hush"
    assert package.train(SMALL | own).metrics[0]["judge_reward"] > 0
    assert "hush" not in "".join(
        Path("run/policy", name).read_text() for name in ("config.json", "README.md")
    )
    Path("run/wandb").mkdir(exist_ok=True)
    with patch("wandb.init", return_value=Mock(dir="run/wandb")) as init:
        wandb_mirror._open_run(Path("run"))
    assert init.call_args.kwargs["config"]["judge"]["model"] == "m"
    assert "hush" not in str(init.call_args)


def test_an_endpoint_that_fails_stops_the_run_and_the_message_names_the_judges_settings(llarp, server):
    server.script = [500]
    code, printed = llarp("train", *words(SMALL | at(server)))
    assert (code, "judge.endpoint" in printed, "agent." in printed) == (1, True, False)


@pytest.mark.parametrize(
    ("settings", "question", "cause"),
    [
        ({"env": "Robot-v0"}, None, "actions that have names"),
        ({"env": "Dial-v0"}, None, "actions that have names"),
        ({"judge.model": "null"}, "Good?", "need judge.model"),
        ({"judge.endpoint": "localhost"}, None, "judge.endpoint must be a URL"),
        ({"judge.prompt": "lost.yaml"}, None, "lost.yaml"),
        ({}, "{{ goal }}", "'goal' is undefined"),
        ({}, "{{ step", "no Jinja template"),
        ({}, "{{ '' }}", "the answer empty"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_run_begins(llarp, settings, question, cause):
    code, printed = llarp("train", *words(SMALL | (write_prompt(question) if question else {}) | settings))
    assert (code, cause in " ".join(printed.split())) == (2, True), printed
    assert not Path("run").exists()


def test_a_run_cannot_go_on_with_an_edited_prompt(llarp):
    assert llarp("train", *words(SMALL | write_prompt("Good?") | {"run.total_steps": 6}))[0] == 0
    code, printed = llarp("train", *words(SMALL | write_prompt("Bad?")))
    assert (code, "holds has changed" in " ".join(printed.split())) == (2, True)
