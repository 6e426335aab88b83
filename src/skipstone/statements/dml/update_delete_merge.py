"""The handler of UPDATE, DELETE and MERGE INTO.

Each becomes one *query of changes* (`write/dml_query.py`), which is planned like any other query. A
row of it has an action, the id of the row to delete, if any, and the values of the row to add.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.error_translation import without_suggestion
from skipstone.engine.results import Rows
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.deletion_vectors import id_set
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID, ROWID
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.read.query_runner import INTERNAL_QUERY, PreparedQuery
from skipstone.sql.ast_statements import Modify
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.row_expressions import with_generated_values
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import (
    NamedParameters,
    Params,
    values_used_in,
    with_named_parameters,
)
from skipstone.sql.lexer.time_functions import clock_functions_in, clock_functions_of
from skipstone.sql.parser.update_delete_merge import Modification, parse_modification
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.temp_objects import modify_temp_table
from skipstone.statements.dml.direct_changes import find_modified, updated_rows
from skipstone.statements.dml.merge_inputs import MergeInputs, reads_only_columns
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_modification, without_backticks
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.upsert.merge_policy import UNIQUE
from skipstone.write.coercion import stored_form
from skipstone.write.dml_query import (
    ACTION,
    OLD_ROW_ID,
    Target,
    changes_query,
    value_name,
)
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

_MAX_ROWS_IN_MEMORY, _MAX_BYTES_IN_MEMORY = 300_000, 70 << 20  # a full block is within both
# What RETURNING may name besides the table's columns, and the column of the changes that has it.
_RETURNED_TOO = {"MERGE": ("merge_action", ACTION), "DELETE": (ROWID, OLD_ROW_ID)}


def modify(context: TransactionContext, statement: Modify, params: Params) -> StatementResult:
    """Run an UPDATE, DELETE or MERGE. DuckDB itself runs one on a temporary table."""
    if context.namespace.is_temporary(statement.table):
        return modify_temp_table(context, statement.table, statement.text, params)
    context.namespace.table(statement.table).check_changeable()
    context.transaction.check_writable()
    context.stop_clock()
    with in_users_words(context, statement.text, params):
        text, named = with_named_parameters(statement.text, params)
        modification = parse_modification(text)
        inputs = MergeInputs(context, modification, named)
        check_modification(context, text, modification, inputs.first_rows_item, named)
        result = _modify_directly(context, modification, named, statement.text) or _modify(
            context, modification, inputs, named, statement.text
        )
    if result.rows and not result.is_receipt:
        context.shadow_catalog.name_columns(result.rows, statement.text, params)
    return result


@contextmanager
def in_users_words(context: TransactionContext, text: str, params: Params) -> Iterator[None]:
    """Reword errors so that they speak of the user's statement, not of the generated query."""
    try:
        yield
    except ProgrammingError as error:
        context.shadow_catalog.check(without_backticks(text), params)
        raise ProgrammingError(without_suggestion(error, OWN_ROW_ID)) from None


def _modify_directly(
    context: TransactionContext, statement: Modification, params: NamedParameters, text: str
) -> StatementResult | None:
    """Run an UPDATE or a DELETE on the rows that a direct lookup finds, if one does."""
    if statement.verb == "MERGE" or not (old := find_modified(context, statement, params, text)):
        return None
    table, [action], returned = old.table, statement.actions, None
    rows = context.row_writer(table, UNIQUE if _may_write_new_keys(statement, table) else None)
    is_done = not statement.returning and (statement.verb == "DELETE" or not old.matches)
    if not (is_done or statement.returning) and (new := updated_rows(old, action, params)):
        rows.set_rows(new)
    elif not is_done:
        expressions = "\n,".join(filter(None, [*(action.values or ()), statement.returning]))
        if not reads_only_columns(context, expressions, statement.alias):
            return None
        clock = clock_functions_of(table.columns) | clock_functions_in(expressions)
        with context.engine.cursor() as cursor, context.query_runner.freeze_time(cursor, clock):
            scanner = Scanner(context.lake, cursor)
            target = Target.of_query(table, old.sql(scanner), statement.alias)
            query = changes_query(replace(statement, condition="true"), target, None)
            if statement.returning:
                returned = run_changes_query(cursor, query, statement, rows, params, True)[2]
            else:
                _write(cursor, subquery(query), rows, old.count, values_used_in(query, params))
    add_rows(statement.verb, rows, old.ids)
    if returned:
        return StatementResult(returned, old.access_paths, old.count)
    return row_count(context.engine, old.count, old.access_paths)


def _modify(
    context: TransactionContext,
    statement: Modification,
    inputs: MergeInputs,
    params: NamedParameters,
    text: str,
) -> StatementResult:
    """Plan and run the query of changes, and add them to the transaction.

    Args:
        text: The statement as the user wrote it, for the query history.
    """
    target, source, returning = inputs.target, inputs.source, statement.returning or ""
    table = target.table
    rows = context.row_writer(table, UNIQUE if _may_write_new_keys(statement, table) else None)
    query = changes_query(statement, target, source)
    used = values_used_in(query, params)
    calls_macro = bool(scan_names(returning).calls & context.namespace.temp_objects.macros)
    options = INTERNAL_QUERY._replace(
        needs_session_cursor=calls_macro,
        clock_functions=clock_functions_in(returning),
        recorded_as=text,
    )
    plan = context.prepare_for_write(query, used, options)
    with plan as prepared, ExitStack() as stack:
        cursor, query, returned = prepared.cursor, prepared.sql, None
        if prepared.analyzed.unplannable_reason:
            target = stack.enter_context(
                _copied_target(context.lake, context.snapshot, prepared, target)
            )
            query = changes_query(statement, target, source)
        is_small = source is None and _is_small(prepared)
        if statement.verb == "DELETE" and not returning:
            deleted = _deleted_ids(cursor, query, is_small, used)[0]
            count = len(deleted)
        else:
            deleted, count, returned = run_changes_query(
                cursor, query, statement, rows, params, is_small
            )
    add_rows(statement.verb, rows, deleted)
    access_paths = [*inputs.access_paths, *prepared.access_paths]
    return (
        StatementResult(returned, access_paths, count)
        if returned
        else row_count(context.engine, count, access_paths)
    )


def run_changes_query(
    cursor: EngineCursor,
    query: str,
    statement: Modification,
    rows: RowWriter,
    params: NamedParameters,
    is_small: bool,
) -> tuple[BitMap64, int, Rows | None]:
    """Run a query of changes, and give its new rows to the writer `rows`.

    Args:
        is_small: Whether the changes can be held in memory. If not, they go to a table that can
            spill.

    Returns:
        The ids of the rows to delete, the number of changes, and the result of RETURNING.
    """
    with ExitStack() as stack:
        if is_small:
            registered = cursor.register_query(query, values_used_in(query, params))
            changes = registered.name
        else:
            changes = stack.enter_context(cursor.scratch_table())
            cursor.run(f"CREATE TEMP TABLE {changes} AS {query}", values_used_in(query, params))
        deleted, count = _deduplicate(cursor, changes, is_small)
        if count == len(deleted) and not _sets_key(statement, rows.table):
            rows.policy = None  # no row was inserted, so no key is new
        _write(cursor, changes, rows, count)
        return deleted, count, _returned(cursor, changes, statement, rows.table, params)


def _may_write_new_keys(statement: Modification, table: Table) -> bool:
    """Whether the statement may write a new value of the primary key, which must then be unique.

    Unlike an INSERT's rows, these are never merged into an old row, so a primary key that already
    exists is an error.
    """
    inserts = any(each.verb == "INSERT" for each in statement.actions)
    return bool(table.primary_key) and (inserts or _sets_key(statement, table))


def _sets_key(statement: Modification, table: Table) -> bool:
    """Whether some UPDATE action may change a column of the primary key."""
    keys = {fold_case(column.name) for column in table.primary_key_columns}
    return any(
        each.columns is None or keys & set(map(fold_case, each.columns))
        for each in statement.actions
        if each.verb == "UPDATE"
    )


def _deleted_ids(
    cursor: EngineCursor, changes: str, is_small: bool, params: Params = None
) -> tuple[BitMap64, int, int]:
    """Return the row ids that the changes name, how often they do, and the number of inserts.

    `changes` is the SQL of a query of changes.
    """
    ids, mentions, inserts = BitMap64(), 0, 0
    query = f"SELECT {OLD_ROW_ID} FROM ({changes})"
    # A stream takes longer to set up than a few rows take to fetch.
    for batch in (
        cursor.arrow(query, params).to_batches() if is_small else cursor.batches(query, params)
    ):
        column = batch.column(0)
        named = column.drop_null() if column.null_count else column
        ids |= id_set(named.to_numpy())
        mentions, inserts = mentions + len(named), inserts + column.null_count
    return ids, mentions, inserts


def _deduplicate(cursor: EngineCursor, changes: str, is_small: bool) -> tuple[BitMap64, int]:
    """Keep one change for each row, as DuckDB does: a DELETE, or else the first.

    Returns:
        The ids of the rows to delete, and the number of changes that remain.
    """
    deleted, mentions, inserts = _deleted_ids(cursor, f"FROM {changes}", is_small)
    if mentions > len(deleted):
        rank = f"row_number() OVER (PARTITION BY {OLD_ROW_ID} ORDER BY {ACTION} ASC, rowid ASC)"
        later = f"SELECT rowid FROM {changes} WHERE {OLD_ROW_ID} IS NOT NULL QUALIFY {rank} > 1"
        cursor.run(f"DELETE FROM {changes} WHERE rowid IN ({later})")
    return deleted, len(deleted) + inserts


def _is_small(prepared: PreparedQuery) -> bool:
    """Whether the query reads so few rows that its changes fit in memory, which is faster."""
    selections = [
        each for access_path in prepared.access_paths for each in access_path.chosen.selections
    ]
    rows, size = sum(s.rows() for s in selections), sum(s.plain_bytes() for s in selections)
    return rows <= _MAX_ROWS_IN_MEMORY and size <= _MAX_BYTES_IN_MEMORY


def _write(
    cursor: EngineCursor, changes: str, rows: RowWriter, at_most: int, params: Params = None
) -> None:
    """Give the writer the new rows of all the changes that are not a DELETE."""
    names = list(map(value_name, rows.table.columns))
    added = f"{stored_form(rows.table, changes, names)} WHERE {ACTION} <> 'DELETE'"
    if at_most:
        rows.write(cursor, added, params, rows=at_most)


def _returned(
    cursor: EngineCursor,
    changes: str,
    statement: Modification,
    table: Table,
    params: NamedParameters,
) -> Rows | None:
    if statement.returning is None:
        return None
    by_id = with_generated_values(table, {each.id: value_name(each) for each in table.columns})
    values = ", ".join(f"{by_id[each.id]} AS {identifier(each.name)}" for each in table.columns)
    select, alias = f"SELECT {statement.returning}\n", identifier(statement.alias)
    query = f"{select}FROM (SELECT {values} FROM {changes}) AS {alias}"
    name, column = _RETURNED_TOO.get(statement.verb, ("", ""))
    if column and name in scan_names(select).names:
        # As a lateral column, it can be named, but a star does not include it.
        actions = f"(SELECT *, {column} AS {name} FROM {changes})"
        query = f'SELECT "the result".* FROM {actions}, ({select}FROM (SELECT {values}) AS {alias})'
        query += ' AS "the result"'
    return cursor.materialize(query, values_used_in(select, params))


@contextmanager
def _copied_target(
    lake: Lake, snapshot: Snapshot, prepared: PreparedQuery, target: Target
) -> Iterator[Target]:
    """Load the target's rows into a DuckDB table, for a query that cannot be planned.

    Such a query runs as written, over views that stand for the lake's tables. This table replaces
    the target's view. It cannot have a column of row ids, which `SELECT *` would show, so a scratch
    table maps DuckDB's `rowid` to them.
    """
    table, cursor = target.table, prepared.cursor
    if ROWID in table.columns_by_name:
        raise NotSupportedError(
            'A table with a column "rowid" cannot be changed so, since '
            f"{prepared.analyzed.unplannable_reason}."
        )
    table_data = snapshot.table_data(table)
    files = select_blocks(table_data.own_cubes, None, lake.manifest)
    log = lake.memtables.slices(table, table_data.log)
    rows = prepared.scanner.scan(
        Projection(table.columns, (OWN_ROW_ID,)), table_data.deleted, files, log
    )
    name, row_id = full_name(table), identifier(OWN_ROW_ID)
    with cursor.scratch_table() as ids:
        cursor.run(f"DROP VIEW {name}")
        cursor.run(f"CREATE TABLE {name} AS {rows}")
        cursor.run(f"CREATE TEMP TABLE {ids} AS SELECT rowid AS place, {row_id} AS id FROM {name}")
        cursor.run(f"ALTER TABLE {name} DROP COLUMN {row_id}")
        found = f'"the ids".place = {target.qualifier}.rowid'
        yield replace(target, row_id=f'(SELECT id FROM {ids} AS "the ids" WHERE {found})')
    cursor.run(f"DROP TABLE {name}")
    cursor.run(f"CREATE VIEW {name} AS SELECT 1")  # whoever made the view will drop it
