"""Flight SQL's bulk ingestion, CommandStatementIngest: writes uploaded rows to a table.

An append to a table of the lake, or its creation, goes through `write_data`. A replacement, and any
write to a temporary table, runs as SQL over the uploaded rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from skipstone.common.identifiers import TEMP, fold_case, new_id
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.interop.frames.dataframes import readable
from skipstone.interop.frames.time_zones import check_zones
from skipstone.model.schema.definitions import Column
from skipstone.server.flight.transactions import ClientTransactions
from skipstone.server.flight.uploads import SpooledUpload
from skipstone.server.session import ServerSession
from skipstone.sql.quoting import identifier
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.dml.add_columns import new_column_types
from skipstone.statements.dml.write_data import write_data
from skipstone.statements.results import StatementResult
from skipstone.write.lossless_cast import cast_unchanged

# The values of TableNotExistOption, and then of TableExistsOption, in FlightSql.proto.
_CREATE, _FAIL_IF_MISSING = 1, 2
_FAIL, _APPEND, _REPLACE = 1, 2, 3


def ingest(
    session: ServerSession,
    transactions: ClientTransactions,
    command: Any,
    rows: pa.Table | SpooledUpload,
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
    name, connection_state = (*parts, command.table), session.backend.connection_state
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
    sql, columns = f"CREATE OR REPLACE TABLE {identifier(*name)} AS", list[Column]()
    if is_temporary and if_exists == _APPEND:
        sql = f"INSERT INTO {identifier(*name)} BY NAME"
        with connection_state.engine.session_cursor() as cursor:
            found = cursor.columns(f"FROM {identifier(TEMP, command.table)}") or []
        columns = [Column(0, each, each, type_) for each, type_ in found]
    elif is_temporary or command.temporary:
        sql = f"CREATE OR REPLACE TEMP TABLE {identifier(command.table)} AS"
    check_zones(rows.schema, columns)
    with _registered(connection_state, rows) as source:
        items = _select_list(connection_state, source, columns)
        return session.backend.sql(scope, f"{sql} SELECT {items} FROM {source}", None).rowcount


def _select_list(connection_state: ConnectionState, source: str, columns: Sequence[Column]) -> str:
    """Return a select list that converts the source's values as `Connection.write` would.

    Args:
        columns: The columns of the target table, or none if it is to be created.
    """
    by_name = {fold_case(column.name): column for column in columns}
    with connection_state.engine.session_cursor() as cursor:
        given = cursor.columns(f"FROM {source}") or []
        guessed = dict(() if columns else new_column_types(cursor, given))
    items = []
    for name, type_ in given:
        value = identifier(name)
        if column := by_name.get(fold_case(name)):
            value = cast_unchanged(value, type_, column)
        elif guessed.get(name, type_) != type_:
            value = f"CAST({value} AS {guessed[name].text})"
        items.append(f"{value} AS {identifier(name)}")
    return ", ".join(items)


@contextmanager
def _registered(connection_state: ConnectionState, rows: pa.Table | SpooledUpload) -> Iterator[str]:
    """Register the rows with DuckDB for a `with` block, and yield their name."""
    name = f"ingested_{new_id()}"
    connection_state.engine.register(
        name, rows if isinstance(rows, SpooledUpload) else readable(rows, (), True)
    )
    try:
        connection_state.planner_state.reread_temp_objects()
        yield name
    finally:
        connection_state.engine.unregister(name)
        connection_state.planner_state.reread_temp_objects()
