"""Prints results to standard output, and all messages to standard error."""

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
    """Print a message to standard error, with control characters made harmless."""
    click.echo(printable(text), err=True)


class NoteHandler(logging.Handler):
    """A logging handler that prints each record with `note`."""

    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def log_with_times(log: logging.Logger) -> None:
    """Print the logger's records from INFO up with timestamps, for a long-running command."""
    handler = NoteHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def print_result(result: Result, output_format: str) -> None:
    """Print a result in one of `FORMATS`.

    A receipt, which only reports what a statement did, goes to stderr if it is a count of written
    rows, or if it would spoil CSV or JSON output.
    """
    if not result.columns:
        return
    if result.is_receipt and result.rowcount >= 0:
        note(f"Wrote {counted(result.rowcount, 'row')}.")
    elif result.is_receipt and output_format != "table":
        note(repr(result))
    elif output_format == "table":
        # Only a terminal gets a shortened table.
        whole = None if sys.stdout.isatty() else result.to_text(_UNLIMITED, _UNLIMITED)
        click.echo(whole or repr(result))
    else:
        _stream(result, output_format)


def _stream(result: Result, output_format: str) -> None:
    """Print a result as CSV, TSV or JSON, without holding all of its text in memory.

    DuckDB writes to a pipe, from which a thread copies the text to standard output as it comes.
    """
    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(_copy_to_stdout, reading)
        try:
            result.to_file(f"/dev/fd/{writing}", output_format)
        finally:
            os.close(writing)
            copying.result()


def _copy_to_stdout(descriptor: int) -> None:
    with open(descriptor, "rb") as pipe:
        if sys.stdout.isatty():
            text = io.TextIOWrapper(pipe, "utf-8", newline="")
            sys.stdout.writelines(map(printable, iter(lambda: text.read(1 << 16), "")))
        else:
            shutil.copyfileobj(pipe, sys.stdout.buffer)
    sys.stdout.flush()
