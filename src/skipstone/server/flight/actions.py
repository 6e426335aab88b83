"""The actions of Flight SQL, and Flight's for sessions. Each gives its results' bodies."""

from __future__ import annotations

from collections.abc import Callable

from pyarrow import flight

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.errors import AccessError, Error, ProgrammingError
from skipstone.server.flight import messages
from skipstone.server.flight.statements import FlightStatement, Statements
from skipstone.server.session import ServerSession
from skipstone.sql.quoting import identifier, literal

_COMMIT, _ROLLBACK = 1, 2
_DONE = 1  # cancelled, or closed
_INVALID_NAME, _INVALID_VALUE = 1, 2


def ticket_of(data: bytes) -> str:
    """Skipstone's own client has it bare."""
    is_bare = data.isalnum()
    return (data if is_bare else messages.unpack(data).handle).decode("latin-1")


def _prepare(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    request = messages.unpack(body)
    handle, found = statements.prepare(FlightStatement(request.query, request.transaction_id))
    result = messages.pack(
        "ActionCreatePreparedStatementResult",
        handle=handle,
        dataset_schema=found.schema.serialize().to_pybytes() if found.schema else None,
        parameter_schema=found.parameters.serialize().to_pybytes(),
        is_update=found.is_update,
    )
    return [result]


def _close_prepared(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    statements.close(messages.unpack(body).handle)
    return []


def _begin(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    return [messages.pack("ActionBeginTransactionResult", transaction_id=statements.begin())]


def _end(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    request = messages.unpack(body)
    if request.action not in (_COMMIT, _ROLLBACK):
        raise ProgrammingError("A transaction ends with a commit or a rollback.")
    statements.end(request.transaction_id, request.action == _COMMIT)
    return []


def _cancel_info(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    _cancel(visit, messages.load("CancelFlightInfoRequest", body).info)
    return [messages.dump("Status", status=_DONE)]


def _cancel_query(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    _cancel(visit, messages.unpack(body).info)
    return [messages.pack("ActionCancelQueryResult", status=_DONE)]


def _cancel(visit: ServerSession, info: bytes) -> None:
    for endpoint in flight.FlightInfo.deserialize(info).endpoints:
        visit.results.drop(ticket_of(endpoint.ticket.ticket))


def _get_options(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    found = visit.look(
        lambda session: {
            "catalog": CATALOG,
            "schema": session.namespace.schema_for_new(("",)),
            "timezone": session.engine.expr_settings.timezone,
        }
    )
    options = [{"name": name, "value": {"text": value}} for name, value in found.items()]
    return [messages.dump("Options", options=options)]


def _set_options(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    """Each is a setting of SET. One with no value is reset."""
    errors = []
    for option in messages.load("Options", body).options:
        name, value = fold_case(option.name), option.value
        given = value.flag if value.HasField("flag") else value.text
        text = f"SET {identifier(name)} = {literal(given)}"
        if name == "catalog":
            text = f"USE {identifier(value.text or CATALOG)}"
        elif not value.ListFields():
            text = f"RESET {identifier(name)}"
        try:
            statements.update(FlightStatement(text))
        except Error as error:
            status = _INVALID_NAME if isinstance(error, AccessError) else _INVALID_VALUE
            errors.append({"name": option.name, "error": {"status": status}})
    return [messages.dump("OptionErrors", errors=errors)]


def _close_session(visit: ServerSession, statements: Statements, body: bytes) -> list[bytes]:
    visit.end()
    visit.tidy()
    return [messages.dump("Status", status=_DONE)]


ACTIONS: dict[str, Callable[[ServerSession, Statements, bytes], list[bytes]]] = {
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
