"""An endpoint's quirks are met or explained, and what is no reply of the model's is never scored."""

import json
from pathlib import Path

import pytest

from llarp.config.settings import ChatSettings
from llarp.evaluation.chat.endpoint import Endpoint
from llarp.evaluation.chat.protocol import Question
from llarp_base.errors import InputError, RunError

ASK = (
    "eval",
    "policy=llm",
    "agent.model=m",
    "splits=[train]",
    "count=1",
    "out=out",
    "gif_episodes=0",
    "report_frames=0",
)
QUESTION = Question([("user", "What now?")])


def completion(content, ending="stop", model=None, **message):
    """The body of an endpoint's reply."""
    choice = {"message": {"content": content, **message}, "finish_reason": ending}
    return json.dumps({"model": model, "choices": [choice]}).encode()


def endpoint_at(server, path=""):
    return Endpoint(ChatSettings(endpoint=server.setting.partition("=")[2] + path, model="m", retries=0))


def summary():
    return json.loads(Path("out/results.json").read_text())


def refusal(words, status=400):
    return status, json.dumps({"error": {"message": words}}).encode()


def first_skill():
    return json.loads(Path("out/episodes.jsonl").read_text())["skills"][0]


@pytest.mark.parametrize(
    ("words", "is_for_length"),
    [
        ("max_tokens is too large: 4096. This model supports at most 2048 completion tokens.", True),
        ("This model's maximum context length is 2048 tokens. However, you requested 4200 tokens.", True),
        ("`inputs` tokens + `max_new_tokens` must be <= 2048.", True),
        ("Invalid token. Pass a valid API key.", False),
    ],
)
def test_a_refusal_names_the_setting_that_it_is_about(server, words, is_for_length):
    server.script = [refusal(words)]
    with pytest.raises(InputError) as raised:
        endpoint_at(server).answer([QUESTION])
    named = [setting in str(raised.value) for setting in ("Lower agent.reply_tokens", "LLARP_API_KEY")]
    assert named == [is_for_length, not is_for_length]


def test_a_model_that_rejects_max_tokens_and_temperature_is_asked_without_them(llarp, server, caplog):
    server.script = [
        refusal("'max_tokens' is not supported. Use 'max_completion_tokens'."),
        refusal("'temperature' does not support 0."),
        "<think>nav chair</think>nav sofa",
    ]
    assert llarp(*ASK, server.setting, "agent.retries=0")[0] == 0
    options = {key: value for key, value in server.requests[-1].items() if "tokens" in key or "temp" in key}
    assert (options, first_skill()) == ({"max_completion_tokens": 4096}, "nav sofa")
    assert "does not support 0" in caplog.text
    assert summary()["greedy"] is False


@pytest.mark.parametrize("content", [None, "", "<think>First I will, nav sofa"])
def test_a_reply_that_is_cut_off_while_reasoning_is_explained(llarp, server, content):
    server.script = [completion(content, "length")]
    code, printed = llarp(*ASK, server.setting)
    assert (code, "Raise agent.reply_tokens" in printed, Path("out/results.json").exists()) == (
        1,
        True,
        False,
    )


def test_a_limit_by_the_minute_is_waited_out_or_reported_in_the_servers_words(llarp, server, monkeypatch):
    pauses, limited = [], refusal("3 requests per minute. Try again in 6.5s.", 429)
    monkeypatch.setattr("llarp.evaluation.chat.endpoint.sleep", pauses.append)
    server.script = [limited] * 6 + ["nav sofa"]
    assert (llarp(*ASK, server.setting)[0], first_skill(), min(pauses)) == (0, "nav sofa", 6.5)
    pauses.clear()
    server.script = [limited]
    code, printed = llarp(*ASK, server.setting)
    assert (code, "3 requests per minute" in printed, 60 < sum(pauses) < 120) == (1, True, True)


@pytest.mark.parametrize("key", [None, "ours"])
def test_nothing_from_openais_variables_reaches_the_server(server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: private\nX-Token: private\naccept: private")
    monkeypatch.setenv("OPENAI_BASE_URL", server.setting.partition("=")[2] + "elsewhere")
    monkeypatch.setenv("LLARP_API_KEY", key or "")
    server.script = ["nav sofa"]
    assert endpoint_at(server, "chat/completions?api-version=1").answer([QUESTION]) == ["nav sofa"]
    assert "private" not in str(server.headers)
    assert server.headers.get_all("Authorization") == (key and ["Bearer ours"])
    assert server.headers["Content-Type"] == "application/json"
    assert server.requests[0]["path"] == "/v1/chat/completions?api-version=1"


def test_a_message_that_quotes_the_server_hides_the_key(server, monkeypatch):
    monkeypatch.setenv("LLARP_API_KEY", "secret")
    server.script = [refusal("secret is a wrong key", 401)]
    with pytest.raises(InputError, match="… is a wrong key"):
        endpoint_at(server).answer([QUESTION])


@pytest.mark.parametrize(
    "body",
    [
        completion(
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "open fridge"}]},
                {"type": "reasoning", "text": "open fridge"},
                {"type": "text", "text": "nav "},
                {"type": "text", "text": "sofa"},
            ]
        ),
        completion("nav sofa", reasoning_content="open fridge"),
        completion("open fridge</think>nav sofa"),
    ],
)
def test_only_the_answer_is_taken_from_a_reply_with_reasoning(server, body):
    server.script = [body]
    assert endpoint_at(server).answer([QUESTION]) == ["nav sofa"]


@pytest.mark.parametrize(
    "body",
    [
        503,
        refusal("overloaded", 200),
        b"<html>Please sign in.</html>",
        b'{"object": "error", "message": "overloaded"}',
        b'{"choices": []}',
        b'{"choices": [{"message": "nav sink"}]}',
        completion("nav sink", "error"),
        completion(None),
        completion("", reasoning="nav sink"),
        completion("", "tool_calls", tool_calls=[{"id": "1"}]),
    ],
)
def test_what_is_no_reply_is_asked_again_and_in_the_end_stops_the_evaluation(server, body):
    server.script = ["nav sofa", body, body, "pick cup", body]
    endpoint = endpoint_at(server)
    assert [endpoint.answer([QUESTION]) for _ in range(2)] == [["nav sofa"], ["pick cup"]]
    assert endpoint.counts["unanswered"] == 2
    with pytest.raises(RunError, match="It said"):
        endpoint.answer([QUESTION])
    assert len(server.requests) == 4 + 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (completion("nav sink", "content_filter"), "withheld"),
        (completion(None, refusal="This was blocked."), "withheld.*This was blocked"),
        (completion("nav sink, pick", "length", reasoning="Let me see."), "reply_tokens"),
        (completion("Let me see. I could\nnav fridge, open fridge\nbut", "length"), "reply_tokens"),
    ],
)
def test_one_filtered_or_cut_off_reply_among_good_ones_stops_the_evaluation(server, body, message):
    server.script = ["nav sofa", body, "nav sofa"]
    with pytest.raises(RunError, match=message):
        endpoint_at(server).answer([QUESTION] * 3)


def test_the_model_that_answers_gets_the_credit(llarp, server):
    server.script = [completion("nav sofa, nav sink, " * 20, "length", model="small")]
    assert llarp(*ASK, server.setting)[0] == 0
    assert (summary()["model"], summary()["requested_model"]) == ("small", "m")
    assert (first_skill(), summary()["chat"]["cut_off"]) == ("nav sofa", 1)


def test_two_models_share_no_score(server):
    server.script = [completion("nav sofa", model="m"), completion("nav sofa", model="fallback")]
    with pytest.raises(InputError, match="'fallback'"):
        endpoint_at(server).answer([QUESTION] * 2)
