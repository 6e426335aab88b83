"""INSERT."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from skipstone.engine.native import Params
from skipstone.engine.rows import Rows
from skipstone.errors import IntegrityError, NotSupportedError
from skipstone.model.definitions import Table
from skipstone.read.reader import Prepared
from skipstone.sql.ddl import column_definitions
from skipstone.sql.quoting import identifier
from skipstone.sql.statements import Insert
from skipstone.sql.tokens import TokenReader
from skipstone.sql.words import words_in
from skipstone.statements.private import insert_privately
from skipstone.statements.session import Outcome, Session
from skipstone.statements.tables import with_known_columns
from skipstone.write.append import Append
from skipstone.write.conform import NOT_NULL_FAILED, columns_named, conform
from skipstone.write.drafts import Drafts


def insert(session: Session, statement: Insert, params: Params) -> Outcome:
    if session.outlook.namespace().is_private(statement.table):
        return insert_privately(session, statement, params)
    return insert_many(session, statement, [params])


def can_batch(session: Session, statement: Insert) -> bool:
    """Whether no run of the statement can depend on the rows of an earlier one."""
    _, shapes = session.outlook.pin()
    reads_tables = shapes.tables(shapes.words(statement.query or ""))
    return not reads_tables and not shapes.namespace.is_private(statement.table)


def insert_many(session: Session, statement: Insert, runs: Sequence[Params]) -> Outcome:
    """One commit, for the statement run once with each set of parameters."""
    namespace = session.outlook.namespace()
    table = namespace.table(statement.table)
    if statement.on_conflict:
        raise NotSupportedError(f'Table "{table.name}" has no key, so its rows cannot conflict.')
    if words_in(statement.returning or "").calls & namespace.private.macros:
        raise NotSupportedError("RETURNING cannot call a macro.")
    returned = None
    with Drafts(session.lake) as drafts:
        append = Append(session.lake, session.engine, drafts, table)
        plan = session.reader.prepare(statement.query or "SELECT 1", runs[0], statement.text)
        with plan as prepared, ExitStack() as stack:
            link, params = prepared.link, runs[0]
            if statement.has_values or statement.returning is not None or len(runs) > 1:
                scratch = stack.enter_context(link.scratch_table())
                returned = _stage(prepared, statement, table, scratch, runs)
                given = [(column.name, column.type) for column in table.columns]
                append.write(link, conform(table, f"FROM {scratch}", given, table.columns))
            else:
                source, given, params = with_known_columns(stack, prepared, params)
                names = [name for name, _ in given] if statement.by_name else statement.columns
                targets = table.columns if names is None else columns_named(table, names)
                append.write(link, conform(table, source, given, targets), params)
        rows = append.commit("INSERT") or 0
    session.upkeep.after_write(table, rows)
    return (
        Outcome(returned, prepared.routes, rows)
        if returned
        else session.count(rows, prepared.routes)
    )


def _stage(
    prepared: Prepared, statement: Insert, table: Table, scratch: str, runs: Sequence[Params]
) -> Rows | None:
    """DuckDB inserts into a table like the real one, so VALUES and DEFAULT keep their meaning."""
    link = prepared.link
    link.run(f"CREATE TEMP TABLE {scratch} ({column_definitions(table.columns)})")
    source = TokenReader(prepared.sql if statement.query else "DEFAULT VALUES")
    # Each of the VALUES is cast by itself only where no WITH stands between it and the table.
    ctes = source.until("VALUES") if statement.has_values and source.sees("WITH") else ""
    sql = f"{ctes}\nINSERT INTO {scratch} {statement.modifiers} {source.rest()}"
    try:
        for params in runs:
            link.run(sql, params)
    except IntegrityError as error:
        column = str(error).partition(".")[2]
        raise IntegrityError(
            f"Constraint Error: {NOT_NULL_FAILED}: {table.name}.{column}"
        ) from None
    if statement.returning is None:
        return None
    return link.hold(
        f"SELECT {statement.returning}\nFROM {scratch} AS {identifier(statement.alias)}"
    )
