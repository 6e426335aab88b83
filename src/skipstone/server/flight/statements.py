"""Flight SQL's statements: plain and prepared, in transactions or alone."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from skipstone.common.identifiers import fold_case, new_id
from skipstone.engine.private_api import Params
from skipstone.errors import DataError, ProgrammingError
from skipstone.server.flight.describe import NOTHING, Description, describe, reader_of
from skipstone.server.flight.parameters import as_text, exact
from skipstone.server.flight.transactions import Transactions
from skipstone.server.limits import MAX_PREPARED
from skipstone.server.requests import IsCancelled
from skipstone.server.results import PendingResult
from skipstone.server.session import ServerSession
from skipstone.sql.lexer.parameters import with_casts
from skipstone.statements.context.transaction_scope import TransactionScope


@dataclass
class FlightStatement:
    """`runs` has the values of its parameters, for each time that it is to run.

    Its `text` is as it was `written`, with casts for the values that are given as text.
    """

    text: str
    transaction_id: bytes = b""
    description: Description | None = None
    runs: list[Params] = field(default_factory=lambda: [None])

    def __post_init__(self) -> None:
        self.written = self.text


class Statements:
    """Those of one call. The session keeps the prepared ones."""

    def __init__(self, visit: ServerSession, is_cancelled: IsCancelled) -> None:
        self._visit, self._is_cancelled = visit, is_cancelled
        self._prepared: OrderedDict[bytes, FlightStatement]
        self._prepared = visit.notes.setdefault("prepared", OrderedDict())
        self._transactions = Transactions.of(visit)

    def query(self, statement: FlightStatement) -> PendingResult:
        with self._visit.working(self._is_cancelled) as request:
            scope, rows, is_lazy = self._scope(statement), None, False
            if len(statement.runs) == 1:
                rows = self._visit.backend.sql(scope, statement.text, statement.runs[0]).rows
                is_lazy = rows is not None and rows.is_streaming
                reader = reader_of(rows) if rows else NOTHING.empty_table().to_reader()
            else:
                reader = _for_each(self._visit, scope, statement).to_reader()
            return self._visit.results.add(PendingResult(rows, reader, is_lazy, request.elapsed))

    def update(self, statement: FlightStatement) -> int:
        """It counts the rows written."""
        with self._visit.working(self._is_cancelled):
            scope = self._scope(statement)
            if len(statement.runs) == 1:
                return max(
                    0, self._visit.backend.sql(scope, statement.text, statement.runs[0]).rowcount
                )
            return self._visit.backend.sql_many(scope, statement.text, statement.runs)

    def describe(self, statement: FlightStatement) -> Description:
        if statement.description is None:
            with self._visit.working(self._is_cancelled):
                question = partial(describe, text=statement.text)
                scope = self._transactions.scope(
                    self._visit, statement.transaction_id, starts=False
                )
                statement.description = scope.look(question)
        return statement.description

    def schema(self, statement: FlightStatement) -> pa.Schema:
        if (schema := self.describe(statement).schema) is None:
            raise ProgrammingError("Only running the statement can tell its columns, or its fault.")
        return schema

    def prepare(self, statement: FlightStatement) -> tuple[bytes, Description]:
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
        """Columns go to $names by name, if they all have one, and otherwise by position."""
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
            if (found := exact(column)) is None:
                with self._visit.working(self._is_cancelled):
                    types[name], found = as_text(
                        self._visit.backend.connection_state.engine, column
                    )
            columns.append(found)
        statement.text = with_casts(statement.written, types)
        statement.runs = [
            list(row) if names[0].isdecimal() else dict(zip(names, row, strict=True))
            for row in zip(*columns, strict=True)
        ]
        return statement

    def close(self, handle: bytes) -> None:
        self._prepared.pop(handle, None)

    def begin(self) -> bytes:
        with self._visit.working(self._is_cancelled):
            return self._transactions.begin(self._visit)

    def end(self, transaction_id: bytes, commits: bool) -> None:
        with self._visit.working(self._is_cancelled):
            self._transactions.end(self._visit, transaction_id, commits)

    def _scope(self, statement: FlightStatement) -> TransactionScope:
        """Drivers keep a prepared statement past COMMIT, and mean the transaction that follows."""
        id_ = statement.transaction_id
        if id_ and statement.description:
            id_ = self._transactions.current(id_)
        return self._transactions.scope(self._visit, id_)


def _for_each(
    visit: ServerSession, scope: TransactionScope, statement: FlightStatement
) -> pa.Table:
    """The rows of all its runs, which are one transaction."""
    is_alone, tables = not scope.is_open, []
    if is_alone:
        visit.backend.sql(scope, "BEGIN", None)
    try:
        for params in statement.runs:
            if rows := visit.backend.sql(scope, statement.text, params).rows:
                tables.append(reader_of(rows).read_all())
        if is_alone:
            scope.end(commits=True)
    finally:
        if is_alone:
            scope.end_if_open(commits=False)
    try:
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
    except pa.ArrowException:
        raise DataError("The results for these parameters differ in their types.") from None
