"""Holds the rows that a client has uploaded, and writes them to a table.

All the rows arrive before any is written. So a slow client holds up nobody, one that is cut off
writes nothing, and a write that meets a conflict can start again.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import pyarrow as pa

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.engine.cursor import Columns
from skipstone.interop.frames.dataframes import readable
from skipstone.interop.frames.time_zones import check_zones
from skipstone.model.schema.definitions import Column
from skipstone.server.session import ServerSession
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements import dispatch
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.dml.add_columns import new_column_types
from skipstone.statements.dml.write_data import write_data
from skipstone.statements.results import StatementResult
from skipstone.store.backend.file_handles import FileHandle
from skipstone.store.spill.scratch_files import ScratchFile
from skipstone.write import coercion
from skipstone.write.lossless_cast import cast_unchanged

_IN_MEMORY_BYTES = 32 << 20
_BUFFER_BYTES = 256 << 10


class SpooledUpload:
    """An upload too large for memory, in a scratch file. It can be read any number of times."""

    def __init__(self, file: ScratchFile, schema: pa.Schema, rows: int) -> None:
        self.schema = schema
        self._file, self._rows = file, rows

    def __len__(self) -> int:
        return self._rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        reader = pa.ipc.open_stream(io.BufferedReader(FileHandle(self._file), _BUFFER_BYTES))
        return readable(reader).__arrow_c_stream__()


Upload: TypeAlias = pa.Table | SpooledUpload


def collected(
    session: ServerSession, schema: pa.Schema, batches: Iterator[pa.RecordBatch]
) -> Upload:
    """Read all the batches, and return them in memory if they are few, or else in a file."""
    scratch, in_memory, size = session.tenant.lake.storage.scratch, [], 0
    for batch in batches:
        in_memory.append(batch)
        # The 1024 allows for a batch's overhead, so that many tiny batches count too.
        if (size := size + batch.nbytes + 1024) > _IN_MEMORY_BYTES:
            return _spooled(schema, chain(in_memory, batches), scratch.create_unnamed())
    return pa.Table.from_batches(in_memory, schema)


def columns_to_fill(
    context: TransactionContext, name: Name, names: Sequence[str] | None
) -> Columns:
    """Return the named columns of a table, or all that take values. The user must have INSERT."""
    if context.namespace.is_temporary(name):
        with context.engine.session_cursor() as cursor:
            listed = identifiers(names) if names else "*"
            return cursor.columns(f"SELECT {listed} FROM {identifier(*name)}") or []
    [insert] = parse_script(f"INSERT INTO {identifier(*name)} DEFAULT VALUES")
    with dispatch.admitted(context, insert):
        found = coercion.columns_to_fill(context.namespace.table(name), names)
    return [(each.name, each.type) for each in found]


def append(session: ServerSession, scope: TransactionScope, name: Name, rows: Upload) -> int:
    """Add the rows to a table that exists, and return their number. Call this within a request."""

    def write(context: TransactionContext) -> StatementResult:
        context.namespace.table(name)  # which a write would otherwise create
        return write_data(context, name, rows, "append")

    if not scope.inspect(lambda context: context.namespace.is_temporary(name)):
        return scope.run(write).rowcount
    found = scope.inspect(partial(columns_to_fill, name=name, names=None))
    columns = [Column(0, each, each, type_) for each, type_ in found]
    return write_by_sql(session, scope, f"INSERT INTO {identifier(*name)} BY NAME", rows, columns)


def write_by_sql(
    session: ServerSession,
    scope: TransactionScope,
    head: str,
    rows: Upload,
    columns: Sequence[Column] = (),
) -> int:
    """Run a statement that ends in a query of the rows, and return its count of rows.

    Args:
        head: The SQL before the query.
        columns: The columns of the target table, or none if it is to be created.
    """
    connection_state = session.backend.connection_state
    check_zones(rows.schema, columns)
    with _registered(connection_state, rows) as source:
        items = _select_list(connection_state, source, columns)
        return session.backend.sql(scope, f"{head} SELECT {items} FROM {source}", None).rowcount


def _select_list(connection_state: ConnectionState, source: str, columns: Sequence[Column]) -> str:
    """Return a select list that converts the source's values as `Connection.write` would."""
    by_name = {fold_case(column.name): column for column in columns}
    with connection_state.engine.session_cursor() as cursor:
        given = cursor.columns(f"FROM {source}") or []
        guessed = dict(() if columns else new_column_types(cursor, given))
    items = []
    for name, type_ in given:
        value = identifier(name)
        if column := by_name.get(fold_case(name)):
            value = cast_unchanged(value, type_, column)
        elif guessed.get(name, type_) != type_:
            value = f"CAST({value} AS {guessed[name].text})"
        items.append(f"{value} AS {identifier(name)}")
    return ", ".join(items)


@contextmanager
def _registered(connection_state: ConnectionState, rows: Upload) -> Iterator[str]:
    """Register the rows with DuckDB for a `with` block, and yield their name."""
    name = f"ingested_{new_id()}"
    connection_state.engine.register(
        name, rows if isinstance(rows, SpooledUpload) else readable(rows, (), True)
    )
    try:
        connection_state.planner_state.reread_temp_objects()
        yield name
    finally:
        connection_state.engine.unregister(name)
        connection_state.planner_state.reread_temp_objects()


def _spooled(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], file: ScratchFile
) -> SpooledUpload:
    rows = 0
    with (
        io.BufferedWriter(FileHandle(file), _BUFFER_BYTES) as sink,
        pa.ipc.new_stream(sink, schema) as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
            rows += batch.num_rows
    return SpooledUpload(file, schema, rows)
