"""`skipstone compact`, which runs a lake's maintenance in a process of its own."""

from __future__ import annotations

import logging
import math
import signal
import time
from typing import Any
from urllib.parse import unquote

import click

from skipstone.cli.interrupts import interruptible
from skipstone.cli.options import account_option, lake_options, open_lake, warehouse_option
from skipstone.cli.output import log_with_times, note
from skipstone.client.connection import Connection, connect, is_server
from skipstone.client.local import LocalBackend
from skipstone.errors import OperationalError, ProgrammingError
from skipstone.maintain.compaction.policy import STRATEGIES
from skipstone.maintain.vacuum.auto_vacuum import look_number
from skipstone.model.schema.partitions import NULL_NAME
from skipstone.statements.tuning.self_tuning import JOB_SHARE, is_round_due


@click.command()
@click.argument("lake")
@click.option("--database", metavar="SCHEMA", help="Only the tables of this schema.")
@click.option("--table", metavar="TABLE", help="Only this table.")
@click.option("--partition", metavar="K=V", multiple=True, help="Only these partitions of --table.")
@click.option("--watch", is_flag=True, help="Keep going, until Ctrl-C or SIGTERM.")
@click.option(
    "--interval",
    type=click.FloatRange(min=0.01, max=86_400),
    default=1.0,
    help="Seconds between checks for new writes, with --watch. Default: 1.",
)
@click.option(
    "--strategy",
    type=click.Choice(list(STRATEGIES)),
    help="How much to do. minor: only the work that is due (the default with --watch). eager: also "
    "any that is cheap (the default without). full: merge each partition into one sorted run, as "
    "OPTIMIZE does.",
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
    """Compact the lake at LAKE, and log what was done.

    Turns recent writes into Parquet files, merges small files, and brings indexes and materialized
    views up to date. Other programs can read and write meanwhile.
    """
    if partition and table is None:
        raise click.UsageError("--partition needs --table.")
    if math.isnan(interval):
        raise click.UsageError("--interval must be a number.")
    if is_server(lake):
        raise click.UsageError("A server compacts its lake by itself. Name the lake's folder.")
    values = _partition_of(partition)
    connect(lake, read_only=True, **options).close()  # a mistyped path must not create a lake
    with open_lake(lake, warehouse, **options) as db:
        _run_job(
            db, interval if watch else None, table=table, database=database, partition=values,
            strategy=strategy or ("minor" if watch else "eager"),
        )  # fmt: skip


def _partition_of(texts: tuple[str, ...]) -> dict[str, str | None]:
    """Parse the values of --partition: `k=v`, or `k=v/k=v` as SHOW PARTITIONS prints them."""
    values: dict[str, str | None] = {}
    for text in texts:
        for name, sign, value in (part.partition("=") for part in text.split("/")):
            if not (name and sign):
                raise click.UsageError(f"--partition takes k=v, or k=v/k=v; not {text!r}.")
            decoded = None if value == NULL_NAME else unquote(value)
            if values.setdefault(unquote(name), decoded) != decoded:
                raise click.UsageError(f"--partition gives {name} twice. Run a job for each.")
    return values


def _run_job(db: Connection, interval: float | None, **scope: Any) -> None:
    """Compact once, or with an `interval`, repeatedly until Ctrl-C or SIGTERM.

    Args:
        scope: The arguments of `Connection.compact`.
    """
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


def _may_tune(db: Connection) -> bool:
    backend = db._backend
    assert isinstance(backend, LocalBackend)
    return is_round_due(backend.connection_state.lake.catalog.database)


def _watch(db: Connection, interval: float, scope: dict[str, Any]) -> None:
    """Compact whenever the lake has a new version, or a VACUUM or self-tuning may be due, for ever.

    After an operational failure, the work is tried again. The same failure is not logged twice in a
    row. A mistake such as a wrong table name ends the job, but only in the first round.
    """
    log = logging.getLogger("skipstone.maintenance")
    tolerated: tuple[type[Exception], ...] = (OperationalError,)
    last_failure, idle_version = "", None
    db.sql(f"SET tuning_share = {JOB_SHARE}")
    while True:
        commits = 0
        try:
            if (version := (db.version, look_number())) != idle_version or _may_tune(db):
                commits = db.compact(**scope)
                idle_version = None if commits else version
            last_failure = ""
        except tolerated as error:
            if str(error) != last_failure:
                log.warning("Deferred: %s", last_failure := str(error))
        tolerated = (OperationalError, ProgrammingError)  # the table may be dropped, and come back
        if not commits:
            time.sleep(interval)
