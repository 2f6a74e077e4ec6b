"""Templates, JSON plans, saved replies, other environments, and feedback for an agent of one's own."""

import json
import signal
import sys
import time
from pathlib import Path

import pytest
import tasks  # noqa: F401
from helpers import SKILL, solve, task_of
from processes import started

import llarp as package
from language_rearrangement import evaluation_episodes
from llarp.common.interface import Interface
from llarp.evaluation.chat import actions

QUIET = "gif_episodes=0", "report_frames=0", "out=out", "agent.model=mine"
ONE_MOVE = "splits=[rephrasing]", "count=1"


def records():
    return [json.loads(line) for line in Path("out/episodes.jsonl").read_text().splitlines()]


def completion(text, **more):
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    return json.dumps({"choices": [{"message": {"content": text, **more}}], "usage": usage}).encode()


def test_a_json_plan_of_ids_is_carried_out_and_every_exchange_is_saved(llarp, server):
    solve(task := task_of(evaluation_episodes("rephrasing", 1)[0]))
    reply = json.dumps(
        {"reasoning": "nav chair?", "executable_plan": [{"action_id": s} for s in task.skills]}
    )
    server.script = [completion(reply, reasoning="Let me see.")]
    assert llarp("eval", "policy=llm", "agent.prompt=json_plan", server.setting, *ONE_MOVE, *QUIET)[0] == 0
    ((request,), (record,)) = server.requests, records()
    assert (record["success"], request["max_tokens"]) == (True, 4096)
    assert f"{SKILL['pick apple']}: pick apple" in request["messages"][0]["content"]
    (said,) = record["remarks"][0]["chat"]
    assert said["prompt"] == [[message["role"], message["content"]] for message in request["messages"]]
    assert (said["reply"], said["prompt_tokens"], said["reply_tokens"]) == (f"Let me see.\n\n{reply}", 100, 7)
    assert json.loads(Path("out/results.json").read_text())["chat"]["prompt_tokens"] == 100


def test_a_template_of_ones_own_gets_its_examples_and_earlier_frames(llarp, server):
    examples = "examples:\n- {task: one, answer: first}\n- {task: two, answer: second}\n"
    Path("mine.yaml").write_text(
        f"system: Be brief.\nquestion: '{{{{ history | length }}}} so far'\n{examples}"
    )
    server.script = ["nav sofa"]
    own = "agent.prompt=mine.yaml", "agent.examples=1", "agent.earlier_frames=2"
    assert llarp("eval", "policy=vlm", *own, server.setting, *ONE_MOVE, *QUIET)[0] == 0
    assert [message["content"] for message in server.requests[0]["messages"][:3]] == [
        "Be brief.",
        "one",
        "first",
    ]
    asked = [request["messages"][3]["content"] for request in server.requests]
    assert [(len(parts) - 1, parts[-1]["text"]) for parts in asked] == [
        (min(n + 1, 3), f"{n} so far") for n in range(4)
    ]
    assert asked[2][0] == asked[0][0] != asked[1][1]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("system: a", "needs the templates"),
        ("system: a\nquestion: '{{ goal }}'", "'goal' is undefined"),
        ("system: a\nquestion: '{% if %}'", "no Jinja template"),
        ("system: a\nquestion: b\nexample: []", "'examples'"),
    ],
)
def test_a_faulty_template_is_refused_before_any_request(llarp, server, template, cause):
    Path("mine.yaml").write_text(template)
    code, printed = llarp("eval", "policy=llm", "agent.prompt=mine.yaml", server.setting, *ONE_MOVE, *QUIET)
    assert (code, cause in printed, server.requests) == (2, True, [])


def test_an_evaluation_that_dies_asks_for_no_reply_twice(llarp, server):
    command = (
        "eval",
        "policy=vlm",
        "protocol=eb_habitat",
        "splits=[context]",
        "count=2",
        server.setting,
        *QUIET,
    )
    server.script = ["nav sofa, pick apple"]
    assert llarp(*command)[0] == 0
    unbroken = records()
    assert len(server.requests) == 8

    server.requests.clear()
    server.script = ["nav sofa, pick apple"] * 5 + [401]
    assert llarp(*command)[0] == 2
    (journal,) = Path("out").glob("replies-*")
    journal.write_text(journal.read_text() + '\n{"question": "cut sh')
    server.requests.clear()
    assert llarp(*command)[0] == 0
    assert (len(server.requests), records(), journal.exists()) == (3, unbroken, False)


@pytest.mark.slow
def test_after_a_kill_only_the_request_that_was_under_way_is_sent_again(llarp, server, tmp_path):
    command = "eval", "policy=vlm", "env=BabyAI-GoToRedBall-v0", "count=1", server.setting, *QUIET
    server.script = ["left, left, left, left"] * 5 + [None]
    with started(tmp_path, sys.executable, "-m", "llarp", *command) as job:
        while len(server.requests) < 6 and job.poll() is None:
            time.sleep(0.05)
    assert job.returncode == -signal.SIGKILL
    unanswered = server.requests[5]
    server.requests.clear()
    server.script = server.script[:1]
    assert llarp(*command)[0] == 0
    # The level ends after 64 steps, which are 16 plans.
    assert (server.requests[0], len(server.requests), records()[0]["steps"]) == (unanswered, 11, 64)


@pytest.mark.parametrize(
    ("env", "reply", "skill", "shown"),
    [
        ("Lift-v0", "I would Press, then press.", "press", "They are: press, leave, wait."),
        ("Doors-v0", "open red door", "open red door", "door is lit"),
        ("Dial-v0", "[11, 12.5]", "[11.0, 12.5]", "one from 10 to 14"),
        ("Switches-v0", "Not [9, 9] but [1, 2]", "[1, 2]", "one from 0 to 2"),
    ],
)
def test_a_chat_agent_plays_any_environment(llarp, server, env, reply, skill, shown):
    server.script = [reply]
    assert llarp("eval", "policy=llm", f"env={env}", "count=1", server.setting, *QUIET)[0] == 0
    (record,) = records()
    assert (set(record["skills"]), record["cause"]) == ({skill}, None)
    assert shown in " ".join(message["content"] for message in server.requests[0]["messages"])


def test_a_chat_agent_that_gives_up_escapes_no_costs(llarp, server):
    server.script = ["I am not sure."]
    assert llarp("eval", "policy=llm", "env=Pendulum-v1", "count=1", server.setting, *QUIET)[0] == 0
    assert (
        records()[0]["steps"]
        == json.loads(Path("out/results.json").read_text())["chat"]["random_steps"]
        == 200
    )


def test_names_are_read_whole_and_a_name_outranks_its_id():
    names = ["open", "open door", "go"]
    assert actions.named_in("Good: OPEN  door, reopen, go.", names).skills == [1, 2]
    steps = [{"action_id": 0, "action_name": "go"}, {"action_id": "1"}, {"action_id": 3}]
    assert actions.executable_plan(json.dumps({"executable_plan": steps}), names) == ([2, 1], 1)
    assert actions.numbers_in("[NaN] [1, 2]", Interface(centre=(0.0,), radius=(1.0,))) == []


@pytest.mark.parametrize("protocol", ["paper", "eb_habitat"])
def test_an_agent_of_ones_own_gets_feedback_only_under_its_protocol_and_is_marked(protocol, tmp_path, capsys):
    turns = []

    def agent(turn):
        turns.append(turn)
        return [SKILL["place sofa" if len(turns) > 1 else "nav sofa"]]

    quiet = {"gif_episodes": 0, "report_frames": 0, "out": tmp_path}
    results = package.evaluate(agent, protocol=protocol, splits=["context"], count=1, **quiet)
    told = [(turn.valid, turn.feedback) for turn in turns[:3]]
    assert (
        told == [(None, None)] * 3
        if protocol == "paper"
        else told
        == [
            ({}, {}),
            ({0: True}, {0: "nav sofa: done. You hold nothing."}),
            ({0: False}, {0: "place sofa: failed, your hand is empty. You hold nothing."}),
        ]
    )
    assert results["feedback"] == ("Given feedback" in capsys.readouterr().out) == (protocol == "eb_habitat")
