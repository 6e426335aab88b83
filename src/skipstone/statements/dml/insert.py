"""The handler of INSERT.

Rows reach the `RowWriter`, which stores them in the log or as a cube, in one of three ways:

- A few VALUES that already have their columns' types are converted in Python.
- Other VALUES of several rows, batches from `executemany`, and statements with RETURNING are first
  *staged*: DuckDB inserts them into a scratch table like the real one.
- Any other query, or single row, is wrapped in casts and written.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pyarrow as pa

from skipstone.engine.error_translation import NotNullError
from skipstone.engine.results import Rows
from skipstone.errors import IntegrityError, NotSupportedError
from skipstone.model.schema.definitions import Column, Table
from skipstone.plan.access_path import AccessPath
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.query_runner import PreparedQuery, PrepareOptions
from skipstone.sql.ast_statements import Insert, PartitionSpec
from skipstone.sql.codegen.ddl import column_definitions, full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.literal_values import PARAMETER, is_one_row, literal_rows, with_more_values
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.time_functions import clock_functions_in, clock_functions_of
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.create_table import with_known_columns
from skipstone.statements.ddl.temp_objects import insert_into_temp_table
from skipstone.statements.dml.defaults import default_values
from skipstone.statements.dml.on_conflict import conflict_keys, insert_or_update
from skipstone.statements.dml.update_delete_merge import in_users_words
from skipstone.statements.dml.write_modes import PartitionedTarget, WriteTarget
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_insert
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import UNIQUE, merge_policy_for
from skipstone.write.coercion import (
    NOT_NULL_FAILED,
    columns_to_fill,
    conform,
    identity_refusal,
    stored_form,
)
from skipstone.write.fast_path import MAX_VALUES, stored_rows_from_values
from skipstone.write.row_changes import PendingRows
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows


def insert(context: TransactionContext, statement: Insert, params: Params) -> StatementResult:
    """Run an INSERT: into a temporary table, in one of Hive's forms, or in the usual form."""
    if context.namespace.is_temporary(statement.table):
        if statement.destination:
            context.namespace.table(statement.table)  # raises, since the table is temporary
        return insert_into_temp_table(context, statement, params)
    if statement.destination:
        return _insert_hive_style(context, statement, statement.destination, params)
    return insert_many(context, statement, [params])


def _insert_hive_style(
    context: TransactionContext, statement: Insert, destination: PartitionSpec, params: Params
) -> StatementResult:
    """Run Hive's INSERT OVERWRITE or INSERT ... PARTITION, as an INSERT with a list of columns."""
    table = context.namespace.table(statement.table)
    partitioned = PartitionedTarget.from_spec(
        context, "INSERT", table, destination, statement.columns
    )
    if partitioned is None:
        return row_count(context.engine, 0)
    names = tuple(column.name for column in (*partitioned.given, *partitioned.fixed))
    rewritten = replace(
        statement, destination=None, columns=names, modifiers=f"({identifiers(names)})"
    )
    if partitioned.constants:  # extend the VALUES, so that each is still cast by itself
        listed = with_more_values(statement.query or "", partitioned.constants)
        query = listed or partitioned.with_fixed_columns(statement.query or "")
        rewritten = replace(rewritten, query=query, has_values=listed is not None)
    # Error messages quote the text, so it must be in DuckDB's syntax.
    head = f"INSERT INTO {full_name(table)} AS {identifier(rewritten.alias)} {rewritten.modifiers}"
    rewritten = replace(
        rewritten, head=head, text=f"{head}\n{rewritten.query}\n{rewritten.tail}".rstrip()
    )
    if not destination.overwrites:
        return insert_many(context, rewritten, [params])
    rows, access_paths, _ = _collect_rows(
        context, table, rewritten, [params], None, partitioned.target
    )
    return row_count(context.engine, partitioned.target.finish(rows), access_paths)


def can_batch(plan_cache: PlanCache, statement: Insert) -> bool:
    """Whether the runs of `executemany` can be one write.

    They cannot if a run may depend on an earlier one's rows, nor for Hive's forms of INSERT or a
    temporary table.
    """
    clause = statement.on_conflict
    reads_tables = plan_cache.tables(plan_cache.mentioned_names(statement.query or ""))
    updates = clause is not None and clause.verb == "UPDATE"
    return not (
        reads_tables
        or updates
        or statement.destination
        or plan_cache.namespace.is_temporary(statement.table)
    )


def insert_many(
    context: TransactionContext, statement: Insert, runs: Sequence[Params]
) -> StatementResult:
    """Run the INSERT once for each set of parameters, as a single write."""
    table = context.namespace.table(statement.table)
    keys = conflict_keys(context.snapshot.definitions, table, statement.on_conflict)
    verb = statement.on_conflict.verb if statement.on_conflict else None
    if (
        statement.returning
        and scan_names(statement.returning).calls & context.namespace.temp_objects.macros
    ):
        raise NotSupportedError("RETURNING cannot call a macro.")
    with in_users_words(context, statement.text, runs[0]):
        check_insert(context, statement, table, runs[0])
    if verb == "UPDATE" or statement.returning is not None:
        context.stop_clock()
    if verb == "UPDATE" or keys:
        return insert_or_update(context, statement, keys, runs, partial(_collect_rows, context))
    # If rows may be discarded or merged, RETURNING shows the stored rows, not the incoming ones.
    resolves_keys = merge_policy_for(table, verb) not in (None, UNIQUE)
    raw = replace(statement, returning=None) if resolves_keys and statement.returning else statement
    rows, access_paths, returned = _collect_rows(context, table, raw, runs, verb)
    added = add_rows("INSERT", rows)
    if resolves_keys and (verb == "IGNORE" or statement.returning):
        context.note_read(table)  # the result depends on the old rows, so they must not change
        with in_users_words(context, statement.text, runs[0]):
            returned = _returned(context, statement, table, added.pending_rows)
    if returned:
        context.shadow_catalog.name_columns(returned, statement.text, runs[0])
    count = added.pending_rows.rows if verb else added.input_rows
    return (
        StatementResult(returned, access_paths, count)
        if returned
        else row_count(context.engine, count, access_paths)
    )


def _collect_rows(
    context: TransactionContext,
    table: Table,
    statement: Insert,
    runs: Sequence[Params],
    verb: str | None,
    target: WriteTarget | None = None,
) -> tuple[RowWriter, Sequence[AccessPath], Rows | None]:
    """Run the INSERT's query into a row writer, without adding the rows to the table yet.

    Args:
        verb: What to do on a conflict of primary keys, REPLACE or IGNORE.
        target: Supplies the writer for an overwrite. None for an append.

    Returns:
        The writer, the access paths of the query, and the result of RETURNING on the incoming rows.
    """

    def start_writer(names: Sequence[str] | None) -> tuple[RowWriter, Sequence[Column]]:
        targets = columns_to_fill(table, names)
        _check_identities(statement, targets)
        if target:
            return target.start(targets), targets
        return context.row_writer(table, merge_policy_for(table, verb, targets)), targets

    context.transaction.check_writable()
    if (converted := _fast_path_rows(context, table, statement, runs)) is not None:
        rows, _ = start_writer(statement.columns)
        rows.set_rows(converted)
        return rows, (), None
    clock = clock_functions_of(table.columns) | clock_functions_in(statement.returning or "")
    plan = context.prepare_for_write(
        statement.query or "SELECT 1",
        runs[0],
        PrepareOptions(statement.text, clock_functions=clock),
    )
    with plan as prepared, ExitStack() as stack:
        cursor, params, returned = prepared.cursor, runs[0], None
        known_rows = 1 if is_one_row(statement.query or "") else None
        is_staged = statement.has_values and not known_rows
        if is_staged or statement.returning is not None or len(runs) > 1:
            names = statement.columns
            if statement.by_name and (table.primary_key or any(c.identity for c in table.columns)):
                names = (
                    tuple(name for name, _ in cursor.columns(prepared.sql, params) or ()) or None
                )
            scratch = stack.enter_context(cursor.scratch_table())
            rows, _ = start_writer(names)
            count, returned = _stage(prepared, statement, rows.input_table, scratch, runs)
            rows.write(cursor, stored_form(rows.input_table, scratch), rows=count)
        else:
            # Most upserts of a data frame fit in the log, and counting them first spares a file.
            counts = bool(table.primary_key) and not (
                known_rows or prepared.access_paths or prepared.reads_files
            )
            source = with_known_columns(stack, prepared, params, staged=counts)
            names = tuple(name for name, _ in source.columns) if statement.by_name else None
            rows, targets = start_writer(names or statement.columns)
            query = conform(rows.input_table, source.query, source.columns, targets)
            rows.write(cursor, query, source.params, known_rows or source.rows)
    return rows, prepared.access_paths, returned


def _check_identities(statement: Insert, targets: Sequence[Column]) -> None:
    """Refuse a value other than DEFAULT for a column that is GENERATED ALWAYS AS IDENTITY."""
    fixed = {at: each for at, each in enumerate(targets) if each.identity == "ALWAYS"}
    if not (fixed and statement.query):
        return
    reader = TokenReader(statement.query)
    rows = reader.accept("VALUES") and reader.comma_list(
        lambda: reader.bracketed_list(lambda: reader.until(",", ")").upper())
    )
    for at, column in fixed.items():
        if not rows or any(row[at : at + 1] != ("DEFAULT",) for row in rows):
            raise identity_refusal(column)


def _returned(
    context: TransactionContext, statement: Insert, table: Table, batch: PendingRows
) -> Rows | None:
    """Evaluate RETURNING on the rows as they are stored, after primary keys were resolved."""
    if statement.returning is None:
        return None
    clock = clock_functions_in(statement.returning)
    with context.engine.cursor() as cursor, context.query_runner.freeze_time(cursor, clock):
        scanner = Scanner(context.lake, cursor)
        rows = scanner.pending_rows(Projection(table.columns), batch.parts)
        return cursor.materialize(
            f"SELECT {statement.returning}\nFROM ({rows}) AS {identifier(statement.alias)}"
        )


def _fast_path_rows(
    context: TransactionContext, table: Table, statement: Insert, runs: Sequence[Params]
) -> pa.Table | None:
    """Return the rows if each run has few values of their columns' types, with any defaults."""
    is_simple = statement.has_values and statement.returning is None and not statement.by_name
    listed = literal_rows(statement.query or "") if is_simple else None
    if listed is None or len(listed) * len(table.columns) > MAX_VALUES:
        return None
    columns = columns_to_fill(table, statement.columns)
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
    return stored_rows_from_values(table, rows, partial(default_values, context, table))


def _stage(
    prepared: PreparedQuery, statement: Insert, table: Table, scratch: str, runs: Sequence[Params]
) -> tuple[int | None, Rows | None]:
    """Have DuckDB insert into a scratch table like the real one. Return the count and RETURNING.

    VALUES and DEFAULT thus keep the meaning that they have in DuckDB's own INSERT.
    """
    cursor = prepared.cursor
    cursor.run(f"CREATE TEMP TABLE {scratch} ({column_definitions(table.columns)})")
    source = TokenReader(prepared.sql if statement.query else "DEFAULT VALUES")
    # Each of the VALUES is cast by itself only where no WITH stands between it and the table.
    ctes = source.until("VALUES") if statement.has_values and source.sees("WITH") else ""
    sql = f"{ctes}\nINSERT INTO {scratch} {statement.modifiers} {source.rest()}"
    try:
        counts = [cursor.run(sql, params) for params in runs]
    except NotNullError as error:
        raise IntegrityError(f"{NOT_NULL_FAILED}: {table.name}.{error.column}") from None
    count = sum(each[0][0] for each in counts) if all(counts) else None  # PIVOT gives no count
    if statement.returning is None:
        return count, None
    return count, cursor.materialize(
        f"SELECT {statement.returning}\nFROM {scratch} AS {identifier(statement.alias)}"
    )
