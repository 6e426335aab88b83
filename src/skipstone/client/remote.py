"""The backend for a lake behind a server.

The server runs all SQL. A small DuckDB in the client reads the user's data frames and files for
upload, and converts results, so that both behave as they do with a local lake.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from skipstone.client.flight_client import FlightClient, Response
from skipstone.client.protocol import to_json
from skipstone.common.identifiers import Name, new_id
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows, survives_arrow
from skipstone.errors import DataError, Error
from skipstone.interop.frames import dataframes
from skipstone.interop.frames.dtype_metadata import ResultMetadata
from skipstone.interop.frames.wire_format import decoding_query, encoding_select
from skipstone.interop.load import input_files
from skipstone.interop.load.loader import FileLoader
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Column
from skipstone.read.reporting.scan_stats import Scan
from skipstone.sql.codegen.exports import for_upload
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.results import StatementResult
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.temp_files import TempFiles
from skipstone.table.duckdb_mounts import mount_s3
from skipstone.table.schema_change import widened, without_null_types
from skipstone.write.lossless_cast import cast_unchanged


@dataclass(frozen=True)
class _RemoteResult(StatementResult):
    """A result from a server, whose scans and dtype metadata come in the response's header."""

    header: Mapping[str, Any] = field(default_factory=dict)

    def scans(self) -> list[Scan]:
        return [Scan(**each) for each in self.header["scans"]]

    def dtype_metadata(self) -> ResultMetadata:
        return dict(self.header["forms"])


class _RemoteScope:
    """The transaction state of one thread or cursor. The server keeps it, under this `id`."""

    def __init__(self, remote: RemoteBackend, outer: Callable[[], _RemoteScope] | None) -> None:
        self.id, self.outer = new_id(), outer
        self.thread: threading.Thread | None = None
        self._remote = remote

    @property
    def is_open(self) -> bool:
        return self.id in self._remote.client.open_scopes

    def end_if_open(self, commits: bool) -> None:
        if self.is_open:
            with nullcontext() if commits else suppress(Error):  # the server will roll it back
                self._remote.sql(self, "COMMIT" if commits else "ROLLBACK", None)


class RemoteBackend:
    """The `Backend` that forwards each call to a server."""

    def __init__(self, client: FlightClient) -> None:
        self.client = client
        self._scopes: dict[str, _RemoteScope] = {}

    def new_scope(self, outer: Callable[[], _RemoteScope] | None) -> _RemoteScope:
        return _RemoteScope(self, outer)

    def open_scopes(self) -> Collection[_RemoteScope]:
        return [each for each in self._scopes.copy().values() if each.is_open]

    def check_open(self) -> None:
        self.client.check_open()

    def version(self, scope: _RemoteScope) -> int:
        return int(self._call(scope, "version").header["value"])

    def sql(self, scope: _RemoteScope, text: str, params: Params) -> StatementResult:
        return self._result(self._call(scope, "sql", text=text, params=to_json(params)))

    def sql_many(self, scope: _RemoteScope, text: str, runs: Sequence[Params]) -> int:
        return int(self._call(scope, "sql_many", text=text, runs=to_json(runs)).header["value"])

    def write(
        self, scope: _RemoteScope, table: Name, data: object, mode: str, add_columns: bool
    ) -> StatementResult:
        arguments = {"table": table, "mode": mode, "add_columns": add_columns}
        if isinstance(data, list | tuple):
            return self._result(self._call(scope, "write", rows=to_json(data), **arguments))
        columns = []
        if dataframes.needs_columns(data):
            with self._engine.cursor() as cursor:
                columns = _columns(
                    cursor, self._call(scope, "columns", table=table).header["value"]
                )
        return self._result(
            self._upload("write", data, columns, scopes=_scope_ids(scope), **arguments)
        )

    def load(
        self, scope: _RemoteScope, table: Name, paths: list[str], options: FileOptions
    ) -> StatementResult:
        """Read the files here, parsed for the table's columns, and upload their rows."""
        arguments = {"table": table, "mode": "append", "add_columns": options.add_columns}
        target = self._call(scope, "columns", table=table).header["value"]
        with tempfile.TemporaryDirectory() as folder:
            engine, storage = (
                Engine(f"{folder}/spill", None, None),
                StorageContext(ConnectOptions(folder)),
            )
            engine.apply_setting("timezone", f"SET timezone = {literal(target['timezone'])}")
            if any(map(is_remote, paths)):
                mount_s3(engine, storage)
            with TempFiles(storage) as temp_files, engine.cursor() as cursor:
                files = FileLoader(cursor, input_files.find(paths, options, temp_files), options)
                old = columns = _columns(cursor, target)
                if old and options.add_columns:
                    columns = _widened(cursor, old, files.other_columns(old))
                reading = files.query_for(columns, False) if columns else nullcontext(files.query())
                with reading as query:
                    typed = _typed(cursor, query, [each for each in columns if each not in old])
                    response = self._upload_query(
                        "write", cursor, typed, {}, scopes=_scope_ids(scope), **arguments
                    )
        return self._result(response)

    def register(self, name: str, data: object) -> None:
        is_list = isinstance(data, list | tuple)
        self._upload("register", dataframes.readable(data) if is_list else data, None, table=name)

    def compact(
        self,
        scope: _RemoteScope,
        database: str | None,
        table: Name | None,
        partition: Mapping[str, object],
        strategy: str,
    ) -> int:
        given = {"database": database, "table": table, "strategy": strategy}
        return int(
            self._call(scope, "compact", partition=to_json(partition), **given).header["value"]
        )

    def check(self, repair: bool) -> list[str]:
        return list(self.client.call("check", repair=repair).header["value"])

    def interrupt(self) -> None:
        self.client.interrupt()

    def progress(self) -> float | None:
        """Return None, since a server does not report progress."""
        return None

    def release(self) -> None:
        self.client.close()

    def close(self) -> None:
        self.client.close()
        self._scopes.clear()

    @cached_property
    def _engine(self) -> Engine:
        return Engine("", None, None)

    def _call(self, scope: _RemoteScope, name: str, **arguments: object) -> Response:
        """Make a call in a scope, and note whether that opened or ended its transaction."""
        was_open = scope.is_open
        try:
            return self.client.call(name, scopes=_scope_ids(scope), **arguments)
        finally:
            if not scope.is_open:
                self._scopes.pop(scope.id, None)
            elif not was_open:
                self._scopes[scope.id], scope.thread = scope, threading.current_thread()

    def _upload(
        self, name: str, data: object, columns: Sequence[Column] | None, **arguments: object
    ) -> Response:
        """Make a call that carries a data frame or Arrow data.

        Args:
            columns: The target table's columns, where reading the frame depends on them.
        """
        if dataframes.is_a_frame(data):
            with (
                self._engine.cursor() as cursor,
                dataframes.frame_query(cursor, data, columns) as query,
            ):
                return self._upload_query(
                    name, cursor, query, dataframes.dtype_metadata_of(data), **arguments
                )
        readable = dataframes.readable(data)
        if hasattr(readable, "scanner"):
            readable = readable.scanner().to_reader()
        reader = pa.RecordBatchReader.from_stream(readable)
        return self.client.upload(name, reader.schema, _read(reader), **arguments)

    def _upload_query(
        self,
        name: str,
        cursor: EngineCursor,
        query: str,
        dtype_metadata: Mapping[str, str],
        **arguments: object,
    ) -> Response:
        """Upload the rows of a local query, with the types and dtype metadata of its columns."""
        columns = cursor.columns(query) or []
        packed = f"SELECT {encoding_select(columns, for_upload)} FROM ({query})"
        types = [type_.text for _, type_ in columns]
        schema, batches = cursor.schema(packed), cursor.batches(packed)
        return self.client.upload(
            name, schema, batches, types=types, forms=dtype_metadata, **arguments
        )

    def _result(self, response: Response) -> StatementResult:
        header = response.header
        rows = self._rows(response) if "types" in header else None
        return _RemoteResult(
            rows, (), header["rowcount"], header["is_text"], header["is_receipt"], header
        )

    def _rows(self, response: Response) -> Rows:
        """Return a response's rows with their DuckDB types.

        If the header says `is_packed`, the server has encoded the columns that Arrow Flight would
        change or cannot send, and they are decoded here.
        """
        header, engine = response.header, self._engine
        if (zone := header["timezone"]) != engine.expr_settings.timezone:
            engine.apply_setting("timezone", f"SET timezone = {literal(zone)}")
        ticket = header.get("ticket")
        reader = self.client.download(ticket) if ticket else pa.ipc.open_stream(response.rows)
        if not header.get("is_packed"):
            return engine.arrow_rows(header["types"], reader)
        with engine.cursor() as cursor:
            if all(survives_arrow(cursor.type_named(each)) for each in header["types"]):
                # Only ENUMs are encoded, as text, so a cast restores them as the rows stream.
                texts = engine.arrow_rows(header["types"], reader)
                items = (f"#{at} AS {identifier(name)}" for at, name in enumerate(texts.names, 1))
                return engine.arrow_rows(header["types"], texts.project(", ".join(items)))
            table = reader.read_all()
            registered = cursor.register(
                table.rename_columns([f"c{at}" for at in range(table.num_columns)])
            )
            return cursor.materialize(
                decoding_query(cursor, table.column_names, header["types"], registered.name)
            )


def _columns(cursor: EngineCursor, target: Mapping[str, Any]) -> list[Column]:
    """Return a table's columns, from the response to the call "columns"."""
    return [
        Column(at, name, name, cursor.type_named(type_), not_null, default)
        for at, (name, type_, not_null, default) in enumerate(target["columns"], 1)
    ]


def _widened(cursor: EngineCursor, columns: Sequence[Column], found: Columns) -> list[Column]:
    """Return the columns as they will be once the server has added the files' new ones.

    Args:
        found: The files' columns that the table lacks, and those that hold structs.
    """
    by_name = {column.name: column for column in columns}
    for name, type_ in found:
        old = by_name.get(name) or Column(len(by_name) + 1, name, name, without_null_types(type_))
        by_name[name] = replace(old, type=cursor.type_named(widened(old.type, type_).text))
    return list(by_name.values())


def _typed(cursor: EngineCursor, query: str, columns: Sequence[Column]) -> str:
    """Return the query with these new columns cast to the types that they are to have.

    The server gives a new column the type in which its values arrive.
    """
    types = dict(cursor.columns(query) or ()) if columns else {}
    items = ", ".join(
        f"CAST({cast_unchanged(identifier(c.name), types[c.name], c)} AS {c.type.text})"
        f" AS {identifier(c.name)}"
        for c in columns
    )
    return f"SELECT * REPLACE ({items}) FROM ({query})" if items else query


def _read(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Yield the reader's batches, and raise its errors as DataError."""
    try:
        yield from reader
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"The data cannot be read: {str(error).partition('. Detail: ')[0]}"
        ) from None


def _scope_ids(scope: _RemoteScope) -> list[str]:
    """Return the scope's id and, for a cursor, then that of the calling thread's scope."""
    return [scope.id, scope.outer().id] if scope.outer else [scope.id]
