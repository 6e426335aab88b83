"""Writes rows that come from outside SQL: data frames, dicts, Arrow streams and files.

This serves `Connection.write` and Hive's LOAD DATA, and `copy_from` builds on it. Unlike in INSERT,
no cast may lose anything: either every value is stored unchanged, or the write fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain

import pyarrow as pa

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import DataError, ProgrammingError
from skipstone.interop.frames.dataframes import dtype_metadata_of, frame_query, is_a_frame, readable
from skipstone.interop.frames.dicts import check_rows, in_one_case, is_missing
from skipstone.interop.load.formats.hive_text import hive_rows
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import LoadData
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.time_functions import clock_functions_of
from skipstone.sql.quoting import identifiers
from skipstone.statements.auth.permissions import Permissions
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation_change
from skipstone.statements.ddl.table_definition import define_table
from skipstone.statements.dml.add_columns import new_column_types, widen
from skipstone.statements.dml.write_modes import (
    OVERWRITE,
    OVERWRITE_PARTITIONS,
    UPSERT,
    PartitionedTarget,
    WriteTarget,
)
from skipstone.statements.results import StatementResult, row_count
from skipstone.table.schema_change import new_columns
from skipstone.table.upsert.merge_policy import OMITTED, with_omitted_column
from skipstone.write.coercion import columns_to_fill, conform
from skipstone.write.fast_path import MAX_VALUES, stored_rows_from_arrow, stored_rows_from_values
from skipstone.write.row_writer import max_entry_rows

_OPERATION_BY_MODE = {
    "append": "WRITE",
    "upsert": UPSERT,
    "overwrite": OVERWRITE,
    "overwrite_partitions": OVERWRITE_PARTITIONS,
}

RowSource = Callable[
    [EngineCursor, Sequence[Column] | None], AbstractContextManager[tuple[str, bool]]
]
"""Yields an SQL query of the rows, and whether its columns are matched by name, not by position.

It is given the columns to fill, or None if the table has yet to be created.
"""


def load_data(context: TransactionContext, statement: LoadData, params: Params) -> StatementResult:
    """Run Hive's LOAD DATA."""
    table = context.namespace.table(statement.table)
    partitioned = PartitionedTarget.from_spec(context, "LOAD", table, statement.destination)
    if partitioned is None:
        return row_count(context.engine, 0)

    @contextmanager
    def source(cursor: EngineCursor, _: object) -> Iterator[tuple[str, bool]]:
        query, by_name = hive_rows(cursor, statement.path, table.text_format, partitioned.given)
        fixed = {fold_case(column.name) for column in partitioned.fixed}
        names = [name for name, _ in cursor.columns(query) or ()]
        own = identifiers(name for name in names if not (by_name and fold_case(name) in fixed))
        yield partitioned.with_fixed_columns(f"SELECT {own} FROM ({query})"), by_name

    return write_source(partitioned.target, [*partitioned.given, *partitioned.fixed], source)


def check_mode(mode: str) -> None:
    if mode not in _OPERATION_BY_MODE:
        modes = ", ".join(f'"{each}"' for each in _OPERATION_BY_MODE)
        raise ProgrammingError(f'Unknown mode "{mode}". The modes are {modes}.')


def write_data(
    context: TransactionContext, name: Name, data: object, mode: str, add_columns: bool = False
) -> StatementResult:
    """Write a frame, a list of dicts or a stream to a table, which is created if it is missing.

    Args:
        mode: One that `check_mode` accepts.
        add_columns: Whether an existing table gains the columns that only the data has.
    """
    if context.privileges:  # a remote user; nothing limits the lake's local owner
        Permissions(context, context.privileges).check_write(name, mode)
    operation, namespace = _OPERATION_BY_MODE[mode], context.namespace
    table = None if namespace.is_temporary(name) else namespace.find(name)
    if operation in (UPSERT, OVERWRITE_PARTITIONS):
        _check_table_suits_mode(mode, name, table if table is None else namespace.table(name))
    rows = len(data) if isinstance(data, Sized) else None
    if rows is None:
        context.note_side_effect()  # a stream can be read only once
    if type(table) is Table:
        if add_columns:
            data = data if rows is not None or is_a_frame(data) else readable(data)
            table = widen(context, table, _columns_of(context.engine, data, table))
        target = WriteTarget(context, operation, table)
        if isinstance(data, list | tuple):
            return _write_dicts(target, data)
        is_few = isinstance(data, pa.Table) and 0 < data.num_rows <= max_entry_rows(table)
        if (
            is_few
            and operation != OVERWRITE
            and (converted := stored_rows_from_arrow(table, data)) is not None
        ):
            return _write_converted(target, None, converted)
    return write_or_create(
        context, operation, name, _source_of(data), rows, None if table else dtype_metadata_of(data)
    )


def _columns_of(engine: Engine, data: object, table: Table) -> Columns:
    """Return the data's own columns. No row of a stream is read."""
    if isinstance(data, list | tuple):
        check_rows(data)
        if not any(data := in_one_case(data)):
            return []
    columns = [replace(column, default=None) for column in table.columns]
    with engine.cursor() as cursor, frame_query(cursor, data, columns) as query:
        return cursor.columns(query) or []


def _check_table_suits_mode(mode: str, name: Name, table: Table | None) -> None:
    """Refuse an upsert without a primary key, or an overwrite of partitions without any."""
    need = "a PRIMARY KEY" if mode == "upsert" else "PARTITIONED BY"
    if table is None or not (table.primary_key if mode == "upsert" else table.partition_by):
        raise ProgrammingError(
            f'The mode "{mode}" needs a table that was created with {need}, which '
            f'"{".".join(name)}" is not.'
        )


def _write_dicts(target: WriteTarget, rows: Sequence[Mapping[str, object]]) -> StatementResult:
    """Write dicts to an existing table.

    In some writes to a table with a primary key, a column that a dict omits keeps its old value. If
    the dicts differ in their columns, each row then lists those that it omits, in an extra column.
    """
    table = target.table
    check_rows(rows)
    rows = in_one_case(rows)
    names = {name: table.column(name) for name in dict.fromkeys(chain.from_iterable(rows))}
    if table.primary_key and any(len(row) < len(names) for row in rows):
        optional = [c for name, c in names.items() if any(name not in row for row in rows)]
        rule = (target := replace(target, optional=optional)).merge_policy(None)
        if rule and rule.optional_ids:
            rows = [
                {**row, OMITTED.name: [c.id for name, c in names.items() if name not in row]}
                for row in rows
            ]
            columns = with_omitted_column(table).writable_columns
            return write_source(target, columns, _source_of(rows), len(rows))
    if len(rows) * len(table.columns) <= MAX_VALUES and all(rows) and target.operation != OVERWRITE:
        by_id = [
            {names[n].id: None if is_missing(v) else v for n, v in row.items()} for row in rows
        ]
        if (converted := stored_rows_from_values(table, by_id)) is not None:
            return _write_converted(target, list(names.values()), converted)
    return write_source(target, table.writable_columns, _source_of(rows), len(rows))


def _write_converted(
    target: WriteTarget, given: Sequence[Column] | None, rows: pa.Table
) -> StatementResult:
    """Write rows that are already encoded as the lake stores them, without DuckDB."""
    writer = target.start(given)
    writer.set_rows(rows)
    return target.report(writer)


def _source_of(data: object) -> RowSource:
    @contextmanager
    def source(
        cursor: EngineCursor, columns: Sequence[Column] | None
    ) -> Iterator[tuple[str, bool]]:
        with frame_query(cursor, data, columns or ()) as query:
            if columns is None:
                _check_any_typed(cursor.columns(query) or [])
            yield query, True

    return source


def _check_any_typed(columns: Columns) -> None:
    if columns and all(type_.id == "null" for _, type_ in columns):
        raise DataError(
            f'Column "{columns[0][0]}" has no value to tell its type by. Create the table first.'
        )


def write_or_create(
    context: TransactionContext,
    operation: str,
    name: Name,
    source: RowSource,
    rows: int | None = None,
    dtype_metadata: Mapping[str, str] | None = None,
) -> StatementResult:
    """Write the source's rows to the named table, or create the table from them.

    Args:
        operation: As in `WriteTarget`.
        rows: The number of rows, if it is known.
        dtype_metadata: Recorded with the columns of a new table, by their names.
    """
    namespace = context.namespace
    if namespace.is_temporary(name) or namespace.find(name):
        table = namespace.table(name)
        return write_source(
            WriteTarget(context, operation, table), table.writable_columns, source, rows
        )
    context.transaction.check_writable()
    with context.engine.cursor() as cursor, source(cursor, None) as (query, _):
        given = cursor.columns(f"SELECT * FROM ({query})") or []
        guessed = new_column_types(cursor, given)
        columns = [
            replace(c, dtype_metadata=(dtype_metadata or {}).get(c.name))
            for c in new_columns(guessed)
        ]
        table = context.with_creator(
            define_table(namespace.schema_for_new(name), name[-1], columns)
        )
        writer = context.row_writer(table, None, may_log=False)
        writer.write(cursor, conform(table, query, given, table.columns))
    batch = writer.finish()

    def pending_op(snapshot: Snapshot) -> Change:
        """Create the table, or append to an equal one that another writer has just created."""
        other = snapshot.definitions.relations.get((fold_case(table.schema), fold_case(table.name)))
        if isinstance(other, Table) and other.columns == table.columns and may_append_to(other):
            return Change(operation, batch.appended_to(other, snapshot))
        return creation_change(snapshot, operation, table, batch.appended_to(table, snapshot))

    def may_append_to(other: Table) -> bool:
        has_no_options = not (
            other.cluster_by or other.properties or other.primary_key or other.partition_by
        )
        # None is the lake's local owner, who may write to any table.
        is_own = context.privileges is None or context.privileges.owns(other)
        return has_no_options and is_own and context.is_autocommit and operation != OVERWRITE

    context.transaction.apply(pending_op)
    return row_count(context.engine, batch.rows)


def write_source(
    target: WriteTarget, columns: Sequence[Column], source: RowSource, rows: int | None = None
) -> StatementResult:
    """Write the source's rows to an existing table. `columns` are those that it may fill."""
    context, table = target.context, target.table
    context.transaction.check_writable()
    with (
        context.engine.cursor() as cursor,
        context.query_runner.freeze_time(cursor, clock_functions_of(table.columns)),
        source(cursor, columns) as (query, by_name),
    ):
        given = cursor.columns(query) or []
        raw = with_omitted_column(table) if OMITTED in columns else table
        targets = columns_to_fill(raw, [name for name, _ in given]) if by_name else columns
        listed = {column.id for column in columns}
        if stray := [each.name for each in targets if each.id not in listed]:
            raise ProgrammingError(f'The file has the column "{stray[0]}", which is not listed.')
        writer = target.start(targets)
        writer.write(
            cursor, conform(writer.input_table, query, given, targets, lossless=True), rows=rows
        )
    return target.report(writer)
