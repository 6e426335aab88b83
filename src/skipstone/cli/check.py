"""`skipstone check`, which looks for damage in a lake."""

from __future__ import annotations

from typing import Any

import click

from skipstone.cli.interrupts import interruptible
from skipstone.cli.options import lake_options, open_lake
from skipstone.cli.output import note
from skipstone.client.connection import is_server
from skipstone.common.formatting import counted, printable
from skipstone.sql.quoting import identifier


@click.command()
@click.argument("lake")
@click.option("--account", metavar="NAME", help="Check only this account. Default: all of them.")
@lake_options
def check(lake: str, **options: Any) -> None:
    """Look for damage in the lake at LAKE, without changing it.

    Verifies every file against the catalog, min/max statistics against the data, and indexes
    against their tables. Prints each problem, and exits with status 1 if there is any.
    """
    if is_server(lake):
        raise click.UsageError("A check reads the lake's files. Name the lake's folder.")
    with open_lake(lake, read_only=True, **options) as db, interruptible(db):
        problems, version = db.check(), db.version
        for name, is_current in () if options["account"] else db.sql("SHOW ACCOUNTS").fetchall():
            if not is_current:
                db.sql(f"USE ACCOUNT {identifier(name)}")
                problems += (f'In account "{name}": {each}' for each in db.check())
    for problem in problems:
        click.echo(printable(problem))
    if problems:
        raise click.ClickException(f"Found {counted(len(problems), 'problem')}.")
    note(f"The lake is intact, at version {version}.")
