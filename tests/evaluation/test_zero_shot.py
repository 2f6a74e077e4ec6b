import base64
import json

import imageio.v3 as iio
import numpy as np
import pytest
import torch
import transformers
from helpers import do, episode, solve, task_of
from tiny import saved_llama

from language_rearrangement import SKILLS, evaluation_episodes, text
from language_rearrangement.envs import RearrangementVectorEnv
from llarp.evaluation import runner
from llarp.evaluation.chat.local import LocalChat
from llarp.evaluation.chat.protocol import Question
from llarp_base.errors import RunError

(MOVE,) = evaluation_episodes("rephrasing", 1)
solve(solved := task_of(MOVE))
SOLUTION = [str(SKILLS[skill]) for skill in solved.skills]
ONE_EPISODE = (
    "splits=[rephrasing]",
    "count=1",
    "gif_episodes=0",
    "report_frames=0",
    "out=out",
    "agent.model=mine",
)


def outcome(tmp_path):
    results = json.loads((tmp_path / "out/results.json").read_text())
    counts = {event: count for event, count in results["chat"].items() if count}
    return results["splits"]["rephrasing"]["success"], counts, results["privileged"]


def test_a_plan_is_carried_out_after_a_timeout_and_a_busy_server(llarp, tmp_path, server, monkeypatch):
    monkeypatch.setenv("LLARP_API_KEY", "secret")
    server.script = [
        None,
        429,
        503,
        "Sure!\n" + "\n".join(f"{n}. {s.upper()}" for n, s in enumerate(SOLUTION)),
    ]
    assert llarp("eval", "policy=llm", server.setting, "agent.timeout=1", *ONE_EPISODE)[0] == 0
    assert outcome(tmp_path) == (1, {"requests": 1, "timeouts": 1, "retries": 3, "unknown_skills": 1}, False)
    last = server.requests[-1]
    assert (last["path"], last["model"], last["key"]) == ("/v1/chat/completions", "mine", "Bearer secret")
    assert last["messages"][-1] == {"role": "user", "content": MOVE.instruction}
    assert "secret" not in (tmp_path / "out/results.json").read_text()


def test_feedback_brings_a_new_plan_and_is_labelled_privileged(llarp, tmp_path, server):
    server.script = [f"{SOLUTION[2]}, {SOLUTION[3]}, nav chair", "", ", ".join(SOLUTION)]
    assert llarp("eval", "policy=llm_feedback", server.setting, *ONE_EPISODE)[0] == 0
    assert outcome(tmp_path) == (1, {"requests": 3, "unparsable": 1}, True)
    assert f"{SOLUTION[3]}: failed, your hand is empty" in server.requests[1]["messages"][-1]["content"]
    assert "nav chair" not in json.loads((tmp_path / "out/episodes.jsonl").read_text())["skills"]


@pytest.mark.parametrize(
    ("agent", "protocol", "lists_reach"),
    [("llm_feedback", "paper", True), ("llm_feedback", "eb_habitat", False), ("vlm", "eb_habitat", False)],
)
def test_under_eb_habitat_feedback_leaves_what_is_in_reach_to_the_picture(
    llarp, server, agent, protocol, lists_reach
):
    server.script = [f"{SOLUTION[0]}, {SOLUTION[3]}", ", ".join(SOLUTION)]
    assert llarp("eval", f"policy={agent}", f"protocol={protocol}", server.setting, *ONE_EPISODE)[0] == 0
    told = str(server.requests[1]["messages"][-1]["content"])
    assert ("failed" in told, "You hold nothing." in told, "in reach:" in told) == (True, True, lists_reach)


def test_a_piped_table_cuts_no_name(llarp):
    words = "splits=[conditional_instructions]", "count=1", "gif_episodes=0", "report_frames=0"
    assert "  conditional_instructions  " in llarp("eval", "policy=planner", *words)[1]


def test_the_vlm_gets_each_new_frame_and_no_text_from_the_simulator(llarp, tmp_path, server):
    server.script = [f"{SOLUTION[3]}, {SOLUTION[0]}", "I cannot help.", 500, ""]
    assert llarp("eval", "policy=vlm", server.setting, "agent.retries=0", *ONE_EPISODE)[0] == 0
    assert outcome(tmp_path) == (
        0,
        {"requests": 4, "unparsable": 3, "unknown_skills": 1, "unanswered": 1},
        False,
    )
    (first, _), (second, words) = (request["messages"][-1]["content"] for request in server.requests[:2])
    frames = [iio.imread(base64.b64decode(p["image_url"]["url"].partition(",")[2])) for p in (first, second)]
    assert (frames[0].shape, (frames[0] != frames[1]).any()) == ((512, 512, 3), True)
    assert ("failed" in words["text"], "reach" in words["text"]) == (False, False)


@pytest.mark.parametrize(
    ("answer", "code", "message", "requests"), [(401, 2, "status 401", 1), (500, 1, "does not answer", 4)]
)
def test_an_endpoint_that_never_answers_gives_no_score(
    llarp, tmp_path, server, answer, code, message, requests
):
    server.script = [answer]
    got, printed = llarp("eval", "policy=llm", server.setting, *ONE_EPISODE)
    assert (got, message in printed, len(server.requests)) == (code, True, requests)
    assert not (tmp_path / "out/results.json").exists()


def played(tmp_path):
    record = json.loads((tmp_path / "out/episodes.jsonl").read_text())
    return record["skills"], record["cause"]


@pytest.mark.parametrize(
    ("plan", "require_stop", "expected"),
    [
        (SOLUTION[:2], False, (SOLUTION[:2], "no plan")),
        (["I cannot help."], True, ([], "no plan")),
        (SOLUTION, True, ([*SOLUTION, "stop"], None)),
    ],
)
def test_an_episode_ends_with_its_plan(llarp, tmp_path, server, plan, require_stop, expected):
    server.script = [", ".join(plan)]
    assert llarp("eval", "policy=llm", server.setting, f"require_stop={require_stop}", *ONE_EPISODE)[0] == 0
    assert played(tmp_path) == expected


def test_an_episode_of_no_steps_is_reported_filmed_and_replayed(llarp, tmp_path, server):
    server.script = ["I cannot help."]
    words = (
        "splits=[rephrasing]",
        "count=1",
        "out=out",
        "agent.model=mine",
        "gif_episodes=1",
        "report_frames=1",
    )
    assert llarp("eval", "policy=llm", server.setting, *words)[0] == 0
    assert (played(tmp_path), outcome(tmp_path)[1]["unparsable"]) == (([], "no plan"), 1)
    code, printed = llarp("replay", "out", MOVE.id, "out=again.gif")
    assert (code, "Failed: no plan, after 0 steps." in printed) == (0, True)
    assert len(iio.imread(tmp_path / "again.gif")) == len(iio.imread(tmp_path / "out/episodes.gif")) == 1
    assert llarp("report", "out")[0] == 0


def test_a_row_that_gives_up_plays_its_later_episodes_from_their_start():
    episodes = evaluation_episodes("rephrasing", 5)
    env = RearrangementVectorEnv(2, episodes=episodes, shuffle=False, image_size=16, draw="none")
    steps = dict(zip((its.id for its in episodes), [0, 2, 99, 0, 1], strict=True))

    class Quitter:
        def act(self, turn):
            tasks = [env.tasks[row] for row in turn.previous_skills]
            return [task.planner_skill() if task.steps < steps[task.episode.id] else None for task in tasks]

    results = sorted(runner.play(Quitter(), env, episodes), key=lambda result: result[0])
    assert [number for number, _ in results] == [0, 1, 2, 3, 4]
    for number, result in results:
        solve(task := task_of(episodes[number]))
        assert result.skills == task.skills[: steps[episodes[number].id]]
        assert (result.success, result.cause) == ((True, None) if number == 2 else (False, "no plan"))
        assert result.goal


def test_feedback_names_the_cause_and_the_surroundings_what_is_in_reach():
    task, heard = task_of(episode([("apple", "black table"), ("pear", "black table")])), []
    for skill in (
        "nav black table",
        "pick cup",
        "place black table",
        "pick apple",
        "pick pear",
        "open fridge",
    ):
        do(task, skill)
        heard.append(text.feedback(task).partition(": ")[2].removeprefix("failed, "))
    causes = "no cup is within reach", "your hand is empty", "done", "your hand is full"
    assert heard == ["done", *causes, "the fridge is out of reach"]
    assert (
        text.surroundings(task)
        == "You hold the apple. Receptacles in reach: black table. Objects in reach: pear."
    )
    do(task, "nav fridge handle", "close fridge")
    assert text.feedback(task) == "close fridge: failed, it is already closed"


def test_a_local_model_answers_a_batch_as_it_answers_each_alone(tmp_path):
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    model, tokenizer = saved_llama(
        tmp_path, ["?", "end", *"abcdefgh"], eos_token="end", chat_template=template
    )

    def alone(sentence):
        tokens = tokenizer.convert_tokens_to_ids(sentence.split())
        for _ in range(5):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokenizer.decode(tokens[-5:]).partition("end")[0].strip()

    asked = ["c", "d e f g", "h h"]
    replies = LocalChat(str(tmp_path), False, 5, "cpu", "fp32").answer(
        [Question([("system", "a b a"), ("user", sentence)]) for sentence in asked]
    )
    assert replies == [alone(f"a b a {sentence}") for sentence in asked]
    assert len(set(replies)) > 1


def local_model_saying(folder, words, prompt_end, reply_tokens):
    """Each word follows the one before it, and the first follows the prompt. Its tags are special tokens."""
    vocabulary = list(dict.fromkeys(["?", "end", "the", "<think>", "</think>", prompt_end, *words]))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}" + prompt_end
    model, tokenizer = saved_llama(folder, vocabulary, eos_token="end", chat_template=template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(folder)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight.copy_(torch.eye(*model.model.embed_tokens.weight.shape))
        for before, after in zip([prompt_end, *words], words, strict=False):
            model.lm_head.weight[vocabulary.index(after), vocabulary.index(before)] = 5
    model.generation_config.eos_token_id = vocabulary.index("?")
    model.save_pretrained(folder)
    return LocalChat(str(folder), False, reply_tokens, "cpu", "fp32")


@pytest.mark.parametrize(("prompt_end", "opening"), [("go", ["<think>"]), ("<think>", [])])
def test_a_local_models_reasoning_is_no_answer_and_its_turn_ends_at_its_end_token(
    tmp_path, prompt_end, opening
):
    words = [*opening, "open fridge", "no", "</think>", "nav sink", "end", "pick cup"]
    question = Question([("user", "?")])
    (answer,) = local_model_saying(tmp_path / "whole", words, prompt_end, 9).answer([question])
    assert answer.strip() == "nav sink"
    with pytest.raises(RunError, match=r"Raise agent\.reply_tokens from 2"):
        local_model_saying(tmp_path / "cut", words, prompt_end, 2).answer([question])


def test_a_local_model_is_recorded_by_the_digest_of_its_files(tmp_path):
    one, copy, other = (
        local_model_saying(tmp_path / name, [word], "go", 1).about["model_digest"]
        for name, word in (("one", "a"), ("copy", "a"), ("other", "b"))
    )
    assert one == copy != other


def test_a_local_vlm_gets_the_tiles_that_its_processor_makes(tmp_path, monkeypatch):
    _, tokenizer = saved_llama(tmp_path / "words", ["?", "end", "go", "a"], eos_token="end")
    pictures = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(
        pictures, tokenizer, image_seq_len=1, chat_template="<image> ?"
    )
    processor.save_pretrained(tmp_path / "vlm")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"vocab_size": len(tokenizer), **sizes},
        vision_config={"image_size": 16, "patch_size": 8, **sizes},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    kind = transformers.Idefics3ForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "vlm")
    given = {}
    generate = kind.generate
    monkeypatch.setattr(
        kind, "generate", lambda self, **inputs: given.update(inputs) or generate(self, **inputs)
    )
    frame = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    LocalChat(str(tmp_path / "vlm"), True, 1, "cpu", "fp32").answer([Question([("user", "?")], frame)])
    expected = pictures([[frame]], return_tensors="pt")["pixel_values"]
    assert expected.shape[1] == 2 * 2 + 1
    torch.testing.assert_close(given["pixel_values"], expected)
