"""INSERT."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from skipstone.engine.native import Params
from skipstone.engine.rows import Rows
from skipstone.errors import IntegrityError, NotSupportedError
from skipstone.model.definitions import Table
from skipstone.model.log import Entry
from skipstone.read.reader import Prepared
from skipstone.sql.clock import clock_functions_in, clock_functions_of
from skipstone.sql.ddl import column_definitions
from skipstone.sql.quoting import identifier
from skipstone.sql.statements import Insert
from skipstone.sql.tokens import TokenReader
from skipstone.sql.values import PARAMETER, is_one_row, plain_values
from skipstone.sql.words import words_in
from skipstone.statements.private import insert_privately
from skipstone.statements.session import Outcome, Session
from skipstone.statements.tables import with_known_columns
from skipstone.write.conform import NOT_NULL_FAILED, columns_named, conform, stored_form
from skipstone.write.plain import MAX_VALUES, plain_rows
from skipstone.write.rows import entry_of
from skipstone.write.steps import write


def insert(session: Session, statement: Insert, params: Params) -> Outcome:
    if session.namespace.is_private(statement.table):
        return insert_privately(session, statement, params)
    return insert_many(session, statement, [params])


def can_batch(session: Session, statement: Insert) -> bool:
    """Whether no run of the statement can depend on the rows of an earlier one."""
    shapes = session.shapes
    reads_tables = shapes.tables(shapes.words(statement.query or ""))
    return not reads_tables and not shapes.namespace.is_private(statement.table)


def insert_many(session: Session, statement: Insert, runs: Sequence[Params]) -> Outcome:
    """One write, for the statement run once with each set of parameters."""
    namespace = session.namespace
    table = namespace.table(statement.table)
    if statement.on_conflict:
        raise NotSupportedError(f'Table "{table.name}" has no key, so its rows cannot conflict.')
    if entry := _plain_entry(table, statement, runs):
        write(session.transaction, "INSERT", table, entry)
        return session.count(entry.end_row)
    if words_in(statement.returning or "").calls & namespace.private.macros:
        raise NotSupportedError("RETURNING cannot call a macro.")
    returned, rows = None, session.new_rows(table)
    if statement.returning is not None:
        session.stop_clock()
    clock = clock_functions_of(table.columns) | clock_functions_in(statement.returning or "")
    plan = session.prepare(statement.query or "SELECT 1", runs[0], statement.text, clock=clock)
    with plan as prepared, ExitStack() as stack:
        link, params = prepared.link, runs[0]
        known_rows = 1 if is_one_row(statement.query or "") else None
        is_staged = statement.has_values and not known_rows
        if is_staged or statement.returning is not None or len(runs) > 1:
            scratch = stack.enter_context(link.scratch_table())
            count, returned = _stage(prepared, statement, table, scratch, runs)
            rows.write(link, stored_form(table, scratch), rows=count)
        else:
            source, given, params = with_known_columns(stack, prepared, params)
            names = [name for name, _ in given] if statement.by_name else statement.columns
            targets = table.columns if names is None else columns_named(table, names)
            rows.write(link, conform(table, source, given, targets), params, known_rows)
    batch = rows.finish()
    write(session.transaction, "INSERT", table, batch)
    if returned:
        session.mirrored.name_columns(returned, statement.text, runs[0])
    count, routes = batch.end_row if batch else 0, prepared.routes
    return Outcome(returned, routes, count) if returned else session.count(count, routes)


def _plain_entry(table: Table, statement: Insert, runs: Sequence[Params]) -> Entry | None:
    """For a few literals and parameters that have their columns' types."""
    is_plain = statement.has_values and statement.returning is None and not statement.by_name
    listed = plain_values(statement.query or "") if is_plain else None
    if listed is None or len(runs) * len(listed) * len(table.columns) > MAX_VALUES:
        return None
    columns = columns_named(table, statement.columns) if statement.columns else table.columns
    ids = [column.id for column in columns]
    parameters = sum(value is PARAMETER for row in listed for value in row)
    if any(len(row) != len(ids) for row in listed):
        return None
    rows = []
    for params in runs:
        if isinstance(params, dict) or len(params or ()) != parameters:
            return None
        given = iter(params or ())
        filled = ([next(given) if value is PARAMETER else value for value in row] for row in listed)
        rows += [dict(zip(ids, row, strict=True)) for row in filled]
    stored = plain_rows(table, rows)
    return None if stored is None else entry_of(table, stored)


def _stage(
    prepared: Prepared, statement: Insert, table: Table, scratch: str, runs: Sequence[Params]
) -> tuple[int | None, Rows | None]:
    """DuckDB inserts into a table like the real one, so VALUES and DEFAULT keep their meaning."""
    link = prepared.link
    link.run(f"CREATE TEMP TABLE {scratch} ({column_definitions(table.columns)})")
    source = TokenReader(prepared.sql if statement.query else "DEFAULT VALUES")
    # Each of the VALUES is cast by itself only where no WITH stands between it and the table.
    ctes = source.until("VALUES") if statement.has_values and source.sees("WITH") else ""
    sql = f"{ctes}\nINSERT INTO {scratch} {statement.modifiers} {source.rest()}"
    try:
        counts = [link.run(sql, params) for params in runs]
    except IntegrityError as error:
        column = str(error).partition(".")[2]
        raise IntegrityError(f"{NOT_NULL_FAILED}: {table.name}.{column}") from None
    count = sum(each[0][0] for each in counts) if all(counts) else None  # PIVOT gives none
    if statement.returning is None:
        return count, None
    return count, link.hold(
        f"SELECT {statement.returning}\nFROM {scratch} AS {identifier(statement.alias)}"
    )
