"""The calls of Flight. A query runs in GetFlightInfo as far as its first rows, and on in DoGet."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import flight

from skipstone.client import protocol
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.frames.wire_format import in_messages
from skipstone.server.flight import messages, metadata, native_protocol
from skipstone.server.flight.actions import ACTIONS, ticket_of
from skipstone.server.flight.auth import AuthMiddlewareFactory, Handshake, told
from skipstone.server.flight.ingest import ingest
from skipstone.server.flight.statements import FlightStatement, Statements
from skipstone.server.flight.transactions import Transactions
from skipstone.server.flight.uploads import SpooledUpload, receive
from skipstone.server.results import PendingResult
from skipstone.server.service import Service
from skipstone.server.session import ServerSession


class Endpoint(flight.FlightServerBase):  # type: ignore[misc]
    """It serves from when it is made, on the Unix socket at `path`."""

    def __init__(self, service: Service, path: str) -> None:
        super().__init__(
            flight.Location.for_grpc_unix(path),
            auth_handler=Handshake(),
            middleware={"gate": AuthMiddlewareFactory(service)},
        )

    def get_flight_info(self, context: Any, descriptor: Any) -> flight.FlightInfo:
        with told(visit := _visit(context)):
            if metadata.is_metadata(command := _command(descriptor)):
                reader = visit.look(partial(metadata.answer, command=command)).to_reader()
                kept = visit.results.add(PendingResult(None, reader, is_lazy=False, seconds=0))
            else:
                statements = Statements(visit, context.is_cancelled)
                kept = statements.query(_query(statements, command))
            ticket = messages.pack("TicketStatementQuery", handle=kept.ticket.encode())
            endpoints = [flight.FlightEndpoint(ticket, [])]
            return flight.FlightInfo(kept.schema, descriptor, endpoints, ordered=True)

    def get_schema(self, context: Any, descriptor: Any) -> flight.SchemaResult:
        with told(visit := _visit(context)):
            if metadata.is_metadata(command := _command(descriptor)):
                schema = visit.look(partial(metadata.answer, command=command)).schema
            else:
                statements = Statements(visit, context.is_cancelled)
                schema = statements.schema(_query(statements, command))
            return flight.SchemaResult(schema)

    def do_get(self, context: Any, ticket: Any) -> flight.FlightDataStream:
        def batches() -> Iterator[pa.RecordBatch]:
            try:
                with told(visit):
                    for batch in visit.batches(kept, context.is_cancelled):
                        yield from in_messages(batch)
            finally:
                visit.results.drop(kept.ticket)

        with told(visit := _visit(context)):
            kept = visit.results.get(ticket_of(ticket.ticket))
            kept.is_taken = True
            return flight.GeneratorStream(kept.schema, batches())

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        with told(visit := _visit(context)):
            if (body := descriptor.command or b"").startswith(protocol.MARK):
                body = body.removeprefix(protocol.MARK)
                writer.write(
                    native_protocol.answer_upload(visit, body, reader, context.is_cancelled)
                )
            else:
                writer.write(_put(visit, context, _command(descriptor), reader))

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        with told(visit := _visit(context)):
            body = action.body.to_pybytes()
            if action.type == protocol.ACTION:
                return [native_protocol.answer(visit, body, context.is_cancelled)]
            if action.type not in ACTIONS:
                raise NotSupportedError(f"The server has no action {action.type[:80]!r}.")
            return ACTIONS[action.type](visit, Statements(visit, context.is_cancelled), body)

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(name, "") for name in ACTIONS]

    def list_flights(self, context: Any, criteria: bytes) -> list[flight.FlightInfo]:
        return []


def _visit(context: Any) -> ServerSession:
    visit: ServerSession = context.get_middleware("gate").visit
    return visit


def _command(descriptor: Any) -> Any:
    return messages.unpack(descriptor.command or b"")


def _query(statements: Statements, command: Any) -> FlightStatement:
    match messages.name_of(command):
        case "CommandStatementQuery":
            return FlightStatement(command.query, command.transaction_id)
        case "CommandPreparedStatementQuery":
            return statements.prepared(command.handle)
    raise ProgrammingError(f"{messages.name_of(command)} is no query.")


def _put(visit: ServerSession, context: Any, command: Any, reader: Any) -> bytes:
    statements, name = Statements(visit, context.is_cancelled), messages.name_of(command)
    arriving = partial(receive, reader, visit, context.is_cancelled)
    match name:
        case "CommandStatementUpdate":
            count = statements.update(FlightStatement(command.query, command.transaction_id))
        case "CommandPreparedStatementUpdate":
            count = statements.update(statements.bind(command.handle, _held(arriving())))
        case "CommandPreparedStatementQuery":
            statements.bind(command.handle, _held(arriving()))
            return messages.dump("DoPutPreparedStatementResult", handle=command.handle)
        case "CommandStatementIngest":
            rows = arriving()
            with visit.working(context.is_cancelled):
                count = ingest(visit, Transactions.of(visit), command, rows)
        case _:
            raise ProgrammingError(f"{name} takes no rows.")
    return messages.dump("DoPutUpdateResult", record_count=count)


def _held(values: pa.Table | SpooledUpload) -> pa.Table:
    if isinstance(values, SpooledUpload):
        raise NotSupportedError("Parameters can have at most 32 MB. Use bulk ingestion.")
    return values
