"""`skipstone compact`, the dedicated maintenance job."""

from __future__ import annotations

import logging
import math
import signal
import time
from typing import Any
from urllib.parse import unquote

import click

from skipstone.cli.interrupts import interruptible
from skipstone.cli.options import account_option, lake_options, opened, warehouse_option
from skipstone.cli.output import log_with_times, note
from skipstone.client.connection import Connection, connect, is_server
from skipstone.errors import OperationalError, ProgrammingError
from skipstone.maintain.compaction.policy import STRATEGIES
from skipstone.model.schema.partitions import NULL_NAME


@click.command()
@click.argument("lake")
@click.option("--database", metavar="SCHEMA", help="Only the tables of this schema.")
@click.option("--table", metavar="TABLE", help="Only this table.")
@click.option(
    "--partition", metavar="K=V", multiple=True, help="Only such partitions of the table."
)
@click.option("--watch", is_flag=True, help="Keep going, until Ctrl-C or SIGTERM.")
@click.option(
    "--interval",
    type=click.FloatRange(min=0.01, max=86_400),
    default=1.0,
    help="Seconds between looks at the lake, with --watch. Default: 1.",
)
@click.option(
    "--strategy",
    type=click.Choice(list(STRATEGIES)),
    help="minor: what is due (the default with --watch). eager: also what is cheap (the default "
    "without). full: one run for each layout and partition.",
)
@warehouse_option
@account_option
@lake_options
def compact(
    lake: str,
    database: str | None,
    table: str | None,
    partition: tuple[str, ...],
    watch: bool,
    interval: float,
    strategy: str | None,
    warehouse: str | None,
    **options: Any,
) -> None:
    """Flush logs, extend indexes and merge runs, beside any writers. It logs what it does."""
    if partition and table is None:
        raise click.UsageError("--partition needs --table.")
    if math.isnan(interval):
        raise click.UsageError("--interval must be a number.")
    if is_server(lake):
        raise click.UsageError("A server compacts its lake by itself. Name the lake's folder.")
    values = _partition_of(partition)
    connect(lake, read_only=True, **options).close()  # a wrong path must not become a lake
    with opened(lake, warehouse, **options) as db:
        _run_job(
            db, interval if watch else None, table=table, database=database, partition=values,
            strategy=strategy or ("minor" if watch else "eager"),
        )  # fmt: skip


def _partition_of(texts: tuple[str, ...]) -> dict[str, str | None]:
    """Each is `k=v`, or several joined with slashes, as SHOW PARTITIONS gives them."""
    values: dict[str, str | None] = {}
    for text in texts:
        for name, sign, value in (part.partition("=") for part in text.split("/")):
            if not (name and sign):
                raise click.UsageError(f"--partition takes k=v, or k=v/k=v; not {text!r}.")
            plain = None if value == NULL_NAME else unquote(value)
            if values.setdefault(unquote(name), plain) != plain:
                raise click.UsageError(f"--partition gives {name} twice. Run a job for each.")
    return values


def _run_job(db: Connection, interval: float | None, **scope: Any) -> None:
    """With an `interval`, until Ctrl-C or SIGTERM; and a later failure is only reported."""
    log_with_times(logging.getLogger("skipstone.maintenance"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with interruptible(db):
        if interval is None:
            if not db.compact(**scope):
                note("There was nothing to do.")
            return
        try:
            _watch(db, interval, scope)
        except KeyboardInterrupt:
            note("Stopped.")


def _watch(db: Connection, interval: float, scope: dict[str, Any]) -> None:
    log = logging.getLogger("skipstone.maintenance")
    passing: tuple[type[Exception], ...] = (OperationalError,)
    last_failure, done_at = "", None
    while True:
        commits = 0
        try:
            if (version := db.version) != done_at:
                commits = db.compact(**scope)
                done_at = None if commits else version
            last_failure = ""
        except passing as error:
            if str(error) != last_failure:
                log.warning("Put off: %s", last_failure := str(error))
        passing = (OperationalError, ProgrammingError)  # the table may be dropped, and come back
        if not commits:
            time.sleep(interval)
