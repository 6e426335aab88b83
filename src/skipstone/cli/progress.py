"""A progress bar for work that takes more than a second. It is drawn only at a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from skipstone.cli.interrupts import interruptible
from skipstone.client.connection import Connection
from skipstone.common.formatting import printable

_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
_LABEL_WIDTH = 40


def track_progress(db: Connection) -> None:
    """Have DuckDB count its progress, and leave the drawing to `progress_bar`."""
    if sys.stderr.isatty():
        db.sql("SET enable_progress_bar = true; SET enable_progress_bar_print = false")


@contextmanager
def progress_bar(db: Connection, label: str) -> Iterator[None]:
    """Wrap work that may be long: show its progress, and let Ctrl-C stop it."""
    with interruptible(db), _painted(db, label) if sys.stderr.isatty() else nullcontext():
        yield


@contextmanager
def _painted(db: Connection, label: str) -> Iterator[None]:
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(db, label, done), daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()


def _paint(db: Connection, label: str, done: threading.Event) -> None:
    """Redraw the bar until `done` is set. Quick work does not even import Rich."""
    if done.wait(_DELAY_SECONDS):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(" ".join(label[:200].split()))[:_LABEL_WIDTH], total=None)
        while not done.wait(_REFRESH_SECONDS):
            if (share := db.progress()) is not None:
                bar.update(task, total=1.0, completed=min(share, 0.99))
