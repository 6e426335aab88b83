"""Rows from outside SQL, such as a data frame's. A value is stored unchanged, or nothing is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain

import pyarrow as pa

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params
from skipstone.errors import DataError, ProgrammingError
from skipstone.interop.frames.dataframes import forms, is_a_frame, readable, reading
from skipstone.interop.frames.dicts import check_rows, in_one_spelling, is_missing
from skipstone.interop.load.formats.hive_text import hive_rows
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import LoadData
from skipstone.sql.lexer.time_functions import clock_functions_of
from skipstone.sql.quoting import identifiers
from skipstone.statements.auth.permissions import Permissions
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import creation
from skipstone.statements.ddl.table_definition import define_table
from skipstone.statements.dml.add_columns import guessed_types, widen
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
from skipstone.write.coercion import columns_named, conform
from skipstone.write.fast_path import MAX_VALUES, plain_frame, plain_rows
from skipstone.write.row_writer import few_rows

_MODES = {
    "append": "WRITE",
    "upsert": UPSERT,
    "overwrite": OVERWRITE,
    "overwrite_partitions": OVERWRITE_PARTITIONS,
}

RowSource = Callable[
    [EngineCursor, Sequence[Column] | None], AbstractContextManager[tuple[str, bool]]
]
"""Given the columns to fill, if there is a table: a query, and whether it matches them by name."""


def load_data(context: TransactionContext, statement: LoadData, params: Params) -> StatementResult:
    table = context.namespace.table(statement.table)
    placement = PartitionedTarget.of(context, "LOAD", table, statement.destination)
    if placement is None:
        return row_count(context.engine, 0)

    @contextmanager
    def source(cursor: EngineCursor, _: object) -> Iterator[tuple[str, bool]]:
        query, by_name = hive_rows(cursor, statement.path, table.text_format, placement.given)
        fixed = {fold_case(column.name) for column in placement.fixed}
        names = [name for name, _ in cursor.columns(query) or ()]
        own = identifiers(name for name in names if not (by_name and fold_case(name) in fixed))
        yield placement.completed(f"SELECT {own} FROM ({query})"), by_name

    return add_rows_of(placement.intake, [*placement.given, *placement.fixed], source)


def check_mode(mode: str) -> None:
    if mode not in _MODES:
        modes = ", ".join(f'"{each}"' for each in _MODES)
        raise ProgrammingError(f'Unknown mode "{mode}". The modes are {modes}.')


def write_data(
    context: TransactionContext, name: Name, data: object, mode: str, add_columns: bool = False
) -> StatementResult:
    if context.privileges:
        Permissions(context, context.privileges).check_write(name, mode)
    operation, namespace = _MODES[mode], context.namespace
    table = None if namespace.is_temporary(name) else namespace.find(name)
    if operation in (UPSERT, OVERWRITE_PARTITIONS):
        _check_mode(mode, name, table if table is None else namespace.table(name))
    rows = len(data) if isinstance(data, Sized) else None
    if rows is None:
        context.note_side_effect()  # a stream can be read only once
    if type(table) is Table:
        if add_columns:
            data = data if rows is not None or is_a_frame(data) else readable(data)
            table = widen(context, table, _columns_of(context.engine, data, table))
        intake = WriteTarget(context, operation, table)
        if isinstance(data, list | tuple):
            return _write_dicts(intake, data)
        is_few = isinstance(data, pa.Table) and 0 < data.num_rows <= few_rows(table)
        if is_few and operation != OVERWRITE and (plain := plain_frame(table, data)) is not None:
            return _write_plain(intake, None, plain)
    return store(context, operation, name, _source_of(data), rows, None if table else forms(data))


def _columns_of(engine: Engine, data: object, table: Table) -> Columns:
    """Return the data's own columns. No row of a stream is read."""
    if isinstance(data, list | tuple):
        check_rows(data)
        if not any(data := in_one_spelling(data)):
            return []
    columns = [replace(column, default=None) for column in table.columns]
    with engine.cursor() as cursor, reading(cursor, data, columns) as query:
        return cursor.columns(query) or []


def _check_mode(mode: str, name: Name, table: Table | None) -> None:
    need = "a PRIMARY KEY" if mode == "upsert" else "PARTITIONED BY"
    if table is None or not (table.key if mode == "upsert" else table.partition_by):
        raise ProgrammingError(
            f'The mode "{mode}" needs a table that was created with {need}, which '
            f'"{".".join(name)}" is not.'
        )


def _write_dicts(intake: WriteTarget, rows: Sequence[Mapping[str, object]]) -> StatementResult:
    """Where an omitted column keeps its value, each row is to say which columns it omits."""
    table = intake.table
    check_rows(rows)
    rows = in_one_spelling(rows)
    names = {name: table.column(name) for name in dict.fromkeys(chain.from_iterable(rows))}
    if table.key and any(len(row) < len(names) for row in rows):
        optional = [c for name, c in names.items() if any(name not in row for row in rows)]
        rule = (intake := replace(intake, optional=optional)).rule(None)
        if rule and rule.optional_ids:
            rows = [
                {**row, OMITTED.name: [c.id for name, c in names.items() if name not in row]}
                for row in rows
            ]
            columns = with_omitted_column(table).columns
            return add_rows_of(intake, columns, _source_of(rows), len(rows))
    if len(rows) * len(table.columns) <= MAX_VALUES and all(rows) and intake.operation != OVERWRITE:
        by_id = [
            {names[n].id: None if is_missing(v) else v for n, v in row.items()} for row in rows
        ]
        if (plain := plain_rows(table, by_id)) is not None:
            return _write_plain(intake, list(names.values()), plain)
    return add_rows_of(intake, table.columns, _source_of(rows), len(rows))


def _write_plain(
    intake: WriteTarget, given: Sequence[Column] | None, rows: pa.Table
) -> StatementResult:
    held = intake.start(given)
    held.hold(rows)
    return intake.report(held)


def _source_of(data: object) -> RowSource:
    @contextmanager
    def source(
        cursor: EngineCursor, columns: Sequence[Column] | None
    ) -> Iterator[tuple[str, bool]]:
        with reading(cursor, data, columns or ()) as query:
            if columns is None:
                _check_any_typed(cursor.columns(query) or [])
            yield query, True

    return source


def _check_any_typed(columns: Columns) -> None:
    if columns and all(type_.id == "null" for _, type_ in columns):
        raise DataError(
            f'Column "{columns[0][0]}" has no value to tell its type by. Create the table first.'
        )


def store(
    context: TransactionContext,
    operation: str,
    name: Name,
    source: RowSource,
    rows: int | None = None,
    forms: Mapping[str, str] | None = None,
) -> StatementResult:
    """Appends or overwrites, or creates the table, whose columns then get the `forms`."""
    namespace = context.namespace
    if namespace.is_temporary(name) or namespace.find(name):
        table = namespace.table(name)
        return add_rows_of(WriteTarget(context, operation, table), table.columns, source, rows)
    context.transaction.check_writable()
    with context.engine.cursor() as cursor, source(cursor, None) as (query, _):
        given = cursor.columns(f"SELECT * FROM ({query})") or []
        guessed = guessed_types(cursor, given)
        columns = [replace(c, form=(forms or {}).get(c.name)) for c in new_columns(guessed)]
        table = context.owning(define_table(namespace.schema_for_new(name), name[-1], columns))
        new = context.new_rows(table, None, may_log=False)
        new.write(cursor, conform(table, query, given, table.columns))
    batch = new.finish()

    def step(snapshot: Snapshot) -> Change:
        """Several writers may find the same table missing. The later ones append to the first's."""
        other = snapshot.definitions.relations.get((fold_case(table.schema), fold_case(table.name)))
        if isinstance(other, Table) and other.columns == table.columns and may_join(other):
            return Change(operation, batch.placed(other, snapshot))
        return creation(snapshot, operation, table, batch.placed(table, snapshot))

    def may_join(other: Table) -> bool:
        is_plain = not (other.cluster_by or other.properties or other.key or other.partition_by)
        is_own = context.privileges is None or context.privileges.owns(other)
        return is_plain and is_own and context.is_autocommit and operation != OVERWRITE

    context.transaction.apply(step)
    return row_count(context.engine, batch.rows)


def add_rows_of(
    intake: WriteTarget, columns: Sequence[Column], source: RowSource, rows: int | None = None
) -> StatementResult:
    context, table = intake.context, intake.table
    context.transaction.check_writable()
    with (
        context.engine.cursor() as cursor,
        context.reader.clock_stopped(cursor, clock_functions_of(table.columns)),
        source(cursor, columns) as (query, by_name),
    ):
        given = cursor.columns(query) or []
        raw = with_omitted_column(table) if OMITTED in columns else table
        targets = columns_named(raw, [name for name, _ in given]) if by_name else columns
        listed = {column.id for column in columns}
        if stray := [each.name for each in targets if each.id not in listed]:
            raise ProgrammingError(f'The file has the column "{stray[0]}", which is not listed.')
        new = intake.start(targets)
        new.write(cursor, conform(new.intake, query, given, targets, lossless=True), rows=rows)
    return intake.report(new)
