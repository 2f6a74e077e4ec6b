"""`llarp rememberer`."""

from contextlib import closing

from rich import box
from rich.console import Console
from rich.table import Table

from language_rearrangement import SPLITS
from llarp.common.terminal import cell
from llarp.methods.rememberer.memory import FILE, Store
from llarp.methods.rememberer.settings import CONDITIONS, CONTROL, RemembererSettings
from llarp.methods.settings import some_of
from llarp_base.errors import InputError
from llarp_base.storage import user_path


def run(settings: RemembererSettings, console: Console) -> None:
    if settings.what == "inspect":
        return _inspect(settings, console)
    if settings.like:
        raise InputError("like is for `llarp rememberer inspect`.")
    conditions = some_of(
        "run.only", settings.run.only, CONDITIONS + (CONTROL,) * bool(settings.training.planned)
    )
    splits = ["new_scenes"] if settings.splits is None else some_of("splits", settings.splits, list(SPLITS))
    from llarp.methods.rememberer.comparison import compare  # Slow to import, so the checks above come first.

    compare(settings, conditions, splits, console)


def _inspect(settings: RemembererSettings, console: Console) -> None:
    if not (path := user_path(str(settings.run.dir)) / FILE).is_file():
        raise InputError(f"there is no {path}. Give the folder of a run of `llarp rememberer` as run.dir.")
    with closing(Store(path)) as store:
        records, episodes = store.read()
    shown = [record for record in records if settings.like.casefold() in record.situation.task.casefold()]
    table = Table("task", "observation", "skill: Q (visits)", box=box.SIMPLE, show_lines=True)
    for record in shown:
        values = sorted(record.values.items(), key=lambda item: -item[1].q)
        listed = "\n".join(f"{skill}: {value.q:.2f} ({value.visits})" for skill, value in values)
        table.add_row(*map(cell, (*record.situation[:2], listed)))
    console.print(table, f"{len(shown)} of {len(records)} records, from {len(episodes)} episodes.")
