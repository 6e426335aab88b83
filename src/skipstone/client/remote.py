"""A lake behind a server. A DuckDB of its own reads the user's frames, files and results."""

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
from skipstone.client.protocol import tagged
from skipstone.common.identifiers import Name, new_id
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.private_api import Params
from skipstone.engine.results import Rows, survives_arrow
from skipstone.errors import DataError, Error
from skipstone.interop.frames import dataframes
from skipstone.interop.frames.dtype_metadata import Forms
from skipstone.interop.frames.wire_format import packing, unpacking
from skipstone.interop.load import input_files
from skipstone.interop.load.loader import FileLoader
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Column
from skipstone.read.reporting.scan_stats import Scan
from skipstone.sql.codegen.exports import for_upload
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.results import StatementResult
from skipstone.store.backend.external_files import is_remote
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.temp_files import TempFiles
from skipstone.table.duckdb_mounts import reach_s3
from skipstone.table.schema_change import widened, with_room
from skipstone.write.lossless_cast import cast_unchanged


@dataclass(frozen=True)
class _Received(StatementResult):
    facts: Mapping[str, Any] = field(default_factory=dict)

    def scans(self) -> list[Scan]:
        return [Scan(**each) for each in self.facts["scans"]]

    def forms(self) -> Forms:
        return dict(self.facts["forms"])


class _Scope:
    def __init__(self, remote: RemoteBackend, outer: Callable[[], _Scope] | None) -> None:
        self.id, self.outer = new_id(), outer
        self.thread: threading.Thread | None = None
        self._remote = remote

    @property
    def is_open(self) -> bool:
        return self.id in self._remote.line.open_scopes

    def end_if_open(self, commits: bool) -> None:
        if self.is_open:
            with nullcontext() if commits else suppress(Error):  # the server will roll it back
                self._remote.sql(self, "COMMIT" if commits else "ROLLBACK", None)


class RemoteBackend:
    def __init__(self, line: FlightClient) -> None:
        self.line = line
        self._scopes: dict[str, _Scope] = {}

    def new_scope(self, outer: Callable[[], _Scope] | None) -> _Scope:
        return _Scope(self, outer)

    def open_scopes(self) -> Collection[_Scope]:
        return [each for each in self._scopes.copy().values() if each.is_open]

    def check_open(self) -> None:
        self.line.check_open()

    def version(self, scope: _Scope) -> int:
        return int(self._call(scope, "version").facts["value"])

    def sql(self, scope: _Scope, text: str, params: Params) -> StatementResult:
        return self._outcome(self._call(scope, "sql", text=text, params=tagged(params)))

    def sql_many(self, scope: _Scope, text: str, runs: Sequence[Params]) -> int:
        return int(self._call(scope, "sql_many", text=text, runs=tagged(runs)).facts["value"])

    def write(
        self, scope: _Scope, table: Name, data: object, mode: str, add_columns: bool
    ) -> StatementResult:
        how = {"table": table, "mode": mode, "add_columns": add_columns}
        if isinstance(data, list | tuple):
            return self._outcome(self._call(scope, "write", rows=tagged(data), **how))
        columns = []
        if dataframes.needs_columns(data):
            with self._engine.cursor() as cursor:
                columns = _columns(cursor, self._call(scope, "columns", table=table).facts["value"])
        return self._outcome(self._send("write", data, columns, scopes=_ids(scope), **how))

    def load(
        self, scope: _Scope, table: Name, paths: list[str], options: FileOptions
    ) -> StatementResult:
        """The files are read here, as the table's columns need them."""
        how = {"table": table, "mode": "append", "add_columns": options.add_columns}
        known = self._call(scope, "columns", table=table).facts["value"]
        with tempfile.TemporaryDirectory() as folder:
            engine, storage = (
                Engine(f"{folder}/spill", None, None),
                StorageContext(ConnectOptions(folder)),
            )
            engine.apply_setting("timezone", f"SET timezone = {literal(known['timezone'])}")
            if any(map(is_remote, paths)):
                reach_s3(engine, storage)
            with TempFiles(storage) as temp_files, engine.cursor() as cursor:
                files = FileLoader(cursor, input_files.find(paths, options, temp_files), options)
                old = columns = _columns(cursor, known)
                if old and options.add_columns:
                    columns = _widened(cursor, old, files.other_columns(old))
                reading = files.query_for(columns, False) if columns else nullcontext(files.query())
                with reading as query:
                    typed = _typed(cursor, query, [each for each in columns if each not in old])
                    answer = self._send_query("write", cursor, typed, {}, scopes=_ids(scope), **how)
        return self._outcome(answer)

    def register(self, name: str, data: object) -> None:
        is_listed = isinstance(data, list | tuple)
        self._send("register", dataframes.readable(data) if is_listed else data, None, table=name)

    def compact(
        self,
        scope: _Scope,
        database: str | None,
        table: Name | None,
        partition: Mapping[str, object],
        strategy: str,
    ) -> int:
        given = {"database": database, "table": table, "strategy": strategy}
        return int(
            self._call(scope, "compact", partition=tagged(partition), **given).facts["value"]
        )

    def check(self) -> list[str]:
        return list(self.line.call("check").facts["value"])

    def interrupt(self) -> None:
        self.line.interrupt()

    def progress(self) -> float | None:
        """A server does not tell."""
        return None

    def release(self) -> None:
        self.line.close()

    def close(self) -> None:
        self.line.close()
        self._scopes.clear()

    @cached_property
    def _engine(self) -> Engine:
        return Engine("", None, None)

    def _call(self, scope: _Scope, name: str, **arguments: object) -> Response:
        was_open = scope.is_open
        try:
            return self.line.call(name, scopes=_ids(scope), **arguments)
        finally:
            if not scope.is_open:
                self._scopes.pop(scope.id, None)
            elif not was_open:
                self._scopes[scope.id], scope.thread = scope, threading.current_thread()

    def _send(
        self, name: str, data: object, columns: Sequence[Column] | None, **arguments: object
    ) -> Response:
        if dataframes.is_a_frame(data):
            with (
                self._engine.cursor() as cursor,
                dataframes.reading(cursor, data, columns) as query,
            ):
                return self._send_query(name, cursor, query, dataframes.forms(data), **arguments)
        readable = dataframes.readable(data)
        if hasattr(readable, "scanner"):
            readable = readable.scanner().to_reader()
        reader = pa.RecordBatchReader.from_stream(readable)
        return self.line.upload(name, reader.schema, _read(reader), **arguments)

    def _send_query(
        self,
        name: str,
        cursor: EngineCursor,
        query: str,
        forms: Mapping[str, str],
        **arguments: object,
    ) -> Response:
        columns = cursor.columns(query) or []
        packed = f"SELECT {packing(columns, for_upload)} FROM ({query})"
        types = [type_.text for _, type_ in columns]
        schema, batches = cursor.schema(packed), cursor.batches(packed)
        return self.line.upload(name, schema, batches, types=types, forms=forms, **arguments)

    def _outcome(self, answer: Response) -> StatementResult:
        facts = answer.facts
        rows = self._rows(answer) if "types" in facts else None
        return _Received(rows, (), facts["rowcount"], facts["is_text"], facts["is_receipt"], facts)

    def _rows(self, answer: Response) -> Rows:
        facts, engine = answer.facts, self._engine
        if (zone := facts["timezone"]) != engine.expr_settings.timezone:
            engine.apply_setting("timezone", f"SET timezone = {literal(zone)}")
        ticket = facts.get("ticket")
        reader = self.line.download(ticket) if ticket else pa.ipc.open_stream(answer.rows)
        if not facts.get("is_packed"):
            return engine.arrow_rows(facts["types"], reader)
        with engine.cursor() as cursor:
            if all(survives_arrow(cursor.type_named(each)) for each in facts["types"]):
                texts = engine.arrow_rows(facts["types"], reader)
                items = (f"#{at} AS {identifier(name)}" for at, name in enumerate(texts.names, 1))
                return engine.arrow_rows(facts["types"], texts.through(", ".join(items)))
            table = reader.read_all()
            registered = cursor.register(
                table.rename_columns([f"c{at}" for at in range(table.num_columns)])
            )
            return cursor.hold(
                unpacking(cursor, table.column_names, facts["types"], registered.name)
            )


def _columns(cursor: EngineCursor, known: Mapping[str, Any]) -> list[Column]:
    """Return a table's columns, from the server's answer."""
    return [
        Column(at, name, name, cursor.type_named(type_), not_null, default)
        for at, (name, type_, not_null, default) in enumerate(known["columns"], 1)
    ]


def _widened(cursor: EngineCursor, columns: Sequence[Column], found: Columns) -> list[Column]:
    """Return the columns as they will be once the server has added what was `found`."""
    by_name = {column.name: column for column in columns}
    for name, type_ in found:
        old = by_name.get(name) or Column(len(by_name) + 1, name, name, with_room(type_))
        by_name[name] = replace(old, type=cursor.type_named(widened(old.type, type_).text))
    return list(by_name.values())


def _typed(cursor: EngineCursor, query: str, columns: Sequence[Column]) -> str:
    """Cast these columns here, since the server adds them with the types in which they arrive."""
    types = dict(cursor.columns(query) or ()) if columns else {}
    items = ", ".join(
        f"CAST({cast_unchanged(identifier(c.name), types[c.name], c)} AS {c.type.text})"
        f" AS {identifier(c.name)}"
        for c in columns
    )
    return f"SELECT * REPLACE ({items}) FROM ({query})" if items else query


def _read(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"The data cannot be read: {str(error).partition('. Detail: ')[0]}"
        ) from None


def _ids(scope: _Scope) -> list[str]:
    return [scope.id, scope.outer().id] if scope.outer else [scope.id]
