"""Rows from outside SQL: files and data frames. A value is stored unchanged, or nothing is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from skipstone.engine.link import Columns, Link
from skipstone.engine.native import Params, values_of
from skipstone.errors import ConflictError, DataError, ProgrammingError
from skipstone.interop.files import FileSource
from skipstone.interop.frames import reading
from skipstone.interop.options import FileOptions
from skipstone.model.definitions import Column, Table
from skipstone.model.names import Name, fold
from skipstone.model.snapshot import Change, Snapshot
from skipstone.sql.statements import CopyFrom
from skipstone.statements.creation import creation
from skipstone.statements.session import Outcome, Session
from skipstone.statements.tables import define_table, new_columns
from skipstone.write.append import Append
from skipstone.write.conform import columns_named, conform
from skipstone.write.drafts import Drafts

Source = Callable[[Link, Sequence[Column] | None], AbstractContextManager[tuple[str, bool]]]
"""Given the columns to fill, if there is a table: a query, and whether it matches them by name."""


def copy_from(session: Session, statement: CopyFrom, params: Params) -> Outcome:
    namespace = session.outlook.namespace()
    if namespace.is_private(statement.table):
        with session.engine.home() as home:
            return session.count(home.run_as_written(statement.text, params)[0][0])
    paths = values_of(params) + ([] if statement.path is None else [statement.path])
    if len(paths) != 1 or not isinstance(paths[0], str | os.PathLike):
        raise ProgrammingError("COPY FROM takes one path, in quotes or as its only parameter.")
    table = namespace.table(statement.table)
    columns = (
        table.columns if statement.columns is None else columns_named(table, statement.columns)
    )
    source = _files([os.fspath(paths[0])], FileOptions.of(statement.options), names_may_differ=True)
    return _append(session, "COPY", table, columns, source)


def load_files(session: Session, name: Name, paths: Sequence[str], options: FileOptions) -> Outcome:
    return _create_or_append(session, "LOAD", name, _files(paths, options, names_may_differ=False))


def write_data(session: Session, name: Name, data: object) -> Outcome:
    @contextmanager
    def source(link: Link, columns: Sequence[Column] | None) -> Iterator[tuple[str, bool]]:
        with reading(link, data, columns or ()) as query:
            if columns is None:
                _check_typed(link.columns(query) or [])
            yield query, True

    return _create_or_append(session, "WRITE", name, source)


def _check_typed(columns: Columns) -> None:
    for name, type_ in columns:
        if any(part.id == "null" for part in type_.walk()):
            raise DataError(
                f'Column "{name}" has no value to tell its type by. Create the table first.'
            )


def _files(paths: Sequence[str], options: FileOptions, names_may_differ: bool) -> Source:
    """As in DuckDB, COPY may go by position: here, where the file has none of the table's names."""
    files = FileSource.find(paths, options)

    @contextmanager
    def source(link: Link, columns: Sequence[Column] | None) -> Iterator[tuple[str, bool]]:
        if columns is None:
            yield files.query(link), True
        else:
            yield files.query_for(link, columns, names_may_differ)

    return source


def _create_or_append(session: Session, operation: str, name: Name, source: Source) -> Outcome:
    namespace = session.outlook.namespace()
    if namespace.is_private(name) or namespace.find(name):
        table = namespace.table(name)
        return _append(session, operation, table, table.columns, source)
    with Drafts(session.lake) as drafts:
        with session.engine.link() as link, source(link, None) as (query, _):
            given = link.columns(f"SELECT * FROM ({query})") or []
            table = define_table(namespace.schema_for_new(name), name[-1], new_columns(given))
            append = Append(session.lake, session.engine, drafts, table)
            append.write(link, conform(table, query, given, table.columns))
        return session.count(append.commit(operation, partial(_creation, table=table)) or 0)


def _creation(snapshot: Snapshot, table: Table) -> Change | None:
    """Several writers may find the same table missing. The later ones append to the first's."""
    other = snapshot.definitions.relations.get((fold(table.schema), fold(table.name)))
    if other is None:
        return creation(snapshot, table, or_replace=False, if_not_exists=False)
    if other != replace(table, id=other.id, name=other.name):
        raise ConflictError(f'"{table.name}" was created meanwhile, with other columns or options.')
    return Change(table_id=other.id)


def _append(
    session: Session, operation: str, table: Table, columns: Sequence[Column], source: Source
) -> Outcome:
    with Drafts(session.lake) as drafts:
        append = Append(session.lake, session.engine, drafts, table)
        with session.engine.link() as link, source(link, columns) as (query, by_name):
            given = link.columns(query) or []
            targets = columns_named(table, [name for name, _ in given]) if by_name else columns
            if stray := [target.name for target in targets if target not in columns]:
                raise ProgrammingError(
                    f'The file has the column "{stray[0]}", which is not listed.'
                )
            append.write(link, conform(table, query, given, targets, lossless=True))
        rows = append.commit(operation) or 0
    session.upkeep.after_write(table, rows)
    return session.count(rows)
