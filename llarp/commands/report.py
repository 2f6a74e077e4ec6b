"""`llarp report`."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from language_rearrangement import InputError, storage
from language_rearrangement.storage import user_path
from llarp.evaluation.report import comparison, page
from llarp.settings import ReportSettings
from llarp.terminal import cell


def run(settings: ReportSettings, console: Console) -> None:
    if not settings.runs:
        raise InputError("say what to compare, such as: llarp report runs/a-0,runs/a-1 runs/b")
    out = user_path(settings.out)
    if out.suffix != ".html" or out.is_dir():
        raise InputError(f"out must name an .html file, and {out} does not.")
    methods = [comparison.read_method(word) for word in settings.runs]
    storage.make_folder(out.parent)
    page.write_page(out, methods)

    first, *others = comparison.compare(methods)
    for method in others or [first]:
        table = Table("split", "success", box=box.SIMPLE, title=cell(method["name"]), min_width=60)
        if others:
            table.add_column(cell(f"against {first['name']}"))
        for name, score in method["scores"].items():
            gap = [_figure(method["differences"].get(name), "+.1f")] if others else []
            table.add_row(cell(name), _figure(score, ".1f"), *gap)
        console.print(table, cell(" ".join(method["notes"])))
    console.print(f"Wrote {out}.")


def _figure(score: dict[str, Any] | None, form: str) -> str:
    if score is None:
        return ""
    return "{} ({} to {})".format(
        *(format(100 * share, form) for share in (score["success"], *score["ci95"]))
    )
