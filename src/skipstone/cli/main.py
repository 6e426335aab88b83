"""The entry point of the `skipstone` command, and its two smallest subcommands.

The exit status is 0 for success, 1 for a failure and 2 for wrong usage.
"""

from __future__ import annotations

import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from skipstone.cli.check import check
from skipstone.cli.compact import compact
from skipstone.cli.load import load
from skipstone.cli.options import lake_options, open_lake
from skipstone.cli.output import NoteHandler, note
from skipstone.cli.serve import serve
from skipstone.cli.sql import sql
from skipstone.common.formatting import printable
from skipstone.errors import Error
from skipstone.store.crypto.root_keys import write_key_file


class _Commands(click.Group):
    """The group of subcommands. It prints their failures as messages, not as tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable(str(error))) from None
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise  # Click ends quietly
            sys.stdout = sys.stderr  # or Python would fail again when it flushes stdout at exit
            raise click.ClickException(f"Cannot write the result: {error.strerror}.") from None


@click.group(
    cls=_Commands,
    commands=[sql, load, compact, check, serve],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="skipstone", message="skipstone %(version)s")
def main() -> None:
    """A SQL data warehouse on Parquet in which the data is the index."""
    logging.basicConfig(handlers=[NoteHandler()], format="%(message)s")


@main.command()
@click.argument("path", type=click.Path(path_type=Path))
def keygen(path: Path) -> None:
    """Make a key file at PATH, for an encrypted lake.

    Only the file's owner can read it. Keep a copy: without its key, a lake cannot be read.
    """
    write_key_file(path)
    note(f"Made the key. Keep a copy of it somewhere safe, and use it with --key file:{path}")


@main.command()
@click.argument("folder", metavar="[DIR]", required=False)
@click.option(
    "--rows",
    type=click.IntRange(min=1),
    default=5_000_000,
    show_default=True,
    help="The table's size.",
)
@lake_options
def demo(folder: str | None, rows: int, **options: Any) -> None:
    """Make a table, and time queries before and after indexing it.

    The lake is kept in DIR. Without DIR, it is deleted at the end.
    """
    from skipstone.cli.demo import run_demo

    with ExitStack() as stack:
        lake = folder or stack.enter_context(tempfile.TemporaryDirectory())
        run_demo(stack.enter_context(open_lake(lake, **options)), folder, rows)
