"""COPY FROM and `skipstone load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from skipstone.common.identifiers import Name
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.private_api import Params, values_of
from skipstone.engine.search_paths import searched
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.load import input_files
from skipstone.interop.load.loader import FileLoader
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Column, Table
from skipstone.sql.ast_statements import CopyFrom
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.temp_objects import check_not_a_view, filling_privately
from skipstone.statements.dml.add_columns import widen
from skipstone.statements.dml.write_data import add_rows_of, store
from skipstone.statements.dml.write_modes import WriteTarget
from skipstone.store.backend.external_files import is_remote
from skipstone.store.temp_files import TempFiles
from skipstone.write.coercion import columns_named
from skipstone.write.lossless_cast import cast_unchanged


def copy_from(session: TransactionContext, statement: CopyFrom, params: Params) -> StatementResult:
    paths = values_of(params) + ([] if statement.path is None else [statement.path])
    if len(paths) != 1 or not isinstance(paths[0], str | os.PathLike):
        raise ProgrammingError("COPY FROM takes one path, in quotes or as its only parameter.")
    options = FileOptions.of(statement.options)
    with session.engine.link() as link:
        patterns = searched(link, os.fspath(paths[0]))
    if session.namespace.is_private(statement.table):
        return _copy_privately(session, statement, patterns, options)
    table = session.namespace.table(statement.table)
    session.transaction.check_writable()
    with _Files(session, patterns, options, names_may_differ=True) as files:
        if statement.columns is None:
            table = files.widen(table)
        listed = columns_named(table, statement.columns) if statement.columns else table.columns
        return add_rows_of(WriteTarget(session, "COPY", table), listed, files.source)


def load_files(
    session: TransactionContext, name: Name, paths: Sequence[str], options: FileOptions
) -> StatementResult:
    session.transaction.check_writable()
    with _Files(session, paths, options, names_may_differ=False) as files:
        if session.namespace.is_private(name) or session.namespace.find(name):
            files.widen(session.namespace.table(name))
        return store(session, "LOAD", name, files.source)


class _Files:
    def __init__(
        self,
        session: TransactionContext,
        paths: Sequence[str],
        options: FileOptions,
        names_may_differ: bool,
    ) -> None:
        session.can_repeat &= not any(map(input_files.is_read_once, paths))
        if any(map(is_remote, paths)):
            session.workspace.reach_s3()
        self._session, self._paths, self._options = session, paths, options
        self._names_may_differ = names_may_differ
        self._spool = TempFiles(session.lake.storage)
        self._found: list[input_files.InputFile] = []
        self._takes_nulls = False

    def __enter__(self) -> _Files:
        return self

    def __exit__(self, *failure: object) -> None:
        self._spool.__exit__(*failure)

    def widen(self, table: Table) -> Table:
        """With the columns that only the files have, if those are to be added."""
        session = self._session
        table.check_changeable()
        self._takes_nulls = bool(table.key and table.key.engine and table.key.engine.merges_columns)
        if not self._options.add_columns:
            return table
        with session.engine.link() as link:
            found = self._load(link).other_columns(table.columns)
        return widen(session, table, found)

    @contextmanager
    def source(
        self, link: EngineCursor, columns: Sequence[Column] | None
    ) -> Iterator[tuple[str, bool]]:
        if columns is None:
            yield self._load(link).query(), True
            return
        if self._takes_nulls:  # the row that is there may have the value
            columns = [replace(column, not_null=False) for column in columns]
        with self._load(link).query_for(columns, self._names_may_differ) as query:
            yield query, True

    def _load(self, link: EngineCursor) -> FileLoader:
        self._found = self._found or input_files.find(self._paths, self._options, self._spool)
        return FileLoader(link, self._found, self._options)


def _copy_privately(
    session: TransactionContext, statement: CopyFrom, patterns: Sequence[str], options: FileOptions
) -> StatementResult:
    check_not_a_view(session, statement.table)
    if options.add_columns:
        raise NotSupportedError("add_columns needs a table of the lake.")
    table = identifier(*statement.table)
    listed = identifiers(statement.columns) if statement.columns else "*"
    with (
        _Files(session, patterns, options, names_may_differ=True) as files,
        session.engine.link() as link,
    ):
        with session.engine.home() as home:
            described = home.columns(f"SELECT {listed} FROM {table}") or []
        columns = {name: Column(0, name, name, type_) for name, type_ in described}
        with files.source(link, list(columns.values())) as (query, _):
            items = ", ".join(
                f"{cast_unchanged(identifier(name), type_, columns[name])} AS {identifier(name)}"
                for name, type_ in link.columns(query) or ()
            )
            with filling_privately(session, statement.table) as home:
                counts = home.run(f"INSERT INTO {table} BY NAME SELECT {items} FROM ({query})")
    return session.count(counts[0][0])
