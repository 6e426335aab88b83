"""Handlers of ATTACH and DETACH, by which a local connection reads a DuckDB file."""

import os
from pathlib import Path

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.session import Attach, Detach
from skipstone.sql.quoting import identifier, literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult
from skipstone.store.protected_paths import checked_destination


def attach(context: TransactionContext, statement: Attach, params: Params) -> StatementResult:
    path, attached = os.path.expanduser(statement.path), context.connection_state.attached
    name = statement.name or Path(path).name.partition(".")[0]
    if statement.if_not_exists and fold_case(name) in attached:
        return StatementResult()
    if not os.path.isfile(path):
        raise NotSupportedError(f'ATTACH reads a DuckDB file that exists, which "{path}" is not.')
    try:  # merely opening a lake's catalog would release the locks that this process has on it
        checked_destination(path, only_adds=True)
    except ProgrammingError:
        raise NotSupportedError(f'ATTACH cannot open "{path}", which is a lake\'s own.') from None
    if fold_case(name) in context.snapshot.definitions.schemas:
        raise ProgrammingError(f'"{name}" is a schema of the lake. AS gives another name.')
    with context.engine.cursor() as cursor:
        source = literal(os.path.abspath(path))
        cursor.run(f"ATTACH {source} AS {identifier(name)} (TYPE duckdb, READ_ONLY)")
    attached.add(fold_case(name))
    return StatementResult()


def detach(context: TransactionContext, statement: Detach, params: Params) -> StatementResult:
    attached = context.connection_state.attached
    if fold_case(statement.name) in attached:
        with context.engine.cursor() as cursor:
            cursor.run(f"DETACH {identifier(statement.name)}")
        attached.remove(fold_case(statement.name))
    elif not statement.if_exists:
        raise ProgrammingError(f'No file is attached as "{statement.name}".')
    return StatementResult()
