"""CREATE TABLE."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from skipstone.engine.cursor import Columns
from skipstone.engine.private_api import Params
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.read.query_runner import Prepared
from skipstone.sql.ast_statements import CreateTable
from skipstone.sql.parser.create_table import copied_name
from skipstone.sql.quoting import subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation, occupant
from skipstone.statements.ddl.replace_options import (
    asks_for_merging,
    merges_alike,
    rearranged,
    rearranges,
    warn_of_losses,
    without_unfit_defaults,
)
from skipstone.statements.ddl.replace_table import renewed, start_generation
from skipstone.statements.ddl.table_definition import declared_columns, define_table
from skipstone.statements.ddl.table_properties import check_properties
from skipstone.statements.results import StatementResult, row_count
from skipstone.table.schema_change import new_columns
from skipstone.table.upsert.key_resolution import with_hidden_column
from skipstone.table.upsert.merge_policy import UNIQUE, rule_for
from skipstone.write.coercion import conform
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows


def create_table(
    context: TransactionContext, statement: CreateTable, params: Params
) -> StatementResult:
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    check_properties(statement.arrangement.properties)
    flags = statement.or_replace, statement.if_not_exists
    found = occupant(context.snapshot, schema, name, "table", *flags)
    if found and statement.if_not_exists:
        return StatementResult()
    old = found if isinstance(found, Table) else None

    def define(columns: Sequence[Column]) -> Table:
        return context.owning(define_table(schema, name, columns, statement.arrangement, old))

    if statement.query is None:
        _create(context, old, define(declared_columns(context.engine, statement.columns or "")))
        return StatementResult()

    with context.prepare(statement.query, params) as prepared, ExitStack() as stack:
        source, given, params, _ = known = with_known_columns(stack, prepared, params)
        if len(statement.aliases) > len(given):
            raise ProgrammingError("The table has more column names than the query has columns.")
        names = [*statement.aliases, *(name for name, _ in given[len(statement.aliases) :])]
        columns = new_columns([(n, t) for n, (_, t) in zip(names, given, strict=True)])
        own = old if old and any(use.table.id == old.id for use in prepared.shape.uses) else None
        if own and rearranges(statement.arrangement):
            rows, source = _rearrange(context, own, statement, columns, prepared, known)
        else:
            table = define(columns)
            rows = context.new_rows(table, rule_for(table), may_log=False)
            source = conform(rows.intake, source, given, table.columns)
        if statement.with_data:
            rows.write(prepared.cursor, source, params)
    count = _create(context, old, rows.table, rows)
    if own:
        warn_of_losses(own, rows.table, statement.arrangement)
    return row_count(context.engine, count, prepared.access_paths)


def _rearrange(
    context: TransactionContext,
    old: Table,
    statement: CreateTable,
    columns: Sequence[Column],
    prepared: Prepared,
    known: TypedQuery,
) -> tuple[RowWriter, str]:
    """Where the rows of the rearranged table are to go, and the query of their stored columns."""
    stated, copied = statement.arrangement, copied_name(statement.query or "")
    is_copy = False
    if copied and not (statement.aliases or old.external or context.namespace.is_temporary(copied)):
        is_copy = context.namespace.find(copied) == old
    table = rearranged(
        old, statement.name[-1], renewed(old).columns if is_copy else columns, stated
    )
    # A copy has nothing that the old owner could not read. Another query may have.
    table = replace(table, creator_id=old.creator_id) if is_copy else context.owning(table)
    if not is_copy:
        table = without_unfit_defaults(context.engine, old, table)
    rule = rule_for(table) if asks_for_merging(stated) or not table.key else UNIQUE
    rows = context.new_rows(table, rule, may_log=False)
    source = conform(rows.intake, known.query, known.columns, table.columns)
    if is_copy and merges_alike(old, table):
        table_data = context.snapshot.table_data(old)
        source = with_hidden_column(context.lake, prepared.scanner, old, table_data, source)
    return rows, source


def _create(
    context: TransactionContext, old: Table | None, table: Table, rows: RowWriter | None = None
) -> int:
    if old is not None:
        return start_generation(context, "REPLACE TABLE", old, table, rows, inherits=True)
    context.transaction.apply(lambda snapshot: creation(snapshot, "CREATE TABLE", table))
    return add_rows("CREATE TABLE", rows).given if rows else 0


class TypedQuery(NamedTuple):
    """A query with its columns and parameters, and its number of rows if they were counted."""

    query: str
    columns: Columns
    params: Params
    rows: int | None = None


def with_known_columns(
    stack: ExitStack, prepared: Prepared, params: Params, staged: bool = False
) -> TypedQuery:
    """A PIVOT, or a pipe, has to be read first. With `staged`, any query is."""
    cursor, source = prepared.cursor, f"SELECT * FROM {subquery(prepared.sql)}"
    is_read = staged or prepared.reads_pipe
    if not is_read and (columns := cursor.columns(source, params)) is not None:
        return TypedQuery(source, columns, params)
    scratch = stack.enter_context(cursor.scratch_table())
    counts = cursor.run(f"CREATE TEMP TABLE {scratch} AS {prepared.sql}", params)
    columns = cursor.columns(f"FROM {scratch}") or []
    return TypedQuery(f"FROM {scratch}", columns, None, counts[0][0] if counts else None)
