import base64
import dataclasses
import json
import os
import re
import shutil

import imageio.v3 as iio
import numpy as np
import pytest
import tasks  # noqa: F401
from helpers import SKILL, episode, node, on
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from tiny import TIED, tiny_env, tiny_policy

from language_rearrangement import evaluation_episodes
from language_rearrangement.episodes.json_lines import write_json_lines
from llarp.evaluation.progress import stages
from llarp.evaluation.report.comparison import paired_differences
from llarp.evaluation.statistics import mean_interval

HOSTILE = (
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> {DATA} <!--"
)


def test_a_stage_counts_only_the_episodes_that_have_it():
    progress = [{"objects": n, "picked": p, "delivered": d} for n, p, d in ((1, 1, 0), (2, 2, 1), (2, 0, 0))]
    found = [(stage["share"], stage["episodes"]) for stage in stages([*progress, None])]
    assert found == [(2 / 3, 3), (1 / 3, 3), (1 / 2, 2), (0, 2)]


def test_a_paired_interval_agrees_with_the_normal_one_and_ignores_what_both_share():
    rng = np.random.default_rng(0)
    hard, keys = rng.random(400) < 0.5, [("train", str(number), "") for number in range(400)]
    better = hard | (rng.random(400) < 0.2)
    one, other = (dict(zip(keys, map(float, side), strict=True)) for side in (better, hard))
    found, gaps = paired_differences(one | {("train", "alone", ""): 1}, other)["train"], 1.0 * better - hard
    assert (found["episodes"], found["success"]) == (400, pytest.approx(gaps.mean()))
    assert found["ci95"] == pytest.approx(gaps.mean() + np.array([-1.96, 1.96]) * gaps.std() / 20, abs=0.005)


def test_the_interval_of_a_total_covers_the_truth_about_as_often_as_it_says():
    rng, truth = np.random.default_rng(0), np.array([0.99, 0.5, 0.1, 0.7, 0.02])
    intervals = [mean_interval([(wins, 100) for wins in rng.binomial(100, truth)]) for _ in range(1000)]
    assert 0.93 < np.mean([low < truth.mean() < high for low, high in intervals]) < 0.98


@pytest.fixture
def browser():
    binary, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = ["no-sandbox"] if os.geteuid() == 0 else []
    for flag in (
        "headless",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        *as_root,
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def evaluated(llarp, tmp_path):
    """Three episodes, the second of which no one can solve, under a policy, the planner and random play."""
    episodes = evaluation_episodes("context", 3)[:]
    both = node("AND", on("X", "sofa"), on("X", "sink"), X="apple")
    episodes[1] = dataclasses.replace(episode(goal=both), instruction=HOSTILE, split="<b>mine")
    write_json_lines(episodes, tmp_path / "e.jsonl")
    tiny_policy(tiny_env()).save_pretrained(tmp_path / "tiny")
    for agent in ("tiny", "planner", "random"):
        assert (
            llarp("eval", f"policy={agent}", "episodes=e.jsonl", f"out=<i>{agent}", "gif_episodes=0")[0] == 0
        )


def test_a_browser_shows_the_report_and_a_hostile_instruction_stays_text(browser, evaluated, tmp_path):
    browser.get((tmp_path / "<i>tiny/report.html").as_uri())
    record = json.loads((tmp_path / "<i>tiny/episodes.jsonl").read_text().splitlines()[1])

    def element(name):
        return browser.find_element(By.ID, name)

    Select(element("split")).select_by_value("<b>mine")
    assert (element("count").text, element("sentence").text) == ("1 of 3", HOSTILE)
    steps, first_frame = (
        element("steps").find_elements(By.TAG_NAME, "button"),
        element("picture").get_attribute("src"),
    )
    assert [record["skills"][n] in step.text for n, step in enumerate(steps[1:])] == [True] * 32
    moved = next(n for n, skill in enumerate(record["skills"], start=1) if skill.startswith("nav"))
    steps[moved].click()
    assert element("picture").get_attribute("src") != first_frame
    assert element("picture").get_property("naturalWidth") == 32
    assert record["choices"][moved][0][0] in element("choices").text
    assert record["goal"] in element("goal").text
    element("text").send_keys("no such words")
    assert element("count").text == "0 of 3"
    assert record["cause"] in element("causes").text
    assert (browser.title, browser.get_log("browser")) == ("llarp report", [])


def test_a_browser_shows_why_the_step_in_view_was_taken_and_what_was_relied_on(browser, llarp, tmp_path):
    first, second = evaluation_episodes("context", 2)[:]
    mine = [dataclasses.replace(one, split="<b>mine") for one in (first, second)]
    write_json_lines([mine[0], dataclasses.replace(mine[1], instruction=HOSTILE)], tmp_path / "e.jsonl")
    tiny_policy(tiny_env()).save_pretrained(tmp_path / "tiny")
    assert (
        llarp("eval", "policy=tiny", "episodes=e.jsonl", "out=out", "gif_episodes=0", "report_frames=0")[0]
        == 0
    )
    code, printed = llarp("explain", "out", second.id, "steps=2", "out=one.html")
    assert code == 0
    browser.get((tmp_path / "one.html").as_uri())
    why, picture = (browser.find_element(By.ID, name) for name in ("why", "picture"))
    steps = browser.find_element(By.ID, "steps").find_elements(By.TAG_NAME, "button")
    for now, line in enumerate(re.findall(r"^  \d\. (.*?)\. (.*)", printed, re.M)):
        steps[now].click()
        assert why.text.startswith("Why {}? {}".format(*line))
        assert "onerror" in [word.text for word in why.find_elements(By.TAG_NAME, "span")]
    assert (now, picture.is_displayed()) == (1, True)
    steps[3].click()
    assert (why.text, picture.is_displayed()) == ("", False)

    _, printed = llarp("explain", "out", "steps=4", "out=all.html")
    browser.get((tmp_path / "all.html").as_uri())
    row = re.search(r"<b>mine +2 +frames +(\d+)% +(\d+)% to (\d+)%", printed)
    assert "<b>mine 2 {}\n{} to {}".format(*row.groups()) in browser.find_element(By.ID, "reliance").text
    assert (browser.title, browser.get_log("browser")) == ("llarp report", [])


def test_a_crowded_comparison_keeps_each_heading_on_one_line(browser, evaluated, llarp, tmp_path):
    assert llarp("report", "<i>random", "<i>planner", "<i>tiny", "out=compared.html")[0] == 0
    browser.set_window_size(600, 800)
    browser.get((tmp_path / "compared.html").as_uri())
    lines = browser.execute_script("""
        return [...document.querySelectorAll("#scores th")].map((cell) => {
            const text = new Range();
            text.selectNodeContents(cell);
            return text.getClientRects().length;
        });""")
    assert lines == [1] * 11


def test_report_compares_methods(evaluated, llarp, tmp_path):
    code, printed = llarp("report", "<i>random", "<i>planner", "out=c/compared.html")
    assert code == 0
    # Two wins of two are 3/4 and 1/4 once padded, so the lower end is 0.5 - 1.96 sqrt(0.75 / 4).
    assert ("+100.0 (-34.9 to +100.0)" in printed, "Privileged" in printed) == (True, True)
    page = (tmp_path / "c/compared.html").read_text()
    assert (
        "<i>" in page,
        "<b>mine" in page,
        "http" in page.replace("http://www.w3.org", "").replace("http-equiv", ""),
    ) == (False,) * 3

    llarp("eval", "policy=random", "splits=[train]", "count=1", "out=other", "gif_episodes=0")
    assert "shares no episode" in llarp("report", "<i>random", "other")[1]
    for words, message in (
        (["<i>random,other"], "not its seeds"),
        (["<i>planner,<i>random"], "not its seeds"),
        (["other,other/"], "the same seed twice"),
        (["nowhere"], "Give the folder of an evaluation"),
        (["other", "out=e.jsonl"], "must name an .html file"),
        ([], "say what to compare"),
    ):
        code, printed = llarp("report", *words)
        assert (code, message in printed) == (2, True)


def test_an_mp4_holds_every_step(llarp, tmp_path):
    assert llarp("eval", "policy=planner", "splits=[context]", "count=1", "video=mp4", "out=out")[0] == 0
    steps = json.loads((tmp_path / "out/episodes.jsonl").read_text())["steps"]
    # The first and the last frame each last three steps.
    assert len(list(iio.imiter(tmp_path / "out/episodes.mp4", plugin="FFMPEG"))) == steps + 1 + 2 * 2


def test_the_eb_habitat_protocol_ends_at_thirty_steps_or_the_tenth_invalid_skill(llarp, tmp_path):
    tiny_policy(tiny_env()).save_pretrained(tmp_path / "tiny")
    write_json_lines([episode(goal=node("OR"))], tmp_path / "never.jsonl")
    records = []
    for agent in ("tiny", "random", "planner"):
        quiet = "gif_episodes=0", "report_frames=0"
        assert (
            llarp("eval", f"policy={agent}", "episodes=never.jsonl", "protocol=eb_habitat", "out=o", *quiet)[
                0
            ]
            == 0
        )
        records.append(json.loads((tmp_path / "o/episodes.jsonl").read_text()))
    _, careless, careful = records
    assert (careless["valid"].count(False), careless["valid"][-1], careless["success"]) == (10, False, False)
    assert (careful["steps"], all(careful["valid"])) == (30, True)
    assert json.loads((tmp_path / "o/results.json").read_text())["protocol"] == "eb_habitat"


def stepped_through(browser, folder):
    """What the first episode shows at each step: its text, and its frame."""
    browser.get((folder / "report.html").as_uri())
    shown = []
    for step in browser.find_element(By.ID, "steps").find_elements(By.TAG_NAME, "button")[:3]:
        step.click()
        source = browser.find_element(By.ID, "picture").get_attribute("src")
        frame = iio.imread(base64.b64decode(source.partition(",")[2])) if source else None
        shown.append((browser.find_element(By.ID, "episode").text, frame))
    return shown, json.loads((folder / "episodes.jsonl").read_text())


def test_a_browser_steps_through_what_a_policy_a_game_and_a_chat_agent_did(llarp, browser, server, tmp_path):
    one = "count=1", "gif_episodes=0"
    for blind in (False, True):
        tiny_policy(tiny_env(), blind=blind, **TIED).save_pretrained(tmp_path / "tiny")
        assert llarp("eval", "policy=tiny", "splits=[context]", "out=policy", *one)[0] == 0
        shown, record = stepped_through(browser, tmp_path / "policy")
        for (text, frame), remark in zip(shown, record["remarks"], strict=False):
            assert f"Value: {remark['value']}" in text
            assert f"Its language model named: {remark['named']}" in text
            assert (frame.shape, bool(frame.any())) == ((32, 32, 3), not blind)
    env = tiny_env(1, episodes=evaluation_episodes("context", 1), shuffle=False)
    env.reset()
    assert f"(privileged): {list(SKILL)[env.expert_skills([0])[0]]}" in shown[0][0]
    assert "picked up the first object" in browser.find_element(By.ID, "progress").text

    server.script = [f"{HOSTILE} action 1"]
    assert (
        llarp("eval", "policy=vlm", server.setting, "agent.model=m", "env=Robot-v0", "out=chat", *one)[0] == 0
    )
    shown, record = stepped_through(browser, tmp_path / "chat")
    assert (HOSTILE in shown[1][0], record["texts"][1] in shown[1][0]) == (True, True)
    assert shown[0][1].shape == (512, 1024, 3)
    page = browser.find_element(By.TAG_NAME, "body").text.lower()
    assert ("return" in page, browser.title) == (True, "llarp report")
    assert not any(word in page for word in ("success", "paper", "habitat", "efficiency", "failure"))
