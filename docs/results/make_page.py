"""Rewrites the tables in docs/results.md, and its learning curves, from the files under docs/results."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import yaml

from language_rearrangement import AGGREGATES, SPLITS
from llarp.evaluation.report.published import PAPER
from llarp.evaluation.statistics import mean_interval, wilson_interval

DOCS = Path(__file__).parents[1]
LAST_COLUMNS = "efficiency on train", "episodes", "steps", "minutes"
PAPER_EFFICIENCY = "0.82"
Results = dict[str, Any]


def runs_of(row: dict[str, Any]) -> list[Results]:
    """One for each seed."""
    paths = sorted((DOCS / "results").glob(f"{row['folders']}/results.json"))
    if not paths:
        raise FileNotFoundError(f"docs/results has no {row['folders']}/results.json")
    return [json.loads(path.read_bytes()) for path in paths]


def share(runs: list[Results], split: str) -> tuple[float, int]:
    """Seeds play the same episodes, so more seeds do not count as more episodes."""
    return fmean(run["splits"][split]["success"] for run in runs), runs[0]["splits"][split]["episodes"]


def cell(runs: list[Results], split: str) -> str:
    if split not in runs[0]["splits"]:
        return ""
    success, episodes = share(runs, split)
    low, high = wilson_interval(success * episodes, episodes)
    return f"{100 * success:.0f} <sub>{100 * low:.0f}&ndash;{100 * high:.0f}</sub>"


def total(runs: list[Results]) -> str:
    if runs[0]["total"] is None:
        return ""
    shares = [share(runs, split) for split in AGGREGATES["total"]]
    low, high = mean_interval([(success * episodes, episodes) for success, episodes in shares])
    each = f" ({', '.join(format(100 * run['total'], '.1f') for run in runs)})" if len(runs) > 1 else ""
    return (
        f"**{100 * fmean(s for s, _ in shares):.1f}** <sub>{100 * low:.0f}&ndash;{100 * high:.0f}</sub>{each}"
    )


def efficiency(runs: list[Results]) -> str:
    return f"{fmean(run['splits']['train']['efficiency'] for run in runs):.2f}"


def cost(runs: list[Results]) -> list[str]:
    """Episodes in a split, and the steps and minutes of training."""
    steps, seconds = (
        fmean(sum(t[key] for t in run["training"]) for run in runs) for key in ("steps", "seconds")
    )
    episodes = next(iter(runs[0]["splits"].values()))["episodes"]
    return (
        [str(episodes), f"{steps / 1000:.0f}k", f"{seconds / 60:.0f}"] if steps else [str(episodes), "", ""]
    )


def markdown(heading: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [heading, ["---"] * len(heading), *rows])


def benchmark_table(index: dict[str, Any]) -> str:
    rows = []
    for row in index["benchmark"]:
        runs = runs_of(row)
        rows.append(
            [
                row["name"],
                total(runs),
                *(cell(runs, split) for split in SPLITS),
                efficiency(runs),
                *cost(runs),
            ]
        )
    for name, figures in PAPER.items():
        published = [str(figures.get(split, "")) for split in ("total", *SPLITS)]
        rows.append(
            [
                f"*Paper, in Habitat: {name}{', 7B' * (name == 'LLaRP')}*",
                *published,
                PAPER_EFFICIENCY * (name == "LLaRP"),
                "100",
                "",
                "",
            ]
        )
    splits = [split.replace("_", " ") for split in SPLITS]
    return markdown(["Method", "total", *splits, *LAST_COLUMNS], rows)


def habitat_table(index: dict[str, Any]) -> str:
    scored = {row["name"]: runs_of(row) for row in index["habitat"]}
    splits = [split for split in SPLITS if all(split in runs[0]["splits"] for runs in scored.values())]
    rows = [
        [name, *(cell(runs, split) for split in splits), efficiency(runs), *cost(runs)]
        for name, runs in scored.items()
    ]
    rows.append(
        [
            "*Paper: LLaRP, 7B*",
            *(str(PAPER["LLaRP"][split]) for split in splits),
            PAPER_EFFICIENCY,
            "100",
            "",
            "",
        ]
    )
    return markdown(["Method", *(s.replace("_", " ") for s in splits), *LAST_COLUMNS], rows)


def babyai_table(index: dict[str, Any]) -> str:
    rows = []
    for row in index["babyai"]:
        runs = runs_of(row)
        (level,) = runs[0]["splits"]
        rows.append([level, row["name"], cell(runs, level), *cost(runs)])
    return markdown(["Level", "Method", "success", "episodes", "steps", "minutes"], rows)


def page() -> str:
    index = yaml.safe_load((DOCS / "results/index.yaml").read_bytes())
    text = (DOCS / "results.md").read_text("utf-8")
    tables = {"habitat": habitat_table, "benchmark": benchmark_table, "babyai": babyai_table}
    for name, table in tables.items():
        before, _, after = re.split(rf"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", text, maxsplit=1)
        text = f"{before}\n{table(index)}\n{after}"
    return text


def draw_curves() -> None:
    from matplotlib.figure import Figure

    index = yaml.safe_load((DOCS / "results/index.yaml").read_bytes())
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=(2, 1))
    for axes, part, title in zip(panels, ("benchmark", "babyai"), ("Built-in world", "BabyAI"), strict=True):
        for number, row in enumerate(row for row in index[part] if "curve" in row):
            for seed, run in enumerate(runs_of(row)):
                steps, success = np.array(run["curve"]).T
                axes.plot(steps / 1000, 100 * success, f"C{number}", label=None if seed else row["curve"])
        axes.set(title=title, xlabel="thousand steps", ylabel="success while training (%)", ylim=(0, 102))
        axes.legend(loc="center right" if part == "benchmark" else "lower right", frameon=False)
    panels[0].set_xscale("log")
    figure.savefig(DOCS / "images/curves.png", dpi=90)


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), "utf-8")
    draw_curves()
