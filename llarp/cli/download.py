"""`llarp download`."""

from shlex import quote

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from language_rearrangement.episodes import download
from language_rearrangement.episodes.official import TRAINING_FILE
from llarp.config.settings import DownloadSettings
from llarp_base import storage
from llarp_base.storage import user_path


def run(settings: DownloadSettings, console: Console) -> None:
    out = user_path(settings.out)
    storage.make_folder(out)
    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with (
        storage.writing(out),
        FileLock(out / ".lock"),
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("")

        def report(done: int, total: int | None) -> None:
            bar.update(task, completed=done, total=total)

        for name in download.SHA256:
            if settings.train or name != TRAINING_FILE:
                bar.reset(task, description=name)
                is_new = download.download(name, settings.source or download.SOURCE, out, report)
                console.print(f"{name}: {'downloaded' if is_new else 'already here'}, SHA-256 correct.")
    console.print(f"The files are Apple's, under its licence. Use them with episodes={quote(str(out))}")
