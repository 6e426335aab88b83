"""Runs a script statement by statement, showing progress and printing each result."""

import time

from skipstone.cli.output import note, print_result
from skipstone.cli.progress import progress_bar
from skipstone.client.connection import Connection
from skipstone.client.result import Result
from skipstone.errors import Error
from skipstone.sql.parser.script import split_script


def run_script(db: Connection, text: str, output_format: str, timed: bool = False) -> None:
    """Run the statements in order. If `timed`, also print each one's time and files read."""
    try:
        statements = split_script(text)
    except Error:
        statements = [text]  # the connection must see the error, which fails its transaction
    for statement in statements:
        started = time.perf_counter()
        with progress_bar(db, statement):
            result = db.sql(statement)
        elapsed = time.perf_counter() - started
        print_result(result, output_format)
        if timed:
            note("; ".join([duration_text(elapsed), *_files_read(result)]))


def duration_text(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _files_read(result: Result) -> list[str]:
    return [
        f"{scan.source}: {scan.files_read:,} of {scan.files_total:,} files" for scan in result.scans
    ]
