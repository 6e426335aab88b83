"""The handler of CREATE [OR REPLACE] TABLE, with a list of columns or AS a query.

A table that is replaced keeps its id, and so its history and its grants. The module also has
`with_known_columns`, by which INSERT too learns the columns of a query.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import Columns
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.read.query_runner import PreparedQuery
from skipstone.sql.ast_statements import CreateTable, CreateTableLike
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.create_table import copied_name
from skipstone.sql.quoting import subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.column_definitions import (
    add_sequences,
    declared_columns,
    with_computed_values,
)
from skipstone.statements.ddl.common import check_name_available, creation_change
from skipstone.statements.ddl.constraints import (
    index_unique_constraints,
    with_constraints,
    without_foreign_keys,
)
from skipstone.statements.ddl.replace_options import (
    asks_for_merging,
    merges_alike,
    rearranged,
    rearranges,
    warn_of_losses,
    without_unfit_defaults,
)
from skipstone.statements.ddl.replace_table import for_new_generation, start_generation
from skipstone.statements.ddl.table_definition import define_table
from skipstone.statements.ddl.table_properties import check_properties
from skipstone.statements.results import StatementResult, row_count
from skipstone.table.schema_change import new_columns
from skipstone.table.upsert.key_resolution import with_hidden_column
from skipstone.table.upsert.merge_policy import UNIQUE, merge_policy_for
from skipstone.write.coercion import conform
from skipstone.write.row_writer import RowWriter
from skipstone.write.upsert import add_rows

_REPLACE = "REPLACE TABLE"


def create_table(
    context: TransactionContext, statement: CreateTable, params: Params, operation: str = _REPLACE
) -> StatementResult:
    """Create or replace a table. With AS, write the query's rows in the same transaction.

    Args:
        operation: The name of a replacement in the history.
    """
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    check_properties(statement.options.properties)
    flags = statement.or_replace, statement.if_not_exists
    found = check_name_available(context.snapshot, schema, name, "table", *flags)
    if found and statement.if_not_exists:
        return StatementResult()
    old, constraints = found if isinstance(found, Table) else None, statement.options.constraints

    def define(columns: Sequence[Column]) -> Table:
        return context.with_creator(define_table(schema, name, columns, statement.options, old))

    if statement.query is None:
        table = define(declared_columns(context, statement.columns))
        table, sequences = with_computed_values(context, table, statement.columns)
        _create(context, old, with_constraints(context, table, constraints))
        add_sequences(context, sequences)
        return StatementResult()

    with context.prepare_for_write(statement.query, params) as prepared, ExitStack() as stack:
        source, given, params, _ = typed = with_known_columns(stack, prepared, params)
        if len(statement.aliases) > len(given):
            raise ProgrammingError("The table has more column names than the query has columns.")
        names = [*statement.aliases, *(name for name, _ in given[len(statement.aliases) :])]
        columns = new_columns([(n, t) for n, (_, t) in zip(names, given, strict=True)])
        read_table = (
            old
            if old and any(use.table.id == old.id for use in prepared.analyzed.requests)
            else None
        )
        is_rearranged = read_table is not None and rearranges(statement.options)
        if read_table and is_rearranged:
            rows, source = _rearrange(context, read_table, statement, columns, prepared, typed)
        else:
            table = with_constraints(context, define(columns), constraints)
            rows = context.row_writer(table, merge_policy_for(table), may_log=False)
            source = conform(rows.input_table, source, given, table.columns)
        if statement.with_data:
            rows.write(prepared.cursor, source, params)
    count = _create(context, old, rows.table, rows, is_rearranged, operation)
    if read_table:
        warn_of_losses(read_table, rows.table, statement.options)
    return row_count(context.engine, count, prepared.access_paths)


def create_table_like(
    context: TransactionContext, statement: CreateTableLike, params: Params
) -> StatementResult:
    """Create an empty table with another's definition, less its indexes and its foreign keys."""
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    if statement.or_replace:
        raise NotSupportedError("CREATE TABLE ... LIKE takes no OR REPLACE.")
    if not check_name_available(
        context.snapshot, schema, name, "table", False, statement.if_not_exists
    ):
        table = without_foreign_keys(for_new_generation(context.namespace.table(statement.source)))
        table = replace(table, id=new_id(), schema=schema, name=name, external=None)
        _create(context, None, context.with_creator(table))
    return StatementResult()


def _rearrange(
    context: TransactionContext,
    old: Table,
    statement: CreateTable,
    columns: Sequence[Column],
    prepared: PreparedQuery,
    typed: TypedQuery,
) -> tuple[RowWriter, str]:
    """Return the row writer, and the query that feeds it, for a table that is rearranged.

    That is, it is made from its own rows with another primary key, partitioning or order: see
    `replace_options`. If the query is just `FROM t`, the table also keeps its creator and its
    columns' definitions.
    """
    stated, copied = statement.options, copied_name(statement.query or "")
    is_same_rows = False
    if copied and not (statement.aliases or old.external or context.namespace.is_temporary(copied)):
        is_same_rows = context.namespace.find(copied) == old
    table = rearranged(
        old,
        statement.name[-1],
        for_new_generation(old).columns if is_same_rows else columns,
        stated,
    )
    # Only with the same rows is it certain that the old creator may read all that the table has.
    table = (
        replace(table, creator_id=old.creator_id) if is_same_rows else context.with_creator(table)
    )
    if not is_same_rows:
        table = without_unfit_defaults(context.engine, old, table)
    table = with_constraints(context, table, stated.constraints)
    policy = (
        merge_policy_for(table) if asks_for_merging(stated) or not table.primary_key else UNIQUE
    )
    rows = context.row_writer(table, policy, may_log=False)
    source = conform(rows.input_table, typed.query, typed.columns, table.columns)
    if is_same_rows and merges_alike(old, table):
        table_data = context.snapshot.table_data(old)
        source = with_hidden_column(context.lake, prepared.scanner, old, table_data, source)
    return rows, source


def _create(
    context: TransactionContext,
    old: Table | None,
    table: Table,
    rows: RowWriter | None = None,
    is_rearranged: bool = False,
    operation: str = _REPLACE,
) -> int:
    """Add the table and its rows to the transaction, and return the number of rows."""
    if old is not None:
        return start_generation(
            context,
            operation,
            old,
            table,
            rows,
            inherits=operation == _REPLACE,
            stays_unique=is_rearranged,
        )
    context.transaction.apply(lambda snapshot: creation_change(snapshot, "CREATE TABLE", table))
    index_unique_constraints(context, table, "CREATE TABLE")
    return add_rows("CREATE TABLE", rows).input_rows if rows else 0


class TypedQuery(NamedTuple):
    """A query with its columns and parameters, and its number of rows if they were counted."""

    query: str
    columns: Columns
    params: Params
    rows: int | None = None


def with_known_columns(
    stack: ExitStack, prepared: PreparedQuery, params: Params, staged: bool = False
) -> TypedQuery:
    """Return the query with its columns, running it into a scratch table if it must.

    The columns of a PIVOT, or of a query that reads a pipe, are known only once it has run.

    Args:
        stack: Keeps the scratch table.
        staged: Whether to use a scratch table whatever the query is, which also counts its rows.
    """
    cursor, source = prepared.cursor, f"SELECT * FROM {subquery(prepared.sql)}"
    is_read = staged or prepared.reads_pipe
    if not is_read and (columns := cursor.columns(source, params)) is not None:
        return TypedQuery(source, columns, params)
    scratch = stack.enter_context(cursor.scratch_table())
    counts = cursor.run(f"CREATE TEMP TABLE {scratch} AS {prepared.sql}", params)
    columns = cursor.columns(f"FROM {scratch}") or []
    return TypedQuery(f"FROM {scratch}", columns, None, counts[0][0] if counts else None)
