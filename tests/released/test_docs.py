import re
import runpy
from pathlib import Path

import pytest

from llarp.cli.dispatch import COMMANDS
from llarp.config import schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]
KNOWN = {key for command in COMMANDS.values() for key in schema.values(command.parse([]))}
# Sections of settings, a file, and what a plug-in is given.
OTHER_NAMES = {key.rpartition(".")[0] for key in KNOWN} | {"memory.sqlite"}
OTHER_NAMES |= {"policy.interface", "policy.settings", "policy.skills", "policy.verbs_AV"}


def test_the_python_examples_run(llarp):
    short = "run.total_steps=1", "run.eval_episodes=0"
    assert llarp("train", "preset=smoke", "run.dir=runs/llarp", *short)[0] == 0
    assert len(EXAMPLES) == 16
    for code in EXAMPLES:
        code = code.replace('"HuggingFaceTB/SmolLM2-135M", components', '"random:tiny", components')
        exec(
            code.replace('"preset": "smoke"', '"preset": "smoke", **short'),
            {"short": dict(word.split("=") for word in short)},
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_settings_and_files_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    if "kalm" not in COMMANDS and re.search("kalm|dicl|rememberer|preset=(cpu|babyai)", text):
        pytest.skip("it speaks of llarp/methods, which has been deleted")
    sections = "run|task|policy|ppo|habitat|agent|wandb|data|sac|memory|offline|grounding|test"
    assert set(re.findall(rf"[` ]((?:{sections})\.\w+)[`=]", text)) <= KNOWN | OTHER_NAMES
    for name, words in re.findall(r"^(?:\w+=\S+ )?llarp (\w+)([^#\"\n]*)", text, re.M):
        if (
            name in COMMANDS
            and not {"--help", "config=mine.yaml", "\\"} & set(words.split())
            and "my_parts" not in words
        ):
            COMMANDS[name].parse(words.split())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_results_page_shows_the_stored_results():
    regenerated = runpy.run_path(str(ROOT / "docs/results/make_page.py"))["page"]()
    assert regenerated == (ROOT / "docs/results.md").read_text("utf-8"), "run: make results"
