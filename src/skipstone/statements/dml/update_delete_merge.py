"""UPDATE, DELETE and MERGE INTO. Each is a planned query, then dead ids and new rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pyroaring import BitMap64

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.private_api import Params
from skipstone.engine.results import Rows
from skipstone.errors import DataError, IntegrityError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.deletion_vectors import id_set
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.expr.duckdb_ast import OWN_ROW_ID, ROWID
from skipstone.plan.pruning.zone_pruning import select
from skipstone.read.query_runner import OURS, Prepared
from skipstone.sql.ast_statements import Modify
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.lexer.parameters import Named, by_name, used_in
from skipstone.sql.lexer.time_functions import clock_functions_in
from skipstone.sql.parser.update_delete_merge import Modification, parse_modification
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.temp_objects import change_privately
from skipstone.statements.dml.merge_source import MergeInputs
from skipstone.statements.results import StatementResult, row_count
from skipstone.statements.validation import check_modification, in_double_quotes
from skipstone.table.lake import Lake
from skipstone.table.upsert.merge_policy import UNIQUE
from skipstone.write.coercion import stored_form
from skipstone.write.dml_query import ACTION, MERGE_ERROR, ROW, Target, changes_query, value_name
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

_HELD_ROWS = 300_000
_OWN_NAME_AS_HINT = re.compile(rf"\nCandidate bindings:.*{OWN_ROW_ID}.*")


def modify(context: TransactionContext, statement: Modify, params: Params) -> StatementResult:
    if context.namespace.is_temporary(statement.table):
        return change_privately(context, statement.table, statement.text, params)
    context.namespace.table(statement.table).check_changeable()
    context.transaction.check_writable()
    context.stop_clock()
    with in_users_words(context, statement.text, params):
        text, named = by_name(statement.text, params)
        modification = parse_modification(text)
        sides = MergeInputs(context, modification, named)
        check_modification(context, text, modification, sides.sample, named)
        outcome = _modify(context, modification, sides, named, statement.text)
    if outcome.rows and not outcome.is_receipt:
        context.mirrored.name_columns(outcome.rows, statement.text, params)
    return outcome


@contextmanager
def in_users_words(context: TransactionContext, text: str, params: Params) -> Iterator[None]:
    """Errors are to speak of the statement, and not of the query that was made of it."""
    try:
        yield
    except ProgrammingError as error:
        context.mirrored.check(in_double_quotes(text), params)
        raise ProgrammingError(_OWN_NAME_AS_HINT.sub("", str(error))) from None
    except DataError as error:
        _, failed, message = str(error).partition(MERGE_ERROR)
        if failed:
            raise IntegrityError(f"Constraint Error: {failed}{message}") from None
        raise


def _modify(
    context: TransactionContext,
    statement: Modification,
    sides: MergeInputs,
    params: Named,
    text: str,
) -> StatementResult:
    target, source, returning = sides.target, sides.source, statement.returning or ""
    table = target.table
    rows = context.new_rows(table, UNIQUE if _may_make_keys(statement, table) else None)
    query = changes_query(statement, target, source)
    used = used_in(query, params)
    calls_macro = bool(words_in(returning).calls & context.namespace.private.macros)
    purpose = OURS._replace(
        private=calls_macro, clock=clock_functions_in(returning), stands_for=text
    )
    plan = context.prepare(query, used, purpose)
    with plan as prepared, ExitStack() as stack:
        cursor, query, returned = prepared.cursor, prepared.sql, None
        if prepared.shape.unclear:
            target = stack.enter_context(_copied(context.lake, context.snapshot, prepared, target))
            query = changes_query(statement, target, source)
        is_small = source is None and _is_small(prepared)
        if statement.verb == "DELETE" and not returning:
            deleted = _ids(cursor, query, is_small, used)[0]
            count = len(deleted)
        else:
            deleted, count, returned = take_changes(
                cursor, query, statement, rows, params, is_small
            )
    add_rows(statement.verb, rows, deleted)
    access_paths = [*sides.access_paths, *prepared.access_paths]
    return (
        StatementResult(returned, access_paths, count)
        if returned
        else row_count(context.engine, count, access_paths)
    )


def take_changes(
    cursor: EngineCursor,
    query: str,
    statement: Modification,
    rows: RowWriter,
    params: Named,
    is_small: bool,
) -> tuple[BitMap64, int, Rows | None]:
    """Run a query of changes, and write its new rows. Gives the dead ids, a count and RETURNING."""
    with ExitStack() as stack:
        if is_small:
            held = cursor.keep(query, used_in(query, params))
            changes = held.name
        else:
            changes = stack.enter_context(cursor.scratch_table())
            cursor.run(f"CREATE TEMP TABLE {changes} AS {query}", used_in(query, params))
        deleted, count = _deduplicate(cursor, changes, is_small)
        _write(cursor, changes, rows, count)
        return deleted, count, _returned(cursor, changes, statement, rows.table, params)


def _may_make_keys(statement: Modification, table: Table) -> bool:
    """Its rows are finished, and pass no merge engine: a key that exists is an error."""
    keys = {fold_case(column.name) for column in table.key_columns}
    return bool(keys) and any(
        each.verb == "INSERT" or each.columns is None or keys & set(map(fold_case, each.columns))
        for each in statement.actions
    )


def _ids(
    cursor: EngineCursor, changes: str, is_small: bool, params: Params = None
) -> tuple[BitMap64, int, int]:
    """The ids that die, how often they are named, and the number of changes that name none."""
    ids, mentions, inserts = BitMap64(), 0, 0
    query = f"SELECT {ROW} FROM ({changes})"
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
    """Of several changes to one row only one stays, as in DuckDB: a DELETE, or the first."""
    deleted, mentions, inserts = _ids(cursor, f"FROM {changes}", is_small)
    if mentions > len(deleted):
        place = f"row_number() OVER (PARTITION BY {ROW} ORDER BY {ACTION} ASC, rowid ASC)"
        later = f"SELECT rowid FROM {changes} WHERE {ROW} IS NOT NULL QUALIFY {place} > 1"
        cursor.run(f"DELETE FROM {changes} WHERE rowid IN ({later})")
    return deleted, len(deleted) + inserts


def _is_small(prepared: Prepared) -> bool:
    """Then its changes can be held in memory, which is quicker than a table that can spill."""
    selections = (
        each for access_path in prepared.access_paths for each in access_path.chosen.selections
    )
    return sum(each.rows() for each in selections) <= _HELD_ROWS


def _write(cursor: EngineCursor, changes: str, rows: RowWriter, at_most: int) -> None:
    names = list(map(value_name, rows.table.columns))
    born = f"{stored_form(rows.table, changes, names)} WHERE {ACTION} <> 'DELETE'"
    if at_most:
        rows.write(cursor, born, rows=at_most)


def _returned(
    cursor: EngineCursor, changes: str, statement: Modification, table: Table, params: Named
) -> Rows | None:
    if statement.returning is None:
        return None
    values = ", ".join(f"{value_name(each)} AS {identifier(each.name)}" for each in table.columns)
    select, alias = f"SELECT {statement.returning}\n", identifier(statement.alias)
    query = f"{select}FROM (SELECT {values} FROM {changes}) AS {alias}"
    if statement.verb == "MERGE" and "merge_action" in words_in(select).names:
        # From outside, the action is there by name but not in a star.
        actions = f"(SELECT *, {ACTION} AS merge_action FROM {changes})"
        query = f'SELECT "the result".* FROM {actions}, ({select}FROM (SELECT {values}) AS {alias})'
        query += ' AS "the result"'
    return cursor.hold(query, used_in(select, params))


@contextmanager
def _copied(lake: Lake, snapshot: Snapshot, prepared: Prepared, target: Target) -> Iterator[Target]:
    """For a statement that runs as written: in the place of the table's view, a real table.

    Its own rowid then leads to the ids, and no star takes them in.
    """
    table, cursor = target.table, prepared.cursor
    if ROWID in table.columns_by_name:
        raise NotSupportedError(
            f'A table with a column "rowid" cannot be changed so, since {prepared.shape.unclear}.'
        )
    table_data = snapshot.table_data(table)
    files, log = (
        select(table_data.own, None, lake.manifest),
        lake.memtables.slices(table, table_data.log),
    )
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
    cursor.run(f"CREATE VIEW {name} AS SELECT 1")  # for the mirror to drop
