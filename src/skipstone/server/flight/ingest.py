"""Flight SQL's bulk ingestion, CommandStatementIngest: writes uploaded rows to a table.

An append to a table of the lake, or its creation, goes through `write_data`. A replacement, and any
write to a temporary table, runs as SQL over the uploaded rows.
"""

from __future__ import annotations

from typing import Any

from skipstone.common.identifiers import TEMP
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.server import uploads
from skipstone.server.flight.transactions import ClientTransactions
from skipstone.server.session import ServerSession
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.dml.write_data import write_data
from skipstone.statements.results import StatementResult

# The values of TableNotExistOption, and then of TableExistsOption, in FlightSql.proto.
_CREATE, _FAIL_IF_MISSING = 1, 2
_FAIL, _APPEND, _REPLACE = 1, 2, 3


def ingest(
    session: ServerSession,
    transactions: ClientTransactions,
    command: Any,
    rows: uploads.Upload,
) -> int:
    """Write uploaded rows to a table, and return their number. Call this within a request.

    The command says whether to create, append to or replace the table. A table that is replaced
    keeps its grants, and the indexes that still fit.
    """
    definition = command.table_definition_options
    if_missing, if_exists = definition.if_not_exist, definition.if_exists
    if if_missing not in (_CREATE, _FAIL_IF_MISSING) or if_exists not in (_FAIL, _APPEND, _REPLACE):
        raise ProgrammingError("Say what is to happen if the table exists, and if it does not.")
    if command.options:
        raise NotSupportedError("Ingestion takes no options.")
    parts = (TEMP,) if command.temporary else filter(None, (command.catalog, command.schema))
    name = (*parts, command.table)
    scope = transactions.scope(
        session, command.transaction_id or transactions.current()
    )  # ADBC names no transaction when it ingests

    def check(context: TransactionContext) -> bool:
        """Apply the command's conditions, and return whether the table exists as a temporary."""
        namespace = context.namespace
        exists = namespace.is_temporary(name) or namespace.find(name) is not None
        if exists and if_exists == _FAIL:
            raise ProgrammingError(f'A table named "{command.table}" already exists.')
        if not exists and if_missing == _FAIL_IF_MISSING:
            raise ProgrammingError(f'Table "{command.table}" does not exist.')
        return namespace.is_temporary(name)

    def append(context: TransactionContext) -> StatementResult:
        check(context)
        return write_data(context, name, rows, "append")

    is_temporary = scope.inspect(check)
    if not (is_temporary or command.temporary or if_exists == _REPLACE):
        return scope.run(append).rowcount
    if is_temporary and if_exists == _APPEND:
        return uploads.append(session, scope, name, rows)
    table = f"TABLE {identifier(*name)}"
    if is_temporary or command.temporary:
        table = f"TEMP TABLE {identifier(command.table)}"
    return uploads.write_by_sql(session, scope, f"CREATE OR REPLACE {table} AS", rows)
