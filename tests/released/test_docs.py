import importlib
import re
import runpy
from pathlib import Path

import pytest

from llarp.cli.dispatch import COMMANDS
from llarp.config import schema

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
KNOWN = {key for command in COMMANDS.values() for key in schema.values(command.parse([]))}
# Sections of settings, a file, and what a plug-in is given.
OTHER_NAMES = {key.rpartition(".")[0] for key in KNOWN} | {"memory.sqlite"}
OTHER_NAMES |= {"policy.interface", "policy.settings", "policy.skills", "policy.verbs_AV"}
OTHER_NAMES |= {"policy.act"}
SHORT = {"preset": "smoke", "run.total_steps": 1, "run.eval_episodes": 0}


@pytest.mark.parametrize("name", ["benchmark", "environments", "extending", "methods"])
def test_the_examples_of_a_page_run_in_order(name, llarp, monkeypatch):
    """A block that begins with a file's name is written to it. Training is tiny and takes one update."""
    if name == "methods" and "dicl" not in COMMANDS:
        pytest.skip("llarp/methods has been deleted")
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = re.findall(r"```(python|bash)\n(.*?)```", (ROOT / f"docs/{name}.md").read_text("utf-8"), re.S)
    assert blocks
    for language, code in blocks:
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, "utf-8")
            importlib.invalidate_caches()
        elif language == "python":
            code = code.replace('"HuggingFaceTB/SmolLM2-135M", components', '"random:tiny", components')
            exec(code.replace('"preset": "smoke"', "**SHORT"), {"SHORT": SHORT})
        else:
            for _, command, *words in map(str.split, code.splitlines()):
                given = dict(word.split("=") for word in words) | (SHORT if command == "train" else {})
                status, printed = llarp(command, *(f"{key}={value}" for key, value in given.items()))
                assert status == 0, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_settings_and_files_that_a_page_names_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text("utf-8")
    if "kalm" not in COMMANDS and re.search("kalm|dicl|rememberer|guided_", text):
        pytest.skip("it speaks of llarp/methods, which has been deleted")
    sections = "run|task|policy|ppo|habitat|agent|wandb|data|sac|memory|offline|grounding|test|judge"
    assert set(re.findall(rf"[` ]((?:{sections})\.\w+)[`=]", text)) <= KNOWN | OTHER_NAMES
    for name, words in re.findall(r"^(?:\w+=\S+ )?llarp (\w+)([^#\"\n]*)", text, re.M):
        # These need a module that an example writes, or TextWorld.
        if name in COMMANDS and not re.search("--help|my_|corridor:|textworld", words):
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
