"""Runs one connection's statements on its session, and sends their rows."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import pyarrow as pa

from skipstone.engine.cursor import Columns
from skipstone.errors import AccessError, NotSupportedError, ProgrammingError
from skipstone.model.values.types import VARCHAR
from skipstone.server import uploads
from skipstone.server.description import Signature, signature_of
from skipstone.server.limits import MAX_PREPARED
from skipstone.server.postgres import commands, copy_in, settings
from skipstone.server.postgres.copy_format import BINARY_SIGNATURE, CopyFormat
from skipstone.server.postgres.messages import INT16, Channel, message, report, string
from skipstone.server.postgres.pg_catalog.database import CatalogDatabase
from skipstone.server.postgres.prepared import Portal, PreparedStatement
from skipstone.server.postgres.results import ResultFormat, RowSender
from skipstone.server.postgres.sqlstates import PROTOCOL_VIOLATION, QUERY_CANCELED, ProtocolError
from skipstone.server.postgres.transactions import Transactions
from skipstone.server.postgres.values import pg_types, row_messages
from skipstone.server.requests import Request
from skipstone.server.session import ServerSession
from skipstone.sql import ast_statements as st
from skipstone.sql.parser.session import Deallocate
from skipstone.sql.quoting import literal
from skipstone.statements import dispatch
from skipstone.statements.admin.settings import SKIPSTONE_SETTINGS
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.store.backend.file_handles import FileHandle

_BUFFER_BYTES = 256 << 10
_LAKE_SETTINGS = (*settings.OF_THE_LAKE, *SKIPSTONE_SETTINGS)


class Runner:
    """One connection's statements, portals, parameters and transaction.

    Args:
        has_left: Whether the client has closed its socket, which cancels what is running.

    Attributes:
        statements: The prepared statements, by name. The unnamed one is "", and so is the portal.
        portals: The portals, and so the cursors, by name.
    """

    def __init__(
        self, session: ServerSession, channel: Channel, has_left: Callable[[], bool]
    ) -> None:
        self.session, self._channel, self._has_left = session, channel, has_left
        self.settings, self.transactions = settings.Settings(), Transactions(session)
        self.statements: dict[str, PreparedStatement] = {}
        self.portals: dict[str, Portal] = {}
        self._at_login: dict[str, str] = {}
        self._deadline = 0.0
        self._is_asked_to_cancel = False
        self._reported: dict[str, str] = {}

    def configure(self, parameters: dict[str, str]) -> None:
        """Apply the parameters of the login, which become those that RESET returns to."""
        with self._serving():
            for name, value in parameters.items():
                if settings.is_own(name):
                    self.settings.set(name, value)
                else:
                    self._at_login[name] = value
            self.settings.at_login = dict(self.settings.values)
            self._apply_login_settings()
            self._report_parameters()

    def cancel(self) -> None:
        """Stop the statement that is running or being sent, if any. Any thread may call this."""
        self._is_asked_to_cancel = True

    def start_clock(self) -> None:
        """Forget any earlier cancellation, and start the time of a statement."""
        self._is_asked_to_cancel = False
        self._deadline = self.settings.timeout and time.monotonic() + self.settings.timeout

    def describe(self, prepared: PreparedStatement) -> Columns | None:
        """Settle the types of a statement's parameters, and return its columns if it has any."""
        if prepared.signature is None:
            with self._serving():
                self.transactions.scope.inspect(partial(self._bind, prepared))
        assert prepared.signature is not None
        return prepared.signature.columns

    def run(self, portal: Portal, is_alone: bool) -> None:
        """Run a portal's statement as far as its first rows.

        Args:
            is_alone: Whether no other statement follows before the next ReadyForQuery.
        """
        statement, portal.has_run = portal.prepared.runnable, True
        if not (isinstance(statement, st.EndTransaction) or _rolls_back(statement)):
            self.transactions.check_usable()
        match statement:
            case commands.CopyIn():
                portal.count = self._copy_in(statement, is_alone)
            case commands.CopyOut():
                portal.count = self._copy_out(statement, is_alone)
            case _:
                with self._serving() as request:
                    self._run(portal, statement, is_alone)
                    portal.seconds = request.elapsed
                    self._start_sending(portal, portal.prepared, portal.codes)

    def send_rows(self, portal: Portal, limit: int | None) -> int:
        """Send up to `limit` rows of a portal that has run, and return their number."""
        if isinstance(fetch := portal.prepared.statement, commands.Fetch):
            limit = min((each for each in (limit, fetch.count) if each is not None), default=None)
        assert portal.sender is not None
        return portal.sender.send(self._channel, limit, self._is_cancelled)

    def finish(self) -> None:
        """End the implicit transaction, if any, as before ReadyForQuery."""
        try:
            if self.transactions.is_implicit:
                with self._serving():
                    self.transactions.end(commits=True)
        finally:
            if self.portals and self.transactions.status == b"I":
                self._close_portals(even_held=False)

    def portal(self, name: str) -> Portal:
        if (found := self.portals.get(name)) is None:
            raise ProtocolError("34000", f'There is no portal or cursor "{name}".')
        return found

    def close_portal(self, name: str) -> None:
        portal = self.portals.pop(name, None)
        if portal and not isinstance(portal.prepared.statement, commands.Fetch):
            portal.close()

    @contextmanager
    def _serving(self) -> Iterator[Request]:
        with self.session.serving(self._is_cancelled) as request:
            yield request
        for notice in request.notices if self.settings.shows_warnings else ():
            self._channel.send(report("WARNING", "01000", self.session.redact(notice)))

    def _is_cancelled(self) -> bool:
        is_overdue = 0 < self._deadline < time.monotonic()
        return self._is_asked_to_cancel or is_overdue or self._has_left()

    @cached_property
    def _catalog(self) -> CatalogDatabase:
        return CatalogDatabase(self.session, self.settings)

    def _bind(self, prepared: PreparedStatement, context: TransactionContext) -> None:
        def signature(text: str) -> Signature:
            match statement := next(iter(commands.parse_commands(text)), None):
                case commands.ShowParameter():
                    return Signature([(statement.name, VARCHAR)], {})
                case commands.Fetch():
                    return Signature(self.portal(statement.name).columns, {})
                case commands.DeclareCursor():
                    return signature_of(context, statement.query, prepared.known_types())._replace(
                        columns=None
                    )
                case st.Query() if self._reads_catalog(prepared, context):
                    return self._catalog.signature(context, statement.text)
                case st.Statement() if prepared.may_have_rows or statement.takes_parameters:
                    return signature_of(context, statement, prepared.known_types())
            return Signature(None, {})

        if prepared.statement is None:
            prepared.signature = Signature(None, {})
        elif None in prepared.types:
            if (text := prepared.text_for_inference()) != prepared.statement.text:
                with suppress(ProgrammingError):  # the rewritten text may not be valid
                    prepared.adopt_types(signature(text).parameters)
            if None in prepared.types:
                prepared.adopt_types((found := signature(prepared.typed_text())).parameters)
                if not prepared.may_have_rows:  # with no columns to type, one binding is enough
                    prepared.signature = found
        prepared.types = [each or pg_types.TEXT for each in prepared.types]
        prepared.signature = prepared.signature or signature(prepared.typed_text())

    def _reads_catalog(self, prepared: PreparedStatement, context: TransactionContext) -> bool:
        text = prepared.statement.text if prepared.statement else ""
        prepared.reads_catalog = prepared.may_read_catalog and self._catalog.answers(context, text)
        return prepared.reads_catalog

    def _run(self, portal: Portal, statement: st.Statement, is_alone: bool) -> None:
        transactions, ended = self.transactions, self.transactions.ended
        match statement:
            case st.Query():
                self._run_on_lake(portal, statement, is_alone)
            case st.Begin():
                read_only = statement.read_only
                transactions.begin(self.settings.read_only if read_only is None else read_only)
            case st.EndTransaction():
                portal.tag = "COMMIT" if transactions.end(statement.commits) else "ROLLBACK"
            case st.Savepoint():
                close_newer = partial(self._close_newer_portals, set(self.portals.values()))
                transactions.use_savepoint(statement.verb, statement.name, close_newer)
            case commands.SetTransaction(read_only=read_only):
                if read_only is not None:
                    transactions.set_access(read_only)
            case commands.SetParameter(name=name):
                self.settings.set(name, statement.value)
                if not name:
                    self._reset_lake_settings()
            case commands.ShowParameter(name=name):
                engine = self.session.backend.connection_state.engine
                value = transactions.scope.inspect(self._catalog.parameters)[name]
                portal.rows = engine.constant_rows({name: VARCHAR}, [(value,)])
            case commands.Discard():
                self._discard()
            case commands.DeclareCursor():
                self._declare(statement, portal)
            case commands.Fetch(name=name):
                self._fetch(self.portal(name), portal)
            case commands.CloseCursor(name=None):
                self._close_portals(even_held=True)
            case commands.CloseCursor(name=str(name)):
                self.portal(name)
                self.close_portal(name)
            case commands.Unlisten():
                pass
            case _:
                self._run_on_lake(portal, statement, is_alone)
        if isinstance(statement, Deallocate):
            gone = [statement.name] if statement.name else [*filter(None, self.statements)]
            for each in gone:
                self.statements.pop(each, None)
        if isinstance(statement, st.Set | commands.SetParameter | commands.Discard):
            self._report_parameters()
        if transactions.ended != ended:
            self._close_portals(even_held=False)

    def _run_on_lake(self, portal: Portal, statement: st.Statement, is_alone: bool) -> None:
        prepared, transactions = portal.prepared, self.transactions
        transactions.before_statement(is_alone, self.settings.read_only)
        scope = transactions.scope
        if prepared.may_read_catalog and scope.inspect(partial(self._reads_catalog, prepared)):
            query = partial(self._catalog.query, text=statement.text, params=portal.params)
            portal.rows = scope.inspect(query)
            return
        if prepared.names_the_user:
            raise NotSupportedError(
                "Only a query without the lake's tables knows current_user. Give the name instead."
            )
        result = dispatch.run_statement(scope, statement, portal.params)
        portal.count = result.rowcount
        if prepared.may_have_rows and not result.is_receipt:
            portal.rows = result.rows

    def _close_newer_portals(self, older: set[Portal]) -> None:
        """Close the portals since a savepoint, but for that of the ROLLBACK TO which is running."""
        for name, portal in list(self.portals.items()):
            if portal not in older and not _rolls_back(portal.prepared.statement):
                self.close_portal(name)

    def _start_sending(
        self, portal: Portal, prepared: PreparedStatement, codes: Sequence[int]
    ) -> None:
        if rows := portal.rows:
            form = prepared.format_of(rows, codes)
            portal.sender, portal.rows = RowSender(self.session, rows, form, portal.seconds), None

    def _declare(self, statement: commands.DeclareCursor, portal: Portal) -> None:
        """Run a cursor's query. How its rows are encoded is left to the first FETCH."""
        if statement.name in self.portals:
            raise ProtocolError("42P03", f'A cursor "{statement.name}" is already open.')
        if self.transactions.status == b"I" and not statement.is_held:
            raise ProtocolError("25P01", "A cursor needs a transaction, or WITH HOLD.")
        check_room(self.portals)
        cursor = Portal(PreparedStatement(statement.query), portal.params, has_run=True)
        cursor.codes, cursor.is_held = [1] * statement.is_binary, statement.is_held
        self._run_on_lake(cursor, statement.query, is_alone=True)
        cursor.declared_in = None if self.transactions.status == b"I" else self.transactions.ended
        self.portals[statement.name] = cursor

    def _fetch(self, cursor: Portal, portal: Portal) -> None:
        self._start_sending(cursor, cursor.prepared, codes := list(portal.codes or cursor.codes))
        if (sender := cursor.sender) is None:
            raise ProtocolError("55000", "The portal has no rows to fetch.")
        if sender.form.are_binary != ResultFormat(sender.form.columns, codes).are_binary:
            raise NotSupportedError("All of a cursor's rows are fetched in one format.")
        portal.sender = sender

    def _close_portals(self, even_held: bool) -> None:
        """Close the portals, but for the cursors WITH HOLD whose transactions have committed."""
        for name, portal in list(self.portals.items()):
            if portal.declared_in == self.transactions.last_committed:
                portal.declared_in = None
            if even_held or not portal.is_held or portal.declared_in is not None:
                self.close_portal(name)

    def _copy_out(self, statement: commands.CopyOut, is_alone: bool) -> int:
        format, portal = statement.format, Portal(PreparedStatement(statement.query))
        with self._serving() as request:
            self._run_on_lake(portal, statement.query, is_alone)
            assert portal.rows is not None
            form = ResultFormat(portal.rows.columns, [format.is_binary])
            sender = RowSender(self.session, portal.rows, form, request.elapsed, format.messages)
        try:
            self._start_copy(b"H", format, len(form.columns))
            if format.is_binary:
                self._channel.send(message(b"d", BINARY_SIGNATURE, bytes(8)))
            elif format.header:
                names = [pa.array([name]) for name, _ in form.columns]
                self._channel.send(row_messages.data_of(format.messages(names)))
            count = sender.send(self._channel, None, self._is_cancelled)
        finally:
            sender.close()
        self._channel.send(message(b"d", INT16.pack(-1)) * format.is_binary + message(b"c"))
        return count

    def _copy_in(self, statement: commands.CopyIn, is_alone: bool) -> int:
        """Receive all the data, and only then write it, as for any upload."""
        with self._serving():
            target = partial(uploads.columns_to_fill, name=statement.table, names=statement.columns)
            columns = self.transactions.scope.inspect(target)
        self._start_copy(b"G", statement.format, len(columns))
        self._channel.flush()
        spool = self.session.tenant.lake.storage.scratch.create_unnamed()
        with io.BufferedWriter(FileHandle(spool), _BUFFER_BYTES) as file:
            file.writelines(self._copy_data())
        with self._serving(), io.BufferedReader(FileHandle(spool), _BUFFER_BYTES) as data:
            batches = copy_in.read_batches(data, statement.format, columns)
            rows = uploads.collected(self.session, copy_in.schema_for(columns), batches)
            self.transactions.before_statement(is_alone, self.settings.read_only)
            return uploads.append(self.session, self.transactions.scope, statement.table, rows)

    def _start_copy(self, kind: bytes, format: CopyFormat, width: int) -> None:
        codes = INT16.pack(format.is_binary) * width
        self._channel.send(message(kind, bytes([format.is_binary]), INT16.pack(width), codes))

    def _copy_data(self) -> Iterator[bytes]:
        while (received := self._channel.receive())[0] != b"c":
            kind, body = received
            if kind == b"f":
                raise ProtocolError(QUERY_CANCELED, f"The client gave up COPY: {body.string()}")
            if kind not in b"dHS":
                raise ProtocolError(PROTOCOL_VIOLATION, "Only data may be sent during a COPY.")
            yield body.data if kind == b"d" else b""

    def _discard(self) -> None:
        """Return to the state after the login."""
        if self.transactions.status != b"I":
            raise NotSupportedError("DISCARD ALL cannot run inside a transaction.")
        self._close_portals(even_held=True)
        self.statements.clear()
        self.settings.set("", None)
        self.session.renew_backend()
        self._apply_login_settings()

    def _reset_lake_settings(self) -> None:
        if self.session.backend.connection_state.has_changed_settings:
            for name in _LAKE_SETTINGS:
                self.session.backend.sql(self.transactions.scope, f"RESET {name}", None)
            self._apply_login_settings()

    def _apply_login_settings(self) -> None:
        for name, value in self._at_login.items():
            if name not in _LAKE_SETTINGS:
                raise AccessError(f'A login cannot set "{name[:80]}".')
            self.session.backend.sql(
                self.transactions.scope, f"SET {name} = {literal(value)}", None
            )

    def _report_parameters(self) -> None:
        """Send a ParameterStatus for each reported parameter that has changed."""
        zone = self.session.backend.connection_state.engine.expr_settings.timezone
        now = self.settings.reported() | {"TimeZone": zone}
        for name, value in now.items():
            if self._reported.get(name) != value:
                self._channel.send(message(b"S", string(name), string(value)))
        self._reported = now


def _rolls_back(statement: st.Statement | None) -> bool:
    return isinstance(statement, st.Savepoint) and statement.verb == "ROLLBACK"


def check_room(named: dict[str, Portal] | dict[str, PreparedStatement]) -> None:
    if len(named) >= MAX_PREPARED:
        raise ProtocolError("54000", f"A session can have {MAX_PREPARED} of these. Close some.")
