"""Answers Skipstone's own client. client/protocol.py says how."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import flight

from skipstone.client.protocol import SPLIT, dump, joined, kind_of, untagged
from skipstone.common.identifiers import Name
from skipstone.engine.results import ArrowRows
from skipstone.errors import Error, NotSupportedError
from skipstone.interop.frames.wire_format import (
    MESSAGE_BYTES,
    ReceivedFrame,
    needs_packing,
    packing,
    unpacking,
)
from skipstone.server.flight.uploads import SpooledUpload, receive
from skipstone.server.requests import IsCancelled, Request
from skipstone.server.results import PendingResult
from skipstone.server.session import ServerSession
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult

Call = Mapping[str, Any]


def answer(visit: ServerSession, body: bytes, is_cancelled: IsCancelled) -> bytes:
    call = json.loads(body)
    if call["call"] == "interrupt":
        visit.interrupt()
        return b""
    return _answer(visit, partial(_run, visit, call), is_cancelled)


def answer_upload(
    visit: ServerSession,
    body: bytes,
    stream: flight.MetadataRecordBatchReader,
    is_cancelled: IsCancelled,
) -> bytes:
    call = json.loads(body)
    rows = receive(stream, visit, is_cancelled, is_marked=True)
    if call["call"] == SPLIT:
        return _answer(visit, lambda: _run(visit, joined(call, rows)), is_cancelled)
    return _answer(visit, partial(_take, visit, call, rows), is_cancelled)


def _answer(visit: ServerSession, work: Callable[[], object], is_cancelled: IsCancelled) -> bytes:
    """An error is part of it, since the client must still learn which transactions are open."""
    try:
        with visit.working(is_cancelled) as request:
            found = work()
            facts, rows = (
                _sent(visit, request, found)
                if isinstance(found, StatementResult)
                else ({"value": found}, b"")
            )
            facts["notices"] = list(map(visit.without_place, request.notices))
    except Error as error:
        facts, rows = {"error": [kind_of(error), visit.without_place(str(error))]}, b""
    return b"".join([dump(facts | visit.state._asdict()), b"\n", rows])


def _run(visit: ServerSession, call: Call) -> object:
    backend, scope = visit.backend, visit.scope(call.get("scopes", [""]))
    match call["call"]:
        case "sql":
            return backend.sql(scope, call["text"], untagged(call["params"]))
        case "sql_many":
            return backend.sql_many(scope, call["text"], untagged(call["runs"]))
        case "write":
            return _write(visit, call, untagged(call["rows"]))
        case "columns":
            return scope.look(partial(_columns, name=tuple(call["table"])))
        case "compact":
            table, partition = call["table"] and tuple(call["table"]), untagged(call["partition"])
            return backend.compact(scope, call["database"], table, partition, call["strategy"])
        case "check":
            return backend.check()
        case "version":
            return backend.version(scope)
    raise NotSupportedError("The server does not know this call. Upgrade it.")


def _take(visit: ServerSession, call: Call, rows: pa.Table | SpooledUpload) -> object:
    backend, data = visit.backend, rows
    if "types" in call:
        forms = {name: json.dumps(dict(json.loads(form))) for name, form in call["forms"].items()}
        data = ReceivedFrame(rows, rows.schema.names, call["types"], forms)
    if call["call"] == "write":
        return _write(visit, call, data)
    if isinstance(data, ReceivedFrame):
        with backend.connection_state.engine.cursor() as cursor:
            registered = cursor.register(rows)
            data = cursor.arrow(unpacking(cursor, data.names, data.types, registered.name))
    backend.register(call["table"], data)
    return None


def _write(visit: ServerSession, call: Call, data: object) -> StatementResult:
    scope, adds = visit.scope(call.get("scopes", [""])), bool(call.get("add_columns"))
    return visit.backend.write(scope, tuple(call["table"]), data, call["mode"], adds)


def _columns(session: TransactionContext, name: Name) -> dict[str, object]:
    """Those that a file is to fill, if the table exists."""
    found: list[tuple[object, ...]] = []
    if session.namespace.find(name):
        table = session.namespace.table(name)
        merges = bool(table.key and table.key.engine and table.key.engine.merges_columns)
        found = [(c.name, c.type.text, c.not_null and not merges, c.default) for c in table.columns]
    return {"columns": found, "timezone": session.engine.expr_settings.timezone}


def _sent(
    visit: ServerSession, request: Request, outcome: StatementResult
) -> tuple[dict[str, Any], Any]:
    facts: dict[str, Any] = {
        "rowcount": outcome.rowcount,
        "is_text": outcome.is_text,
        "is_receipt": outcome.is_receipt,
        "scans": [vars(each) for each in outcome.scans()],
        "forms": list(outcome.forms().items()),
    }
    if (rows := outcome.rows) is None:
        return facts, b""
    facts["types"] = list(map(str, rows.duckdb_types))
    facts["timezone"] = visit.backend.connection_state.engine.expr_settings.timezone
    is_lazy = rows.is_streaming or not isinstance(rows, ArrowRows)
    if not is_lazy and (table := rows.arrow_table()).get_total_buffer_size() <= MESSAGE_BYTES:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return facts, sink.getvalue()
    facts["is_packed"] = is_packed = any(needs_packing(type_) for _, type_ in rows.columns)
    reader = rows.through(packing(rows.columns)) if is_packed else rows.arrow_reader()
    facts["ticket"] = visit.results.add(
        PendingResult(rows, reader, is_lazy, request.elapsed)
    ).ticket
    return facts, b""
