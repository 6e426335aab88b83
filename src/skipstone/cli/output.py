"""Results go to standard output, and all else to standard error."""

from __future__ import annotations

import io
import logging
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import click

from skipstone.client.result import Result
from skipstone.common.formatting import counted, printable

FORMATS = ("table", "csv", "tsv", "json", "jsonl")

_UNLIMITED = 2**31 - 1


def note(text: str) -> None:
    click.echo(printable(text), err=True)


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def log_with_times(log: logging.Logger) -> None:
    """For a command that runs for long."""
    notes = Notes()
    notes.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [notes], False
    log.setLevel(logging.INFO)


def print_result(result: Result, form: str) -> None:
    if not result.columns:
        return
    if result.is_receipt and result.rowcount >= 0:
        note(f"Wrote {counted(result.rowcount, 'row')}.")
    elif result.is_receipt and form != "table":
        note(repr(result))
    elif form == "table":
        # Only a terminal gets a shortened table.
        whole = None if sys.stdout.isatty() else result.to_text(_UNLIMITED, _UNLIMITED)
        click.echo(whole or repr(result))
    else:
        _stream(result, form)


def _stream(result: Result, form: str) -> None:
    """DuckDB writes to a pipe, from which a thread passes the text on as it comes."""
    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as pool:
        passing = pool.submit(_pass_on, reading)
        try:
            result.to_file(f"/dev/fd/{writing}", form)
        finally:
            os.close(writing)
            passing.result()


def _pass_on(descriptor: int) -> None:
    with open(descriptor, "rb") as pipe:
        if sys.stdout.isatty():
            text = io.TextIOWrapper(pipe, "utf-8", newline="")
            sys.stdout.writelines(map(printable, iter(lambda: text.read(1 << 16), "")))
        else:
            shutil.copyfileobj(pipe, sys.stdout.buffer)
    sys.stdout.flush()
