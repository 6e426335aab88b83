"""Runs Flight SQL's statements, both direct and prepared.

A prepared statement is only stored text, with a description and its bound parameters: each run goes
through the ordinary path for SQL. A session keeps the `MAX_PREPARED` most recently used.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import DataError, ProgrammingError
from skipstone.server.flight.describe import NO_COLUMNS, Description, describe, portable_reader
from skipstone.server.flight.parameters import as_python, as_text
from skipstone.server.flight.transactions import ClientTransactions
from skipstone.server.limits import MAX_PREPARED
from skipstone.server.requests import IsCancelled
from skipstone.server.results import PendingResult
from skipstone.server.session import ServerSession
from skipstone.sql.lexer.parameters import Params, with_casts
from skipstone.statements.context.transaction_scope import TransactionScope


@dataclass
class FlightStatement:
    """A statement from a Flight SQL client, with the parameters that are bound to it.

    Attributes:
        text: The SQL to run. It is `original_text`, with casts for the parameters that are bound as
            text.
        transaction_id: The id from BeginTransaction. If empty, the statement autocommits, or joins
            a transaction that SQL's BEGIN has opened.
        description: Its parameters and its result's schema, once it has been described.
        runs: The parameters, one set for each time that it is to run.
    """

    text: str
    transaction_id: bytes = b""
    description: Description | None = None
    runs: list[Params] = field(default_factory=lambda: [None])

    def __post_init__(self) -> None:
        self.original_text = self.text


class StatementRunner:
    """Runs statements for one Flight call. Prepared ones are stored in the session."""

    def __init__(self, session: ServerSession, is_cancelled: IsCancelled) -> None:
        self._session, self._is_cancelled = session, is_cancelled
        self._prepared: OrderedDict[bytes, FlightStatement]
        self._prepared = session.attachments.setdefault("prepared", OrderedDict())
        self._transactions = ClientTransactions.from_session(session)

    def query(self, statement: FlightStatement) -> PendingResult:
        """Run a statement, and return its result for the client to fetch."""
        with self._session.serving(self._is_cancelled) as request:
            scope, rows, is_lazy = self._scope(statement), None, False
            if len(statement.runs) == 1:
                rows = self._session.backend.sql(scope, statement.text, statement.runs[0]).rows
                is_lazy = rows is not None and rows.is_streaming
                reader = portable_reader(rows) if rows else NO_COLUMNS.empty_table().to_reader()
            else:
                reader = _query_each_set(self._session, scope, statement).to_reader()
            return self._session.results.add(PendingResult(rows, reader, is_lazy, request.elapsed))

    def update(self, statement: FlightStatement) -> int:
        """Run a statement, and return the number of rows that it wrote."""
        with self._session.serving(self._is_cancelled):
            scope = self._scope(statement)
            if len(statement.runs) == 1:
                return max(
                    0, self._session.backend.sql(scope, statement.text, statement.runs[0]).rowcount
                )
            return self._session.backend.sql_many(scope, statement.text, statement.runs)

    def describe(self, statement: FlightStatement) -> Description:
        if statement.description is None:
            with self._session.serving(self._is_cancelled):
                read = partial(describe, text=statement.text)
                scope = self._transactions.scope(
                    self._session, statement.transaction_id, starts=False
                )
                statement.description = scope.inspect(read)
        return statement.description

    def schema(self, statement: FlightStatement) -> pa.Schema:
        if (schema := self.describe(statement).schema) is None:
            raise ProgrammingError("Only running the statement can tell its columns, or its fault.")
        return schema

    def prepare(self, statement: FlightStatement) -> tuple[bytes, Description]:
        """Store a statement, and return its handle and its description."""
        description, handle = self.describe(statement), new_id().encode()
        self._prepared[handle] = statement
        if len(self._prepared) > MAX_PREPARED:
            self._prepared.popitem(last=False)
        return handle, description

    def prepared(self, handle: bytes) -> FlightStatement:
        try:
            self._prepared.move_to_end(handle)
            return self._prepared[handle]
        except KeyError:
            raise ProgrammingError("The prepared statement has been closed.") from None

    def bind(self, handle: bytes, values: pa.Table) -> FlightStatement:
        """Bind each row of `values` as one set of parameters, and return the statement.

        Columns are matched to $names by name if all the names agree, and otherwise by position.
        """
        statement = self.prepared(handle)
        names = self.describe(statement).parameters.names
        if not values.num_columns:
            statement.runs = [None]
            return statement
        if len(names) != values.num_columns:
            raise ProgrammingError(
                f"The statement has {len(names)} parameters, and got {values.num_columns} values."
            )
        given = list(map(fold_case, values.column_names))
        is_named = sorted(given) == sorted(names) and not names[0].isdecimal()
        columns, types = [], {}
        for name, column in zip(names := given if is_named else names, values.columns, strict=True):
            if (found := as_python(column)) is None:
                with self._session.serving(self._is_cancelled):
                    types[name], found = as_text(
                        self._session.backend.connection_state.engine, column
                    )
            columns.append(found)
        statement.text = with_casts(statement.original_text, types)
        statement.runs = [
            list(row) if names[0].isdecimal() else dict(zip(names, row, strict=True))
            for row in zip(*columns, strict=True)
        ]
        return statement

    def close(self, handle: bytes) -> None:
        self._prepared.pop(handle, None)

    def begin(self) -> bytes:
        with self._session.serving(self._is_cancelled):
            return self._transactions.begin(self._session)

    def end(self, transaction_id: bytes, commits: bool) -> None:
        with self._session.serving(self._is_cancelled):
            self._transactions.end(self._session, transaction_id, commits)

    def _scope(self, statement: FlightStatement) -> TransactionScope:
        """Return the scope in which to run a statement.

        Drivers keep a prepared statement past COMMIT, and then mean the transaction that follows.
        """
        id_ = statement.transaction_id
        if id_ and statement.description:  # a prepared statement has been described
            id_ = self._transactions.current(id_)
        return self._transactions.scope(self._session, id_)


def _query_each_set(
    session: ServerSession, scope: TransactionScope, statement: FlightStatement
) -> pa.Table:
    """Run a query for each set of parameters, in one transaction, and return all the rows."""
    is_autocommit, tables = not scope.is_open, []
    if is_autocommit:
        session.backend.sql(scope, "BEGIN", None)
    try:
        for params in statement.runs:
            if rows := session.backend.sql(scope, statement.text, params).rows:
                tables.append(portable_reader(rows).read_all())
        if is_autocommit:
            scope.end(commits=True)
    finally:
        if is_autocommit:
            scope.end_if_open(commits=False)
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
    except pa.ArrowException:
        raise DataError("The results for these parameters differ in their types.") from None
