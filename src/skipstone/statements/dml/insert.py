"""INSERT."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pyarrow as pa

from skipstone.engine.private_api import Params
from skipstone.engine.results import Rows
from skipstone.errors import IntegrityError, NotSupportedError
from skipstone.model.schema.definitions import Column, Table
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.query_runner import Prepared, PrepareOptions
from skipstone.sql.ast_statements import Insert, PartitionSpec
from skipstone.sql.codegen.ddl import column_definitions, full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.literal_values import PARAMETER, is_one_row, plain_values, with_more_values
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.lexer.time_functions import clock_functions_in, clock_functions_of
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.create_table import with_known_columns
from skipstone.statements.ddl.temp_objects import insert_privately
from skipstone.statements.dml.on_conflict import conflict_verb, insert_or_update
from skipstone.statements.dml.update_delete_merge import in_users_words
from skipstone.statements.dml.write_modes import PartitionedTarget, WriteTarget
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_insert
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import UNIQUE, rule_for
from skipstone.write.coercion import NOT_NULL_FAILED, columns_named, conform, stored_form
from skipstone.write.fast_path import MAX_VALUES, plain_rows
from skipstone.write.row_changes import PendingRows
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows


def insert(context: TransactionContext, statement: Insert, params: Params) -> StatementResult:
    if context.namespace.is_temporary(statement.table):
        if statement.destination:
            context.namespace.table(statement.table)  # which refuses it
        return insert_privately(context, statement, params)
    if statement.destination:
        return _insert_at(context, statement, statement.destination, params)
    return insert_many(context, statement, [params])


def _insert_at(
    context: TransactionContext, statement: Insert, destination: PartitionSpec, params: Params
) -> StatementResult:
    """Hive's forms, as an INSERT with a list of columns."""
    table = context.namespace.table(statement.table)
    placement = PartitionedTarget.of(context, "INSERT", table, destination, statement.columns)
    if placement is None:
        return row_count(context.engine, 0)
    names = tuple(column.name for column in (*placement.given, *placement.fixed))
    plain = replace(statement, destination=None, columns=names, modifiers=f"({identifiers(names)})")
    if placement.constants:  # each of the VALUES must still be cast by itself
        listed = with_more_values(statement.query or "", placement.constants)
        query = listed or placement.completed(statement.query or "")
        plain = replace(plain, query=query, has_values=listed is not None)
    # Errors are to quote what DuckDB can parse.
    head = f"INSERT INTO {full_name(table)} AS {identifier(plain.alias)} {plain.modifiers}"
    plain = replace(plain, head=head, text=f"{head}\n{plain.query}\n{plain.tail}".rstrip())
    if not destination.overwrites:
        return insert_many(context, plain, [params])
    rows, access_paths, _ = _rows(context, table, plain, [params], None, placement.intake)
    return row_count(context.engine, placement.intake.finish(rows), access_paths)


def can_batch(shapes: PlanCache, statement: Insert) -> bool:
    """Whether no run of the statement can depend on the rows of an earlier one."""
    clause = statement.on_conflict
    reads_tables = shapes.tables(shapes.words(statement.query or ""))
    updates = clause is not None and clause.verb == "UPDATE"
    return not (
        reads_tables
        or updates
        or statement.destination
        or shapes.namespace.is_temporary(statement.table)
    )


def insert_many(
    context: TransactionContext, statement: Insert, runs: Sequence[Params]
) -> StatementResult:
    """One write, for the statement run once with each set of parameters."""
    table = context.namespace.table(statement.table)
    verb = conflict_verb(table, statement.on_conflict)
    if (
        statement.returning
        and words_in(statement.returning).calls & context.namespace.private.macros
    ):
        raise NotSupportedError("RETURNING cannot call a macro.")
    with in_users_words(context, statement.text, runs[0]):
        check_insert(context, statement, table, runs[0])
    if verb == "UPDATE" or statement.returning is not None:
        context.stop_clock()
    if verb == "UPDATE":
        return insert_or_update(context, statement, runs[0], partial(_rows, context, table))
    # Where rows may lose or be merged, RETURNING is of those that are stored, not of the raw ones.
    resolves = rule_for(table, verb) not in (None, UNIQUE)
    raw = replace(statement, returning=None) if resolves and statement.returning else statement
    rows, access_paths, returned = _rows(context, table, raw, runs, verb)
    added = add_rows("INSERT", rows)
    if resolves and (verb == "IGNORE" or statement.returning):
        context.has_read(table)  # The answer tells of it, and must not change at the commit.
        with in_users_words(context, statement.text, runs[0]):
            returned = _returned(context, statement, table, added.batch)
    if returned:
        context.mirrored.name_columns(returned, statement.text, runs[0])
    count = added.batch.rows if verb else added.given
    return (
        StatementResult(returned, access_paths, count)
        if returned
        else row_count(context.engine, count, access_paths)
    )


def _rows(
    context: TransactionContext,
    table: Table,
    statement: Insert,
    runs: Sequence[Params],
    verb: str | None,
    intake: WriteTarget | None = None,
) -> tuple[RowWriter, Sequence[AccessPath], Rows | None]:
    """With what they were read from, and what RETURNING makes of them as they come."""

    def new_rows(names: Sequence[str] | None) -> tuple[RowWriter, Sequence[Column]]:
        targets = table.columns if names is None else columns_named(table, names)
        if intake:
            return intake.start(targets), targets
        return context.new_rows(table, rule_for(table, verb, targets)), targets

    context.transaction.check_writable()
    if (plain := _plain_rows(table, statement, runs)) is not None:
        rows, _ = new_rows(statement.columns)
        rows.hold(plain)
        return rows, (), None
    clock = clock_functions_of(table.columns) | clock_functions_in(statement.returning or "")
    plan = context.prepare(
        statement.query or "SELECT 1", runs[0], PrepareOptions(statement.text, clock=clock)
    )
    with plan as prepared, ExitStack() as stack:
        cursor, params, returned = prepared.cursor, runs[0], None
        known_rows = 1 if is_one_row(statement.query or "") else None
        is_staged = statement.has_values and not known_rows
        if is_staged or statement.returning is not None or len(runs) > 1:
            names = statement.columns
            if statement.by_name and table.key:
                names = (
                    tuple(name for name, _ in cursor.columns(prepared.sql, params) or ()) or None
                )
            scratch = stack.enter_context(cursor.scratch_table())
            rows, _ = new_rows(names)
            count, returned = _stage(prepared, statement, rows.intake, scratch, runs)
            rows.write(cursor, stored_form(rows.intake, scratch), rows=count)
        else:
            # Most upserts of a data frame fit in the log, and counting them first spares a file.
            counts = bool(table.key) and not (
                known_rows or prepared.access_paths or prepared.reads_files
            )
            source = with_known_columns(stack, prepared, params, staged=counts)
            names = tuple(name for name, _ in source.columns) if statement.by_name else None
            rows, targets = new_rows(names or statement.columns)
            query = conform(rows.intake, source.query, source.columns, targets)
            rows.write(cursor, query, source.params, known_rows or source.rows)
    return rows, prepared.access_paths, returned


def _returned(
    context: TransactionContext, statement: Insert, table: Table, batch: PendingRows
) -> Rows | None:
    """RETURNING, of the rows as they are stored."""
    if statement.returning is None:
        return None
    clock = clock_functions_in(statement.returning)
    with context.engine.cursor() as cursor, context.reader.clock_stopped(cursor, clock):
        scanner = Scanner(context.lake, cursor)
        rows = scanner.whole(Projection(table.columns), batch.parts)
        return cursor.hold(
            f"SELECT {statement.returning}\nFROM ({rows}) AS {identifier(statement.alias)}"
        )


def _plain_rows(table: Table, statement: Insert, runs: Sequence[Params]) -> pa.Table | None:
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
    return plain_rows(table, rows)


def _stage(
    prepared: Prepared, statement: Insert, table: Table, scratch: str, runs: Sequence[Params]
) -> tuple[int | None, Rows | None]:
    """DuckDB inserts into a table like the real one, so VALUES and DEFAULT keep their meaning."""
    cursor = prepared.cursor
    cursor.run(f"CREATE TEMP TABLE {scratch} ({column_definitions(table.columns)})")
    source = TokenReader(prepared.sql if statement.query else "DEFAULT VALUES")
    # Each of the VALUES is cast by itself only where no WITH stands between it and the table.
    ctes = source.until("VALUES") if statement.has_values and source.sees("WITH") else ""
    sql = f"{ctes}\nINSERT INTO {scratch} {statement.modifiers} {source.rest()}"
    try:
        counts = [cursor.run(sql, params) for params in runs]
    except IntegrityError as error:
        column = str(error).partition(".")[2]
        raise IntegrityError(f"{NOT_NULL_FAILED}: {table.name}.{column}") from None
    count = sum(each[0][0] for each in counts) if all(counts) else None  # PIVOT gives none
    if statement.returning is None:
        return count, None
    return count, cursor.hold(
        f"SELECT {statement.returning}\nFROM {scratch} AS {identifier(statement.alias)}"
    )
