"""`skipstone load`, which loads files into a table."""

from __future__ import annotations

import glob
import os
from typing import Any

import click

from skipstone.cli.options import lake_options, login_options, open_lake, warehouse_option
from skipstone.cli.output import note
from skipstone.cli.progress import progress_bar
from skipstone.common.formatting import counted, printable
from skipstone.interop.load.options import FORMATS, FileOptions
from skipstone.store.backend.external_files import is_remote


@click.command()
@click.argument("lake")
@click.argument("table")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--format", type=click.Choice(FORMATS), help="Default: by the file's extension.")
@click.option(
    "--sheet", metavar="NAME", help="The sheet of a workbook. Default: the only one with data."
)
@click.option("--delimiter", help="Default: a comma, tab, semicolon or bar, as the header shows.")
@click.option(
    "--header/--no-header", default=None, help="Whether the first line names the columns."
)
@click.option("--skip", type=click.IntRange(min=0), help="Lines to leave out at the top.")
@click.option("--null", metavar="TEXT", help="The text that means NULL in any column.")
@click.option(
    "--quote", metavar="CHARACTER", help="Encloses a value. Default: \". Use '' for none."
)
@click.option(
    "--escape", metavar="CHARACTER", help="Escapes a quote in a quoted value. Default: the quote."
)
@click.option("--encoding", metavar="NAME", help="Such as cp1252 or utf-16. Default: utf-8.")
@click.option("--decimal-separator", type=click.Choice([".", ","]), help="Default: inferred.")
@click.option("--date-format", metavar="PATTERN", help="Such as %d/%m/%Y.")
@click.option("--timestamp-format", metavar="PATTERN", help="Such as '%d/%m/%Y %H:%M'.")
@click.option("--all-varchar", is_flag=True, help="Make every new column of a CSV file text.")
@click.option("--keep-empty-rows", is_flag=True, help="Load a line of only delimiters as NULLs.")
@click.option("--add-columns", is_flag=True, help="Add the columns that the table lacks.")
@click.option("--rejects", metavar="FILE", help="Write the bad lines here, and load the rest.")
@warehouse_option
@login_options
@lake_options
def load(lake: str, table: str, files: tuple[str, ...], **options: Any) -> None:
    """Load files into TABLE in the lake at LAKE. A missing table is created.

    Reads CSV, TSV, JSON, JSON Lines, Parquet and xlsx. FILE may be a file, a pattern, a folder, or
    - for standard input. If the table exists, the rows are appended.
    """
    given = {name: options.pop(name, None) for name in FileOptions.__dataclass_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    FileOptions.from_options(given)  # a wrong option or a missing file must not leave a new lake
    for pattern in (each for each in files if not is_remote(each) and each != "-"):
        path = os.path.expanduser(pattern)
        if not (os.path.exists(path) or glob.glob(path, recursive=True)):
            raise click.ClickException(printable(f'No file matches "{pattern}".'))
    with open_lake(lake, **options) as db:
        with progress_bar(db, f"Loading {table}"):
            rows = db.load(table, *files, **given).rowcount
        note(f"Loaded {counted(rows, 'row')} into {table}.")
