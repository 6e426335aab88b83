"""Results go to standard output, and all else to standard error."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from pathlib import Path

import click

from skipstone.client.result import Result

FORMATS = ("table", "csv", "json", "jsonl")

_UNLIMITED = 2**31 - 1
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Data must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def rows_text(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def print_result(result: Result, form: str) -> None:
    if not result.columns:
        return
    if result.is_receipt and result.rowcount >= 0:
        note(f"Wrote {rows_text(result.rowcount)}.")
    elif result.is_receipt and form != "table":
        note(repr(result))
    elif form == "table":
        # Only a terminal gets a shortened table.
        whole = None if sys.stdout.isatty() else result.to_text(_UNLIMITED, _UNLIMITED)
        click.echo(printable(whole or repr(result)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "result")
            result.to_file(path, form)
            _copy_out(path)


def _copy_out(path: Path) -> None:
    if sys.stdout.isatty():
        click.echo(printable(path.read_text(encoding="utf-8")), nl=False)
        return
    with path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()
