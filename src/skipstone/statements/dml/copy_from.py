"""Loads files into a table: the handler of COPY FROM, and `Connection.load`.

Both append. Only `load` creates a table that is missing. `interop/load` turns the files into a
query, and `write_data` writes its rows.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from skipstone.common.identifiers import Name
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.search_paths import resolve_in_search_path
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.load import input_files
from skipstone.interop.load.loader import FileLoader
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Column, Table
from skipstone.sql.ast_statements import CopyFrom
from skipstone.sql.lexer.parameters import Params, values_of
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.temp_objects import check_not_temp_view, temp_table_cursor
from skipstone.statements.dml.add_columns import widen
from skipstone.statements.dml.write_data import write_or_create, write_source
from skipstone.statements.dml.write_modes import WriteTarget
from skipstone.statements.results import StatementResult, row_count
from skipstone.store.temp_files import TempFiles
from skipstone.write.coercion import columns_to_fill
from skipstone.write.lossless_cast import cast_unchanged


def copy_from(context: TransactionContext, statement: CopyFrom, params: Params) -> StatementResult:
    """Append the rows of the files to a table, which must exist."""
    paths = values_of(params) + ([] if statement.path is None else [statement.path])
    if len(paths) != 1 or not isinstance(paths[0], str | os.PathLike):
        raise ProgrammingError("COPY FROM takes one path, in quotes or as its only parameter.")
    options = FileOptions.from_options(statement.options)
    with context.engine.cursor() as cursor:
        patterns = resolve_in_search_path(cursor, os.fspath(paths[0]))
    if context.namespace.is_temporary(statement.table):
        return _copy_into_temp_table(context, statement, patterns, options)
    table = context.namespace.table(statement.table)
    context.transaction.check_writable()
    with _LoadedFiles(context, patterns, options, names_may_differ=True) as files:
        table = files.prepare(table, may_add_columns=statement.columns is None)
        listed = columns_to_fill(table, statement.columns)
        return write_source(WriteTarget(context, "COPY", table), listed, files.source)


def load_files(
    context: TransactionContext, name: Name, paths: Sequence[str], options: FileOptions
) -> StatementResult:
    """Append the rows of the files to a table, which is created if it does not exist."""
    context.transaction.check_writable()
    with _LoadedFiles(context, paths, options, names_may_differ=False) as files:
        if context.namespace.is_temporary(name) or context.namespace.find(name):
            files.prepare(context.namespace.table(name))
        return write_or_create(context, "LOAD", name, files.source)


class _LoadedFiles:
    """The files of one load. They are listed once, and temporary copies are removed at the exit.

    Args:
        names_may_differ: Whether a file that has none of the table's column names is matched by
            position, as in COPY.
    """

    def __init__(
        self,
        context: TransactionContext,
        paths: Sequence[str],
        options: FileOptions,
        names_may_differ: bool,
    ) -> None:
        if any(map(input_files.is_read_once, paths)):
            context.note_side_effect()
        context.expect_paths(paths)
        self._context, self._paths, self._options = context, paths, options
        self._names_may_differ = names_may_differ
        self._temp_files = TempFiles(context.lake.storage)
        self._input_files: list[input_files.InputFile] = []
        self._takes_nulls = False

    def __enter__(self) -> _LoadedFiles:
        return self

    def __exit__(self, *failure: object) -> None:
        self._temp_files.__exit__(*failure)

    def prepare(self, table: Table, may_add_columns: bool = True) -> Table:
        """Return the table to load into: with `add_columns`, altered to have the files' columns.

        Also note whether its merge engine fills NULLs from the stored row, so that `source` lets
        them through.
        """
        context = self._context
        table.check_changeable()
        self._takes_nulls = bool(
            table.primary_key
            and table.primary_key.engine
            and table.primary_key.engine.merges_columns
        )
        if not (may_add_columns and self._options.add_columns):
            return table
        with context.engine.cursor() as cursor:
            found = self._loader(cursor).other_columns(table.columns)
        return widen(context, table, found)

    @contextmanager
    def source(
        self, cursor: EngineCursor, columns: Sequence[Column] | None
    ) -> Iterator[tuple[str, bool]]:
        """Yield the query of the files' rows, and True: its columns are matched by name.

        `columns` is None if the table has yet to be created. This is a `RowSource` of
        write_data.py.
        """
        if columns is None:
            yield self._loader(cursor).query(), True
            return
        if self._takes_nulls:  # the existing row of that primary key may supply the value
            columns = [replace(column, not_null=False) for column in columns]
        with self._loader(cursor).query_for(columns, self._names_may_differ) as query:
            yield query, True

    def _loader(self, cursor: EngineCursor) -> FileLoader:
        self._input_files = self._input_files or input_files.find(
            self._paths, self._options, self._temp_files
        )
        return FileLoader(cursor, self._input_files, self._options)


def _copy_into_temp_table(
    context: TransactionContext, statement: CopyFrom, patterns: Sequence[str], options: FileOptions
) -> StatementResult:
    """Run COPY FROM into a temporary table, which DuckDB holds."""
    check_not_temp_view(context.namespace, statement.table)
    if options.add_columns:
        raise NotSupportedError("add_columns needs a table of the lake.")
    table = identifier(*statement.table)
    listed = identifiers(statement.columns) if statement.columns else "*"
    with (
        _LoadedFiles(context, patterns, options, names_may_differ=True) as files,
        context.engine.cursor() as cursor,
    ):
        with context.engine.session_cursor() as session_cursor:
            described = session_cursor.columns(f"SELECT {listed} FROM {table}") or []
        columns = {name: Column(0, name, name, type_) for name, type_ in described}
        with files.source(cursor, list(columns.values())) as (query, _):
            items = ", ".join(
                f"{cast_unchanged(identifier(name), type_, columns[name])} AS {identifier(name)}"
                for name, type_ in cursor.columns(query) or ()
            )
            with temp_table_cursor(context, statement.table) as session_cursor:
                counts = session_cursor.run(
                    f"INSERT INTO {table} BY NAME SELECT {items} FROM ({query})"
                )
    return row_count(context.engine, counts[0][0])
