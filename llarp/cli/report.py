"""`llarp report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from llarp.common.terminal import cell
from llarp.config.settings import ReportSettings
from llarp.evaluation.report import comparison, page, tables
from llarp.storage import numbered
from llarp_base import storage
from llarp_base.errors import InputError
from llarp_base.storage import user_path

_DEFAULT = "runs/report.html"
_TABLES = {".csv": tables.as_csv, ".tex": tables.as_latex, ".md": tables.as_markdown}
_FIGURES = ".pdf", ".png"


def run(settings: ReportSettings, console: Console) -> None:
    if not settings.runs:
        raise InputError("say what to compare, such as: llarp report runs/a-0,runs/a-1 runs/b")
    out = user_path(settings.out or _DEFAULT)
    suffix = out.suffix.lower()
    if suffix not in (".html", *_TABLES, *_FIGURES) or (settings.out and out.is_dir()):
        raise InputError(f"out must name an .html file, or a .csv, .tex, .md, .pdf or .png. {out} does not.")
    if settings.names is not None and len(settings.names) != len(settings.runs):
        raise InputError(f"there are {len(settings.runs)} methods and {len(settings.names)} names.")
    methods = comparison.named(list(map(comparison.read_method, settings.runs)), settings.names)
    compared = comparison.compare(methods)
    storage.make_folder(out.parent)
    if not settings.out:
        out = numbered.new_file(out, page.filled(methods).encode())
    elif suffix == ".html":
        page.write_page(out, methods)
    else:
        storage.check_replaceable(out, "a report", _is_ours)
        storage.write_atomically(
            out, _TABLES[suffix](compared) if suffix in _TABLES else _figure(compared, suffix)
        )

    first = compared[0]
    for method in compared:
        table = Table(box=box.SIMPLE, title=cell(method["name"]), padding=(0, 0, 0, 1))
        measures = tables.measures_of([method])
        has_success = "success" in measures
        for name in ("split", " or ".join(measures), "sd", *["eff."] * has_success):
            table.add_column(name, no_wrap=name != "split")
        if method is not first:
            table.add_column(cell(f"against {first['name']}"), no_wrap=True)
        for name, score in method["scores"].items():
            scale = 100 if score["measure"] == "success" else 1
            label = name + f" ({score['measure']})" * (len(measures) > 1)
            spread = "" if score["seed_sd"] is None else f"{scale * score['seed_sd']:.1f}"
            gap = [_interval(method["differences"].get(name), "+.1f")] if method is not first else []
            efficiency = [f"{score['efficiency']:.2f}" if "efficiency" in score else ""] * has_success
            table.add_row(cell(label), _interval(score, ".1f"), spread, *efficiency, *gap)
        console.print(table, cell(" ".join(method["notes"])))
    console.print(f"Wrote {out}.")


def _figure(compared: Sequence[tables.Compared], suffix: str) -> bytes:
    from llarp.evaluation.report.figure import as_figure  # Slow to import.

    return as_figure(compared, suffix.removeprefix("."))


def _is_ours(path: Path) -> bool:
    content = path.read_bytes()
    mark = tables.MARK.encode()
    # A paper that has pasted a table in has the mark further down.
    return (
        content.startswith(tuple(heading.encode() for heading in tables.CSV_HEADINGS.values()))
        or mark in content[: None if path.suffix.lower() in _FIGURES else 50]
    )


def _interval(score: dict[str, Any] | None, form: str) -> str:
    if score is None:
        return ""
    scale, mean = (100, score["success"]) if "success" in score else (1, score["return"])
    return "{} ({} to {})".format(*(format(scale * x, form) for x in (mean, *score["ci95"])))
