"""The handlers of DoAction: Flight SQL's actions, and Flight's own for sessions.

Each handler takes the body of the action, and returns the bodies of its results.
"""

from __future__ import annotations

from collections.abc import Callable

from pyarrow import flight

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.errors import AccessError, Error, ProgrammingError
from skipstone.server.flight import messages
from skipstone.server.flight.statements import FlightStatement, StatementRunner
from skipstone.server.session import ServerSession
from skipstone.sql.quoting import identifier, literal

_COMMIT, _ROLLBACK = 1, 2
_DONE = 1  # the status CANCELLED, and also CLOSED
_INVALID_NAME, _INVALID_VALUE = 1, 2


def ticket_of(data: bytes) -> str:
    """Return the id of the pending result that a Flight ticket names.

    A Flight SQL client sends a TicketStatementQuery, and Skipstone's own client the bare id.
    """
    is_bare = data.isalnum()  # a packed message has a URL in it
    return (data if is_bare else messages.unpack(data).statement_handle).decode("latin-1")


def _prepare(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    request = messages.unpack(body)
    handle, found = runner.prepare(FlightStatement(request.query, request.transaction_id))
    result = messages.pack(
        "ActionCreatePreparedStatementResult",
        prepared_statement_handle=handle,
        dataset_schema=found.schema.serialize().to_pybytes() if found.schema else None,
        parameter_schema=found.parameters.serialize().to_pybytes(),
        is_update=found.is_update,
    )
    return [result]


def _close_prepared(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    runner.close(messages.unpack(body).prepared_statement_handle)
    return []


def _begin(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    return [messages.pack("ActionBeginTransactionResult", transaction_id=runner.begin())]


def _end(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    request = messages.unpack(body)
    if request.action not in (_COMMIT, _ROLLBACK):
        raise ProgrammingError("A transaction ends with a commit or a rollback.")
    runner.end(request.transaction_id, request.action == _COMMIT)
    return []


def _cancel_info(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    _cancel(session, messages.load("CancelFlightInfoRequest", body).info)
    return [messages.dump("Status", status=_DONE)]


def _cancel_query(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    _cancel(session, messages.unpack(body).info)
    return [messages.pack("ActionCancelQueryResult", result=_DONE)]


def _cancel(session: ServerSession, info: bytes) -> None:
    for endpoint in flight.FlightInfo.deserialize(info).endpoints:
        session.results.drop(ticket_of(endpoint.ticket.ticket))


def _get_options(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    found = session.inspect(
        lambda context: {
            "catalog": CATALOG,
            "schema": context.namespace.schema_for_new(("",)),
            "timezone": context.engine.expr_settings.timezone,
        }
    )
    options = [{"name": name, "value": {"string_value": value}} for name, value in found.items()]
    return [messages.dump("Options", options=options)]


def _set_options(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    """Apply each session option with SET, or with RESET if it has no value."""
    errors = []
    for option in messages.load("Options", body).options:
        name, value = fold_case(option.name), option.value
        given = value.bool_value if value.HasField("bool_value") else value.string_value
        text = f"SET {identifier(name)} = {literal(given)}"
        if name == "catalog":
            text = f"USE {identifier(value.string_value or CATALOG)}"
        elif not value.ListFields():
            text = f"RESET {identifier(name)}"
        try:
            runner.update(FlightStatement(text))
        except Error as error:
            status = _INVALID_NAME if isinstance(error, AccessError) else _INVALID_VALUE
            errors.append({"name": option.name, "error": {"status": status}})
    return [messages.dump("OptionErrors", errors=errors)]


def _close_session(session: ServerSession, runner: StatementRunner, body: bytes) -> list[bytes]:
    session.end()
    session.close_engine_if_idle()
    return [messages.dump("Status", status=_DONE)]


ACTIONS: dict[str, Callable[[ServerSession, StatementRunner, bytes], list[bytes]]] = {
    "BeginTransaction": _begin,
    "CancelFlightInfo": _cancel_info,
    "CancelQuery": _cancel_query,
    "ClosePreparedStatement": _close_prepared,
    "CloseSession": _close_session,
    "CreatePreparedStatement": _prepare,
    "EndTransaction": _end,
    "GetSessionOptions": _get_options,
    "SetSessionOptions": _set_options,
}
