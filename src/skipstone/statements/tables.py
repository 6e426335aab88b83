"""CREATE TABLE."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from skipstone.engine.link import Columns
from skipstone.engine.native import Params
from skipstone.errors import ProgrammingError
from skipstone.model.definitions import Column, Table
from skipstone.read.reader import Prepared
from skipstone.sql.quoting import subquery
from skipstone.sql.statements import CreateTable
from skipstone.statements.columns import (
    checked_properties,
    declared_columns,
    define_table,
    new_columns,
)
from skipstone.statements.creation import creation, occupant
from skipstone.statements.generations import start_generation
from skipstone.statements.session import Outcome, Session
from skipstone.write.conform import conform
from skipstone.write.steps import Batch, write


def create_table(session: Session, statement: CreateTable, params: Params) -> Outcome:
    session.transaction.check_writable()
    schema, name = session.namespace.schema_for_new(statement.name), statement.name[-1]
    properties = checked_properties(statement.properties)
    flags = statement.or_replace, statement.if_not_exists
    found = occupant(session.snapshot, schema, name, "table", *flags)
    if found and statement.if_not_exists:
        return Outcome()
    old = found if isinstance(found, Table) else None

    def define(columns: Sequence[Column]) -> Table:
        return define_table(schema, name, columns, statement.cluster_by, properties, old)

    if statement.query is None:
        _create(session, old, define(declared_columns(session.engine, statement.columns or "")))
        return Outcome()

    with session.prepare(statement.query, params) as prepared, ExitStack() as stack:
        source, given, params = with_known_columns(stack, prepared, params)
        if len(statement.aliases) > len(given):
            raise ProgrammingError("The table has more column names than the query has columns.")
        names = [*statement.aliases, *(name for name, _ in given[len(statement.aliases) :])]
        table = define(new_columns([(n, t) for n, (_, t) in zip(names, given, strict=True)]))
        rows = session.new_rows(table, may_log=False)
        if statement.with_data:
            rows.write(prepared.link, conform(table, source, given, table.columns), params)
    batch = rows.finish()
    _create(session, old, table, batch)
    return session.count(batch.end_row if batch else 0, prepared.routes)


def _create(session: Session, old: Table | None, table: Table, batch: Batch | None = None) -> None:
    if old is not None:
        start_generation(session, "REPLACE TABLE", old, table, batch, inherits=True)
    else:
        session.transaction.apply(lambda snapshot: creation(snapshot, "CREATE TABLE", table))
        write(session.transaction, "CREATE TABLE", table, batch)


def with_known_columns(
    stack: ExitStack, prepared: Prepared, params: Params
) -> tuple[str, Columns, Params]:
    """A query, its columns and its parameters. A PIVOT, or a pipe, has to be read first."""
    link, source = prepared.link, f"SELECT * FROM {subquery(prepared.sql)}"
    if not prepared.reads_pipe and (columns := link.columns(source, params)) is not None:
        return source, columns, params
    scratch = stack.enter_context(link.scratch_table())
    link.run(f"CREATE TEMP TABLE {scratch} AS {prepared.sql}", params)
    return f"FROM {scratch}", link.columns(f"FROM {scratch}") or [], None
