"""`skipstone check`, which looks for damage in a lake."""

from __future__ import annotations

from typing import Any

import click

from skipstone.cli.interrupts import interruptible
from skipstone.cli.options import lake_options, open_lake
from skipstone.cli.output import note
from skipstone.client.connection import connect, is_server
from skipstone.common.formatting import counted, printable
from skipstone.sql.quoting import identifier


@click.command()
@click.argument("lake")
@click.option("--account", metavar="NAME", help="Check only this account. Default: all of them.")
@lake_options
@click.option("--repair", is_flag=True, help="Rebuild what is damaged from what is whole.")
def check(lake: str, repair: bool, **options: Any) -> None:
    """Look for damage in the lake at LAKE. Only --repair changes it.

    Verifies every file against the catalog, min/max statistics against the data, and indexes
    against their tables. Prints each problem, and exits with status 1 if there is any.
    """
    if is_server(lake):
        raise click.UsageError("A check reads the lake's files. Name the lake's folder.")
    if repair:
        connect(lake, read_only=True, **options).close()  # a mistyped path must not create a lake
    with open_lake(lake, read_only=not repair, **options) as db, interruptible(db):
        problems, version = db.check(repair=repair), db.version
        for name, is_current in () if options["account"] else db.sql("SHOW ACCOUNTS").fetchall():
            if not is_current:
                db.sql(f"USE ACCOUNT {identifier(name)}")
                problems += (f'In account "{name}": {each}' for each in db.check(repair=repair))
    for problem in problems:
        click.echo(printable(problem))
    if problems:
        raise click.ClickException(
            f"{'Could not repair' if repair else 'Found'} {counted(len(problems), 'problem')}."
        )
    note(f"The lake is intact, at version {version}.")
