"""Handlers of PUBLISH, UNPUBLISH and SHOW PUBLICATIONS, which offer tables as Iceberg.

A *publication* is an Iceberg snapshot of a table's rows at one moment, for other engines to read.
None of these statements makes a version of the lake, apart from the flush that PUBLISH starts with.
"""

from __future__ import annotations

from pathlib import PurePath

from skipstone.catalog.db.connection import UnknownOutcomeError
from skipstone.catalog.versions import publications
from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.engine import Engine
from skipstone.errors import Error, NotSupportedError, OperationalError, ProgrammingError, require
from skipstone.maintain.iceberg_metadata import metadata_path, write_metadata_files
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.iceberg_publication import Publication
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, TIMESTAMPTZ, VARCHAR
from skipstone.sql.ast_statements import Publish, ShowPublications, Unpublish
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, report
from skipstone.store.backend.base import data_folder
from skipstone.table.lake import Lake

_SHOW_COLUMNS = {
    **dict.fromkeys(("table", "schema", "metadata_location"), VARCHAR),
    **dict.fromkeys(("snapshots", "rows"), BIGINT),
    "time": TIMESTAMPTZ,
}


def publish(context: TransactionContext, statement: Publish, params: Params) -> StatementResult:
    """Flush the table's log, and publish its current rows as a new Iceberg snapshot.

    The new folder is discarded after a failure, unless the catalog may have recorded it.
    """
    context.check_autocommit("PUBLISH")
    if context.lake.catalog.database.keyring:
        raise NotSupportedError(
            "An encrypted lake cannot be published: no other engine has its keys."
        )
    require("iceberg")
    lake, table = context.lake, context.namespace.table(statement.table)
    if table.external:
        raise NotSupportedError(f'"{table.name}" is external. Other engines can read its source.')
    context.connection_state.compactor.flush(table)
    published = _published(context.lake)
    context.transaction.restart(lake.catalog.snapshot())
    table = context.namespace.table(statement.table)
    last = published[table.id][-1] if table.id in published else None
    folder_id = new_id()
    try:
        new, folder_ids = _write_snapshot(
            context.lake, context.engine, context.snapshot, table, last, folder_id
        )
    except BaseException:
        lake.store.discard(data_folder(folder_id))
        raise
    try:
        with lake.catalog.database.writing() as connection:
            publications.add(lake.catalog.database, connection, new, last, folder_id, folder_ids)
    except Error as error:
        if not isinstance(error, UnknownOutcomeError):
            lake.store.discard(data_folder(folder_id))
        raise
    lake.store.release(data_folder(folder_id))
    write_metadata_files(lake)
    return report(
        context.engine,
        {"metadata_location": VARCHAR},
        [[lake.store.display_path(metadata_path(new))]],
    )


def unpublish(context: TransactionContext, statement: Unpublish, params: Params) -> StatementResult:
    """Withdraw a table's publications, even a dropped table's. VACUUM may then delete the files."""
    context.check_autocommit("UNPUBLISH")
    namespace, name = context.namespace, statement.table
    wanted = (
        fold_case(namespace.schema_for_new(name) if len(name) == 1 else name[-2]),
        fold_case(name[-1]),
    )
    table, existing = namespace.find(name), context.snapshot.definitions.by_id
    ids = [
        id_
        for id_, (*_, last) in _published(context.lake).items()
        if (table and id_ == table.id)
        or (
            id_ not in existing
            and (fold_case(last.table_schema), fold_case(last.table_name)) == wanted
        )
    ]
    if not ids:
        raise ProgrammingError(f'No table "{".".join(name)}" is published.')
    with context.lake.catalog.database.writing() as connection:
        for id_ in ids:
            publications.remove(connection, id_)
    write_metadata_files(context.lake)
    return StatementResult()


def show(
    context: TransactionContext, statement: ShowPublications, params: Params
) -> StatementResult:
    rows = []
    for id_, retained in _published(context.lake).items():
        last, table = retained[-1], context.snapshot.definitions.table(id_)
        names = (table.name, table.schema) if table else (last.table_name, last.table_schema)
        location = context.lake.store.display_path(metadata_path(last))
        count = int(last.snapshot["summary"]["total-records"])
        rows.append((*names, location, len(retained), count, last.time))
    return report(context.engine, _SHOW_COLUMNS, sorted(rows))


def _published(lake: Lake) -> dict[str, list[Publication]]:
    """Return the retained publications of each table, oldest first, by the table's id."""
    with lake.catalog.database.connect() as connection:
        return publications.read(connection)


def _write_snapshot(
    lake: Lake,
    engine: Engine,
    snapshot: Snapshot,
    table: Table,
    last: Publication | None,
    folder_id: str,
) -> tuple[Publication, set[str]]:
    """Write an Iceberg snapshot durably. Return it, and the ids of the folders that it reads."""
    from skipstone.interop.publishing.snapshot import SnapshotWriter

    folder = data_folder(folder_id)
    lake.store.create_folder(folder)
    try:
        with engine.cursor() as cursor:
            writer = SnapshotWriter(lake, cursor, folder, last)
            new, files = writer.write(table, snapshot.table_data(table))
    except OSError as error:
        raise OperationalError(f'Cannot publish "{table.name}": {error}') from None
    lake.store.make_durable(folder, table.id)
    return new, {PurePath(file.path).parent.name for file in files}
