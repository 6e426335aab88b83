"""`skipstone sql`, which runs a script or opens the shell."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from skipstone.cli.options import lake_options, login_options, open_lake, warehouse_option
from skipstone.cli.output import FORMATS
from skipstone.cli.script import run_script


@click.command()
@click.argument("lake")
@click.argument("text", metavar="[SQL]", required=False)
@click.option("-f", "--file", metavar="FILE", help="Run the SQL in this file.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(FORMATS),
    default="table",
    help="How to print results.",
)
@click.option("--read-only", is_flag=True, help="Refuse every write, and never create the lake.")
@warehouse_option
@login_options
@lake_options
def sql(lake: str, text: str | None, file: str | None, output_format: str, **options: Any) -> None:
    """Run SQL on LAKE, or open an interactive shell.

    LAKE is a folder, s3://bucket/prefix, or a server at grpc://host:port. The SQL comes from the
    argument, from --file, or from standard input. With none of those, a shell opens.
    """
    if text is not None and file is not None:
        raise click.UsageError("Give SQL or --file, not both.")
    if text is None and (file is not None or not sys.stdin.isatty()):
        text = _read_script(file or "-")
    with open_lake(lake, **options) as db:
        if text is not None:
            run_script(db, text, output_format)
        else:
            from skipstone.cli.shell import run_shell

            run_shell(db, output_format, keeps_history=options["key"] is None)
        if db.in_transaction:
            raise click.ClickException("The transaction had no COMMIT, so it was rolled back.")


def _read_script(file: str) -> str:
    name = "standard input" if file == "-" else f'"{file}"'
    try:
        return (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode(
            "utf-8-sig"
        )
    except OSError as error:
        raise click.ClickException(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeError:
        raise click.ClickException(f"The SQL in {name} is not UTF-8. Save it as UTF-8.") from None
