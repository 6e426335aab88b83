"""Answers the messages of one client that has logged in, on a thread of its own."""

from __future__ import annotations

import logging
import select
from collections.abc import Callable

from skipstone.common.lru import LruCache
from skipstone.errors import Error, InternalError, OperationalError
from skipstone.server.postgres.commands import parse_commands
from skipstone.server.postgres.messages import (
    INT16,
    INT32,
    UINT16,
    Body,
    Channel,
    message,
    report,
    string,
)
from skipstone.server.postgres.prepared import CHANGED_RESULT, Portal, PreparedStatement
from skipstone.server.postgres.results import ResultFormat
from skipstone.server.postgres.runner import Runner, check_room
from skipstone.server.postgres.sqlstates import (
    PROTOCOL_VIOLATION,
    FatalError,
    ProtocolError,
    sqlstate_of,
)
from skipstone.server.session import ServerSession
from skipstone.sql.ast import Statement

_log = logging.getLogger("skipstone.server")

_PARSE_COMPLETE, _BIND_COMPLETE, _CLOSE_COMPLETE = message(b"1"), message(b"2"), message(b"3")
_NO_DATA, _EMPTY_QUERY, _SUSPENDED = message(b"n"), message(b"I"), message(b"s")
_HANGUP = getattr(select, "POLLRDHUP", 0)  # only Linux tells of it before a write fails
_CACHED_SCRIPTS, _LONGEST_CACHED = 256, 4096


class Connection:
    """The message loop of one session.

    After an error in an extended query, all messages up to the next Sync are ignored.
    """

    def __init__(self, session: ServerSession, channel: Channel) -> None:
        self.runner = Runner(session, channel, self._has_left)
        self._session, self._channel = session, channel
        self._is_skipping = self._is_login_checked = False
        self._scripts: LruCache[str, list[Statement]] = LruCache(_CACHED_SCRIPTS)
        self._handlers: dict[bytes, Callable[[Body], object]] = {
            b"B": self._bind,
            b"C": self._close,
            b"D": self._describe,
            b"E": self._execute,
            b"P": self._parse,
        }

    def serve(self) -> None:
        """Answer messages until the client ends the connection."""
        self._ready()
        while (received := self._channel.receive())[0] != b"X":
            kind, body = received
            if not self._is_login_checked and not self._session.is_valid():
                raise FatalError("57P01", "The login has ended. Connect again.")
            self._is_login_checked = True
            if handler := self._handlers.get(kind):
                self._is_skipping = self._is_skipping or not self._attempt(handler, body)
            elif kind == b"S":
                self._ready()
            elif kind == b"H":
                self._channel.flush()
                self._is_login_checked = False
            elif kind == b"Q" and not self._is_skipping:
                self._attempt(self._query, body)
                self._ready()
            elif kind not in b"dcfQ":  # the first three may follow a COPY that has failed
                raise FatalError(PROTOCOL_VIOLATION, f"The server takes no message {kind!r}.")

    def _attempt(self, handler: Callable[[Body], object], body: Body) -> bool:
        """Run a handler, and return whether it succeeded. If not, send its error."""
        try:
            handler(body)
        except (FatalError, EOFError, ConnectionError, TimeoutError):
            raise
        except Exception as error:
            self.runner.transactions.note_failure()
            self._channel.send(error_report("ERROR", error, self._session))
            return False
        return True

    def _ready(self) -> None:
        self._attempt(lambda _: self.runner.finish(), Body(b""))
        self._channel.send(message(b"Z", self.runner.transactions.status))
        self._channel.flush()
        self._is_skipping = self._is_login_checked = False

    def _has_left(self) -> bool:
        poll = select.poll()
        poll.register(self._channel.socket, _HANGUP)
        return bool(poll.poll(0))

    def _statements(self, text: str) -> list[Statement]:
        if (statements := self._scripts.get(text)) is None:
            statements = parse_commands(text)
            if len(text) <= _LONGEST_CACHED:
                self._scripts.put(text, statements)
        return statements

    def _query(self, body: Body) -> None:
        text, runner = body.string(), self.runner
        body.finish()
        runner.close_portal("")
        if not (statements := self._statements(text)):
            self._channel.send(_EMPTY_QUERY)
        for statement in statements:
            runner.start_clock()
            portal = runner.portals[""] = Portal(PreparedStatement(statement))
            runner.run(portal, is_alone=len(statements) == 1)
            if portal.sender:
                self._channel.send(portal.sender.form.description)
            self._send_result(portal, None)
            runner.close_portal("")

    def _parse(self, body: Body) -> None:
        name, text, oids = body.string(), body.string(), body.numbers(INT32)
        body.finish()
        named = self.runner.statements
        if name and name in named:
            raise ProtocolError("42P05", f'A statement "{name}" is already prepared.')
        check_room(named)
        if len(statements := self._statements(text)) > 1:
            raise ProtocolError("42601", "A prepared statement is one statement, not several.")
        named[name] = PreparedStatement(statements[0] if statements else None, oids)
        self._channel.send(_PARSE_COMPLETE)

    def _bind(self, body: Body) -> None:
        name, prepared, runner = body.string(), self._prepared(body.string()), self.runner
        codes, data = body.numbers(INT16), [body.value() for _ in range(body.number(UINT16))]
        result_codes = body.numbers(INT16)
        body.finish()
        if name and name in runner.portals:
            raise ProtocolError("42P03", f'A portal "{name}" already exists.')
        runner.close_portal(name)
        check_room(runner.portals)
        runner.start_clock()
        if None in prepared.types:
            runner.describe(prepared)
        runner.portals[name] = Portal(prepared, prepared.values(codes, data), result_codes)
        self._channel.send(_BIND_COMPLETE)

    def _describe(self, body: Body) -> None:
        kind, name = body.take(1), body.string()
        body.finish()
        if kind == b"S":
            self.runner.start_clock()
            columns = self.runner.describe(prepared := self._prepared(name))
            oids = [INT32.pack(each.oid) for each in prepared.types if each]
            self._channel.send(message(b"t", UINT16.pack(len(oids)), *oids))
            form = ResultFormat(columns, ()) if columns else None
        elif kind == b"P":
            portal = self.runner.portal(name)
            prepared, form = portal.prepared, self._format_of(portal, name)
        else:
            raise ProtocolError(PROTOCOL_VIOLATION, "Only a statement or a portal is described.")
        prepared.promise(form or None)
        self._channel.send(form.description if form else _NO_DATA)

    def _format_of(self, portal: Portal, name: str) -> ResultFormat | None:
        """Return how a portal's rows will be sent. If it is about to run, that tells best."""
        if not (portal.has_run or portal.prepared.may_have_rows):
            return None
        if not portal.has_run and self._channel.comes_next(b"E", string(name)):
            portal.prepared.promise(None)  # the client is about to learn it anew
            self.runner.run(portal, is_alone=self._channel.peek(ahead=1) == b"S")
        if portal.sender:
            return portal.sender.form
        columns = portal.columns if portal.has_run else self.runner.describe(portal.prepared)
        return ResultFormat(columns, portal.codes) if columns else None

    def _execute(self, body: Body) -> None:
        portal, limit = self.runner.portal(body.string()), body.number(INT32)
        body.finish()
        if portal.prepared.statement is None:
            self._channel.send(_EMPTY_QUERY)
            return
        if portal.has_run:
            self.runner.transactions.check_usable()
        else:
            self.runner.run(portal, is_alone=self._channel.peek() == b"S")
        self._send_result(portal, limit if limit > 0 else None)

    def _send_result(self, portal: Portal, limit: int | None) -> None:
        count = self.runner.send_rows(portal, limit) if portal.sender else portal.count
        if portal.sender and count == limit:
            self._channel.send(_SUSPENDED)
            self.runner.start_clock()
        else:
            self._channel.send(message(b"C", string(portal.tag or portal.prepared.tag(count))))

    def _close(self, body: Body) -> None:
        kind, name = body.take(1), body.string()
        body.finish()
        if kind == b"S":
            self.runner.statements.pop(name, None)
        elif kind == b"P":
            self.runner.close_portal(name)
        else:
            raise ProtocolError(PROTOCOL_VIOLATION, "Only a statement or a portal is closed.")
        self._channel.send(_CLOSE_COMPLETE)

    def _prepared(self, name: str) -> PreparedStatement:
        if (found := self.runner.statements.get(name)) is None:
            raise ProtocolError("26000", f'No statement "{name}" is prepared.')
        return found


def error_report(severity: str, error: Exception, session: ServerSession | None) -> bytes:
    """Return an ErrorResponse, without the lake's location. An unexpected error is only logged."""
    if isinstance(error, MemoryError):
        error = OperationalError("Out of memory: the statement needs more than the server allows.")
    if not isinstance(error, Error):
        _log.error("A statement has failed.", exc_info=error)
        error = InternalError("The statement has failed. The server's log says why.")
    text = session.redact(str(error)) if session else str(error)
    routine = "RevalidateCachedQuery" * (text == CHANGED_RESULT)
    return report(severity, sqlstate_of(error), text, routine)
