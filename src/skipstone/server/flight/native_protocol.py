"""The server's side of the native protocol, which Skipstone's own client speaks.

A call is JSON, in a Flight action or, if it carries rows, in the command of a DoPut. The response
is a line of JSON, the *header*, followed by the rows if they are few. `client/protocol.py` has the
details.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import flight

from skipstone.client.protocol import SPLIT, dump, error_kind, from_json, join_split
from skipstone.common.identifiers import Name
from skipstone.engine.results import ArrowRows
from skipstone.errors import Error, NotSupportedError
from skipstone.interop.frames.wire_format import (
    MESSAGE_BYTES,
    ReceivedFrame,
    decoding_query,
    encoding_select,
    needs_encoding,
)
from skipstone.server.flight.uploads import receive
from skipstone.server.requests import IsCancelled, Request
from skipstone.server.results import PendingResult
from skipstone.server.session import ServerSession
from skipstone.server.uploads import SpooledUpload
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult

Call = Mapping[str, Any]


def handle_action(session: ServerSession, body: bytes, is_cancelled: IsCancelled) -> bytes:
    """Run a call that came as a Flight action, and return the response."""
    call = json.loads(body)
    if call["call"] == "interrupt":
        session.interrupt()
        return b""
    return _respond(session, partial(_run_call, session, call), is_cancelled)


def handle_upload(
    session: ServerSession,
    body: bytes,
    stream: flight.MetadataRecordBatchReader,
    is_cancelled: IsCancelled,
) -> bytes:
    """Receive the rows of a call that came as a DoPut, run it, and return the response."""
    call = json.loads(body)
    rows = receive(stream, session, is_cancelled, has_end_mark=True)
    if call["call"] == SPLIT:  # a call too large for one message, whose list came as rows
        return _respond(session, lambda: _run_call(session, join_split(call, rows)), is_cancelled)
    return _respond(session, partial(_run_upload, session, call, rows), is_cancelled)


def _respond(
    session: ServerSession, work: Callable[[], object], is_cancelled: IsCancelled
) -> bytes:
    """Run `work` as one request, and encode its outcome with the session's state.

    An error goes into the response too, since the client must still learn which transactions are
    open.
    """
    try:
        with session.serving(is_cancelled) as request:
            found = work()
            header, rows = (
                _encode_result(session, request, found)
                if isinstance(found, StatementResult)
                else ({"value": found}, b"")
            )
            header["notices"] = list(map(session.redact, request.notices))
    except Error as error:
        header, rows = {"error": [error_kind(error), session.redact(str(error))]}, b""
    return b"".join([dump(header | session.state._asdict()), b"\n", rows])


def _run_call(session: ServerSession, call: Call) -> object:
    backend, scope = session.backend, session.scope(call.get("scopes", [""]))
    match call["call"]:
        case "sql":
            return backend.sql(scope, call["text"], from_json(call["params"]))
        case "sql_many":
            return backend.sql_many(scope, call["text"], from_json(call["runs"]))
        case "write":
            return _write(session, call, from_json(call["rows"]))
        case "columns":
            return scope.inspect(partial(_columns, name=tuple(call["table"])))
        case "compact":
            table, partition = call["table"] and tuple(call["table"]), from_json(call["partition"])
            return backend.compact(scope, call["database"], table, partition, call["strategy"])
        case "check":
            return backend.check(bool(call.get("repair")))
        case "version":
            return backend.version(scope)
    raise NotSupportedError("The server does not know this call. Upgrade it.")


def _run_upload(session: ServerSession, call: Call, rows: pa.Table | SpooledUpload) -> object:
    """Run a call that carries rows: "write" or "register"."""
    backend, data = session.backend, rows
    if "types" in call:  # an encoded data frame; "forms" is the wire name of its dtype metadata
        dtype_metadata = {
            name: json.dumps(dict(json.loads(metadata))) for name, metadata in call["forms"].items()
        }
        data = ReceivedFrame(rows, rows.schema.names, call["types"], dtype_metadata)
    if call["call"] == "write":
        return _write(session, call, data)
    if isinstance(data, ReceivedFrame):
        with backend.connection_state.engine.cursor() as cursor:
            registered = cursor.register(rows)
            data = cursor.arrow(decoding_query(cursor, data.names, data.types, registered.name))
    backend.register(call["table"], data)
    return None


def _write(session: ServerSession, call: Call, data: object) -> StatementResult:
    scope, add_columns = session.scope(call.get("scopes", [""])), bool(call.get("add_columns"))
    return session.backend.write(scope, tuple(call["table"]), data, call["mode"], add_columns)


def _columns(context: TransactionContext, name: Name) -> dict[str, object]:
    """Return what a client needs to parse data for a table: its columns and the time zone.

    There are no columns if the table does not exist. Each column is its name, its type, whether it
    needs a value, and its default.
    """
    found: list[tuple[object, ...]] = []
    if context.namespace.find(name):
        table = context.namespace.table(name)
        merges = bool(
            table.primary_key
            and table.primary_key.engine
            and table.primary_key.engine.merges_columns
        )
        found = [(c.name, c.type.text, c.not_null and not merges, c.default) for c in table.columns]
    return {"columns": found, "timezone": context.engine.expr_settings.timezone}


def _encode_result(
    session: ServerSession, request: Request, result: StatementResult
) -> tuple[dict[str, Any], Any]:
    """Return the header of a result, and its rows as an Arrow stream if they can go with it.

    They can if they are already computed in Arrow, and fit one message. Other rows are retained in
    the session, and the header has the ticket to fetch them with.
    """
    header: dict[str, Any] = {
        "rowcount": result.rowcount,
        "is_text": result.is_text,
        "is_receipt": result.is_receipt,
        "scans": [vars(each) for each in result.scans()],
        "forms": list(result.dtype_metadata().items()),
    }
    if (rows := result.rows) is None:
        return header, b""
    header["types"] = list(map(str, rows.duckdb_types))
    header["timezone"] = session.backend.connection_state.engine.expr_settings.timezone
    is_lazy = rows.is_streaming or not isinstance(rows, ArrowRows)
    if not is_lazy and (table := rows.arrow_table()).get_total_buffer_size() <= MESSAGE_BYTES:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return header, sink.getvalue()
    header["is_packed"] = is_packed = any(needs_encoding(type_) for _, type_ in rows.columns)
    reader = rows.project(encoding_select(rows.columns)) if is_packed else rows.arrow_reader()
    header["ticket"] = session.results.add(
        PendingResult(rows, reader, is_lazy, request.elapsed)
    ).ticket
    return header, b""
