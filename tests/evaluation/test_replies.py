"""A good plan is read whole, whatever surrounds it, and reasoning is left out."""

import json

import pytest
from helpers import SKILL
from hypothesis import given
from hypothesis import strategies as st

from llarp.evaluation.chat.plans import parse
from llarp.evaluation.chat.replies import Reply, answer_in
from llarp_base.errors import RunError

STEPS = ["nav fridge handle", "open fridge", "nav fridge", "pick apple", "nav TV stand", "place TV stand"]
PLAN = ", ".join(STEPS)
PAIRS = [step.split(" ", 1) for step in STEPS]


def lines(form):
    return "\n".join(form.format(n=n, step=step) for n, step in enumerate(STEPS, 1))


def skills_in(text):
    return parse(answer_in(Reply(text), 64)).skills


@pytest.mark.parametrize(
    "reply",
    [
        f"Plan: {PLAN}",
        f"**Final answer:** `{PLAN}`",
        f"Skills: {PLAN}. Good luck!",
        f"Sure! The plan is {PLAN}.",
        f"You should {PLAN} to finish the task.",
        f"To open the fridge and close the fridge: {PLAN}",
        f"Open the fridge:\n{lines('- {step}')}",
        f"<answer>{PLAN}</answer>",
        f"<answer>{PLAN}",
        f"[PLAN]{PLAN}[/PLAN]",
        f"<|begin_of_box|>{PLAN}<|end_of_box|>",
        f"$\\boxed{{\\text{{{PLAN}}}}}$",
        f"```{PLAN}```",
        f"```text\n{PLAN}\n```",
        "First " + ", then ".join(STEPS[:-1]) + f" and finally {STEPS[-1]}.",
        *(separator.join(STEPS) for separator in (" ", ". ", " -> ", " → ", " | ", " - ", "\r\n", "<br>")),
        lines("{n}. **{step}**").replace("\n", " "),
        lines("Step {n}: {step}"),
        lines("Action {n}: {step}"),
        lines("{n}) {step} (so that we can pick apple)"),
        lines("{n}. {step} - get ready and close the fridge"),
        lines("{n}. {step}: {step}"),
        lines("{step}  # as planned"),
        "| Step | Skill |\n|---|---|\n" + lines("| {n} | {step} |"),
        "<plan>" + lines('<step n="{n}">{step}</step>') + "</plan>",
        ", ".join(f"{verb}('{target}')" for verb, target in PAIRS),
        repr({"plan": STEPS}),
        f"{PLAN} END",
        lines("Subgoal {n}\nActions: {step}"),
        f"Task: {PLAN}",
        f"If you want the apple moved, do this:\n{PLAN}\nGood luck!",
        lines("<answer>{step}</answer>"),
        lines("Thought: close fridge? No.\nAction: {step}"),
        lines("{n}. {step}\n   Reason: not close fridge"),
        lines("{step}\nThat went well."),
        lines("{step}").replace("open fridge", "If it is shut, open fridge"),
        f"You should {', '.join(STEPS[:3])}.\nThen {', '.join(STEPS[3:])}.",
        f"{', '.join(STEPS[:4])}.\nWith that in hand, {', '.join(STEPS[4:])}.",
        f"Action: {', '.join(STEPS[:3])}\nAction: {', '.join(STEPS[3:])}",
        json.dumps({"steps": [{"step": n, "description": step} for n, step in enumerate(STEPS)]}),
        json.dumps({"executable_plan": STEPS, "language_plan": "Open the fridge and pick up the apple"}),
        json.dumps({"plan": STEPS, "spoken_plan": "Go there, pick up the apple, bring it over"}),
        json.dumps({"plan": STEPS, "backup_plan": ["nav sink", "pick cup"]}),
        json.dumps(STEPS),
        json.dumps(PAIRS),
        json.dumps({"answer": "\n".join(STEPS)}),
        json.dumps({"result": {"robot": STEPS}}),
        json.dumps([{verb: target} for verb, target in PAIRS]),
        json.dumps([{"step": 1, "skill": verb, "place": target} for verb, target in PAIRS]),
        json.dumps([{"action": step, "description": "close fridge"} for step in STEPS]),
        f"Here you are:\n```json\n{json.dumps({'goal': 'open fridge', 'plan': STEPS}, indent=2)}\n```",
    ],
)
def test_a_plan_is_read_whole(reply):
    assert skills_in(reply) == [SKILL[step] for step in STEPS]


@pytest.mark.parametrize(
    "form",
    [
        "<think>MUSING</think>PLAN",
        "MUSING</think>PLAN",
        "<think><answer>MUSING</answer><analysis>a</analysis>MUSING</think>PLAN",
        "PLAN<reasoning>MUSING</reasoning>",
        "<Thinking>MUSING</Thinking>PLAN<think>MUSING",
        "[THINK]MUSING[/THINK]PLAN",
        "<|channel|>analysis<|message|>MUSING<|end|><|start|>assistant<|channel|>final<|message|>PLAN",
        "analysisMUSINGassistantfinalPLAN",
        "MUSING\n<answer>PLAN</answer>",
        "Plan: MUSING\nFinal answer: PLAN",
        "## Reasoning\nMUSING\n## Plan\nPLAN",
        "Reasoning:\nMUSING\n\nPLAN",
        "Thought: nav sink, pick cup? No.\nPLAN",
        "Plan: PLAN\n\n**Explanation:**\nMUSING",
        "Plan: PLAN\nAlternative plan: nav sink, pick cup",
        "Thought:\nMUSING\nAction: PLAN",
        "Thought: nav sink, pick cup? No. Action: PLAN",
        "Reasoning:\nMUSING\nSkills: PLAN",
        "Reasoning:\nMUSING\nRobot: PLAN",
        "**Reasoning**\nMUSING\n**Steps**\nPLAN",
        "### Reasoning\nHmm.\n\nMUSING\n\n### Skills\nPLAN",
        "Should I nav sink, pick cup? No.\n\nPLAN",
        "I have to PLAN.\nPLAN",
        "Plan: PLAN\nIf it is gone, backup plan: nav sink, pick cup",
        "Plan: PLAN\nIf it is gone, the plan is:\nnav sink\npick cup",
        "PLAN\nAlternatively: nav sink, pick cup",
        "PLAN. Otherwise, nav sink, pick cup.",
        "PLAN\n\nIn short: PLAN",
        "PLAN\nTo sum up:\nPLAN",
        "PLAN. The robot walks over, opens it, and then will pick apple, nav TV stand.",
        "PLAN\n\nExplanation:\n\n1. open fridge: to see\n\n2. pick apple: to hold",
        '{"reasoning": "nav sink, pick cup", "robot": "PLAN"}',
    ],
)
def test_reasoning_is_left_out(form):
    reply = form.replace("MUSING", "I could\nnav sink, pick cup\nbut no.").replace("PLAN", PLAN)
    assert skills_in(reply) == [SKILL[step] for step in STEPS]


@pytest.mark.parametrize(
    "reply",
    ["", "I cannot open the fridge.", "Do not pick apple", "<think>nav sink", "pick candle", "[" * 1200],
)
def test_a_reply_may_hold_no_plan(reply):
    assert skills_in(reply) == []


@pytest.mark.parametrize("reply", ["Reasoning:\nnav sink\npick cup", "Task: Open the fridge."])
def test_an_aside_alone_is_no_plan(reply):
    assert skills_in(reply) == []


@pytest.mark.parametrize("form", ["PLAN\nPLAN", "First apple: PLAN\nSecond apple: PLAN", "PLAN. Then PLAN."])
def test_a_plan_may_do_the_same_twice(form):
    assert skills_in(form.replace("PLAN", PLAN)) == [SKILL[step] for step in STEPS] * 2


@pytest.mark.parametrize(
    ("text", "played"),
    [
        ("nav sink, pick cup, nav so", True),
        ("Sure! Here is the plan:\n1. nav sink\n2. pick cup\n3. na", True),
        ("nav sink, pick cup\nThis works, since the", True),
        ('{"plan": ["nav sink", "pick cup", "na', True),
        ("Let me see. One way is nav sink, pick cup, but the", False),
        ("Let me see. A first plan: nav sink, pick cup\nBut the", False),
        ("One way: nav sink, pick cup\nBut the", False),
        ("nav sink, pick cup, or rather not, since the", False),
    ],
)
def test_of_a_local_models_cut_off_replies_only_a_plain_list_is_played(text, played):
    skills = parse(answer_in(Reply(text, cut_off=True), 64)).skills
    assert skills == ([SKILL["nav sink"], SKILL["pick cup"]] if played else [])


@given(st.lists(st.sampled_from(list(SKILL))), st.sampled_from([", ", "\n- ", ";"]))
def test_written_skills_parse_back(names, separator):
    assert parse(separator.join(names) + ".") == ([SKILL[name] for name in names], 0)


def test_replies_may_use_brackets_and_small_words():
    reply = "nav(tv_stand)\n2) Pick up the Rubriks cube, fly away; place on the sofa"
    assert parse(reply) == ([SKILL["nav TV stand"], SKILL["pick rubriks cube"], SKILL["place sofa"]], 1)


@pytest.mark.parametrize("start", ["", "<think>\n</think>Plan:\n"])
def test_a_cut_off_list_is_an_answer_if_it_is_longer_than_an_episode(start):
    reply = Reply(start + "nav sink, nav attic, " * 17 + "pi", cut_off=True, may_begin_in_reasoning=True)
    assert parse(answer_in(reply, 64)).skills == [SKILL["nav sink"]] * 17


@pytest.mark.parametrize("start", ["Hmm, ", "Hmm.</think>", '{"reasoning": "', None])
def test_what_is_cut_off_and_may_be_reasoning_or_half_a_plan_is_no_answer(start):
    text = start + "nav sink, " * 40 if start else "nav sink, pick apple, nav so"
    with pytest.raises(RunError, match="reply_tokens"):
        answer_in(Reply(text, cut_off=True, may_begin_in_reasoning=True), 64)
