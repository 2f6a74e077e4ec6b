"""The tutorial's own commands. Its shell expands them, and they then run in this process, for speed."""

import csv
import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def test_the_tutorial_goes_from_training_to_a_table_and_a_figure(llarp, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    script = "\n".join(re.findall(r"```bash\n(.*?)```", PAGE.read_text("utf-8"), re.S))
    echo = 'llarp() { printf "%s\\t" "$@"; echo; }\n'
    for line in subprocess.check_output(["bash", "-c", echo + script], text=True).splitlines():
        words = line.split("\t")[:-1]
        code, printed = llarp(*words, *["run.total_steps=1"] * (words[0] == "train"))
        assert code == 0, printed
    totals = [
        row
        for row in csv.DictReader(Path("paper/table.csv").read_text().splitlines())
        if row["split"] == "total"
    ]
    assert [(row["method"], row["seeds"]) for row in totals] == [
        ("PPO", "3"),
        ("PPO (blind)", "3"),
        ("GRPO", "3"),
    ]
    assert r" & PPO & PPO (blind) & GRPO \\" in Path("paper/table.tex").read_text()
    assert Path("paper/figure.pdf").read_bytes().startswith(b"%PDF")
    assert Path("paper/episode.gif").exists()
