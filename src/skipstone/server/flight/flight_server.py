"""The handlers of Flight's RPCs, which route each call to Flight SQL or the native protocol.

The *native protocol* is that of Skipstone's own client. A Flight SQL query runs in GetFlightInfo as
far as its first rows, and goes on in DoGet as the client fetches the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import flight

from skipstone.client import protocol
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.frames.wire_format import in_messages
from skipstone.server.flight import messages, metadata, native_protocol
from skipstone.server.flight.actions import ACTIONS, ticket_of
from skipstone.server.flight.auth import AuthMiddlewareFactory, Handshake, translating_errors
from skipstone.server.flight.forwarding import Forwarder
from skipstone.server.flight.ingest import ingest
from skipstone.server.flight.statements import FlightStatement, StatementRunner
from skipstone.server.flight.transactions import ClientTransactions
from skipstone.server.flight.uploads import receive
from skipstone.server.results import PendingResult
from skipstone.server.service import Service
from skipstone.server.session import ServerSession
from skipstone.server.uploads import SpooledUpload

T = TypeVar("T")


def _at_its_worker(handler: Callable[..., T]) -> Callable[..., T]:
    """Decorate a handler so that a call whose session is in another worker goes there."""

    @wraps(handler)
    def handle(self: FlightServer, context: Any, *arguments: Any) -> Any:
        if isinstance(other := context.get_middleware("auth").session, Forwarder):
            return getattr(other, handler.__name__)(context, *arguments)
        return handler(self, context, *arguments)

    return handle


class FlightServer(flight.FlightServerBase):  # type: ignore[misc]
    """The Flight service. It serves on its worker's Unix socket as soon as it is made.

    Clients reach it only through the relay, the proxy process that limits the size of messages. In
    the handlers, `context` is PyArrow's call context.
    """

    def __init__(self, service: Service) -> None:
        super().__init__(
            flight.Location.for_grpc_unix(
                service.worker.socket_path("flight", service.worker.number)
            ),
            auth_handler=Handshake(),
            middleware={"auth": AuthMiddlewareFactory(service)},
        )

    @_at_its_worker
    def get_flight_info(self, context: Any, descriptor: Any) -> flight.FlightInfo:
        with translating_errors(session := _session_of(context)):
            if metadata.is_metadata(command := _command(descriptor)):
                reader = session.inspect(partial(metadata.run_command, command=command)).to_reader()
                pending = session.results.add(PendingResult(None, reader, is_lazy=False, seconds=0))
            else:
                statements = StatementRunner(session, context.is_cancelled)
                pending = statements.query(_query(statements, command))
            ticket = messages.pack("TicketStatementQuery", statement_handle=pending.ticket.encode())
            endpoints = [flight.FlightEndpoint(ticket, [])]
            return flight.FlightInfo(pending.schema, descriptor, endpoints, ordered=True)

    @_at_its_worker
    def get_schema(self, context: Any, descriptor: Any) -> flight.SchemaResult:
        with translating_errors(session := _session_of(context)):
            if metadata.is_metadata(command := _command(descriptor)):
                schema = session.inspect(partial(metadata.run_command, command=command)).schema
            else:
                statements = StatementRunner(session, context.is_cancelled)
                schema = statements.schema(_query(statements, command))
            return flight.SchemaResult(schema)

    @_at_its_worker
    def do_get(self, context: Any, ticket: Any) -> flight.FlightDataStream:
        def batches() -> Iterator[pa.RecordBatch]:
            try:
                with translating_errors(session):
                    for batch in session.batches(pending, context.is_cancelled):
                        yield from in_messages(batch)
            finally:
                session.results.drop(pending.ticket)

        with translating_errors(session := _session_of(context)):
            pending = session.results.get(ticket_of(ticket.ticket))
            pending.is_streaming_out = True
            return flight.GeneratorStream(pending.schema, batches())

    @_at_its_worker
    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        with translating_errors(session := _session_of(context)):
            if (body := descriptor.command or b"").startswith(protocol.MARK):
                body = body.removeprefix(protocol.MARK)
                writer.write(
                    native_protocol.handle_upload(session, body, reader, context.is_cancelled)
                )
            else:
                writer.write(_put(session, context, _command(descriptor), reader))

    @_at_its_worker
    def do_action(self, context: Any, action: Any) -> list[bytes]:
        with translating_errors(session := _session_of(context)):
            body = action.body.to_pybytes()
            if action.type == protocol.ACTION:
                return [native_protocol.handle_action(session, body, context.is_cancelled)]
            if action.type not in ACTIONS:
                raise NotSupportedError(f"The server has no action {action.type[:80]!r}.")
            return ACTIONS[action.type](
                session, StatementRunner(session, context.is_cancelled), body
            )

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return [(name, "") for name in ACTIONS]

    def list_flights(self, context: Any, criteria: bytes) -> list[flight.FlightInfo]:
        return []


def _session_of(context: Any) -> ServerSession:
    session: ServerSession = context.get_middleware("auth").session
    return session


def _command(descriptor: Any) -> Any:
    return messages.unpack(descriptor.command or b"")


def _query(statements: StatementRunner, command: Any) -> FlightStatement:
    """Return the statement that a query command contains, or refers to by its handle."""
    match messages.name_of(command):
        case "CommandStatementQuery":
            return FlightStatement(command.query, command.transaction_id)
        case "CommandPreparedStatementQuery":
            return statements.prepared(command.prepared_statement_handle)
    raise ProgrammingError(f"{messages.name_of(command)} is no query.")


def _put(session: ServerSession, context: Any, command: Any, reader: Any) -> bytes:
    """Handle a DoPut of Flight SQL: an update, a binding of parameters, or an ingestion."""
    statements, name = StatementRunner(session, context.is_cancelled), messages.name_of(command)
    has_end_mark = context.get_middleware("auth").is_forwarded
    arriving = partial(receive, reader, session, context.is_cancelled, has_end_mark)
    match name:
        case "CommandStatementUpdate":
            count = statements.update(FlightStatement(command.query, command.transaction_id))
        case "CommandPreparedStatementUpdate":
            count = statements.update(
                statements.bind(command.prepared_statement_handle, _in_memory(arriving()))
            )
        case "CommandPreparedStatementQuery":
            statements.bind(command.prepared_statement_handle, _in_memory(arriving()))
            return messages.dump(
                "DoPutPreparedStatementResult",
                prepared_statement_handle=command.prepared_statement_handle,
            )
        case "CommandStatementIngest":
            rows = arriving()
            with session.serving(context.is_cancelled):
                count = ingest(session, ClientTransactions.from_session(session), command, rows)
        case _:
            raise ProgrammingError(f"{name} takes no rows.")
    return messages.dump("DoPutUpdateResult", record_count=count)


def _in_memory(values: pa.Table | SpooledUpload) -> pa.Table:
    if isinstance(values, SpooledUpload):
        raise NotSupportedError("Parameters can have at most 32 MB. Use bulk ingestion.")
    return values
