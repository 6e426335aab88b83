"""Handlers of PREPARE, EXECUTE and DEALLOCATE.

A connection keeps a prepared statement as text. EXECUTE runs that like any statement with
parameters, under the user's privileges at that time.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal

from skipstone.engine.shadow_catalog import check_syntax
from skipstone.errors import ProgrammingError
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.literal_values import PARAMETER, literal_rows
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import (
    NamedParameters,
    Params,
    parameter_names,
    with_casts,
    with_expressions,
)
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.session import Deallocate, Execute, Prepare
from skipstone.sql.quoting import subquery
from skipstone.statements.context.transaction_context import Handler, TransactionContext
from skipstone.statements.results import StatementResult

_PREPARABLE = (st.Query, st.Insert, st.Modify, st.CopyTo, st.CopyFrom, st.Explain)
_PIVOTS = frozenset({"pivot", "pivot_wider"})


def prepare(context: TransactionContext, statement: Prepare, params: Params) -> StatementResult:
    [inner] = parse_script(statement.statement)
    if not isinstance(inner, _PREPARABLE):
        raise ProgrammingError("PREPARE takes a query, INSERT, UPDATE, DELETE, MERGE or COPY.")
    shadow, mentioned = context.shadow_catalog, scan_names(inner.text)
    is_duckdbs = isinstance(inner, st.Query | st.Insert | st.Modify) and not (
        mentioned.calls & {"at", "changes"}
        or mentioned.names & {"overwrite", "partition", "show", *_PIVOTS}
    )
    if mentioned.names & _PIVOTS and isinstance(inner, st.Query):
        with context.engine.cursor() as cursor:
            check_syntax(cursor, inner.text)
    if is_duckdbs and shadow.can_bind(inner.text, None):
        with shadow.session_cursor(inner.text) as cursor:
            cursor.signature(inner.text)
    context.connection_state.prepared[statement.name] = inner.text
    return StatementResult()


def deallocate(
    context: TransactionContext, statement: Deallocate, params: Params
) -> StatementResult:
    prepared = context.connection_state.prepared
    for name in list(prepared) if statement.name is None else [statement.name]:
        prepared.pop(name, None)
    return StatementResult()


def prepared_text(context: TransactionContext, statement: Execute) -> str:
    if (text := context.connection_state.prepared.get(statement.name)) is None:
        raise ProgrammingError(f'No statement "{statement.name}" is prepared on this connection.')
    return text


def execute(
    run: Handler, context: TransactionContext, statement: Execute, params: Params
) -> StatementResult:
    """Run a prepared statement with `run`. A literal is bound as it is, and all else evaluated."""
    text, values, types = prepared_text(context, statement), NamedParameters(), {}
    if sorted(names := parameter_names(text)) != sorted(name for name, _ in statement.arguments):
        wanted = ", ".join(f"${each}" for each in names) or "no parameter"
        raise ProgrammingError(f'The statement "{statement.name}" takes {wanted}.')
    if not scan_names(text).names.isdisjoint(_PIVOTS):  # DuckDB takes no parameters there
        inlined = with_expressions(text, {name: subquery(sql) for name, sql in statement.arguments})
        return run(context, parse_script(inlined)[0], None)
    for name, sql in statement.arguments:
        match literal_rows(f"VALUES {subquery(sql)}"):
            case [[value]] if value is not PARAMETER and not isinstance(value, Decimal):
                values[name] = value
            case _:
                with context.engine.session_cursor() as cursor:
                    [(types[name], values[name])] = cursor.evaluate([subquery(sql)], None)
    by_position = [values[each] for each in names] if all(map(str.isdecimal, names)) else None
    [inner] = parse_script(with_casts(text, types))
    result = run(context, inner, by_position or values or None)
    if rows := result.rows:
        rows.names = [_as_prepared(each, types) for each in rows.names]
    return result


def _as_prepared(column: str, types: Mapping[str, str]) -> str:
    """Return a column's name without what has been done to the parameters in its expression."""
    column = column.replace("$p_", "$")
    for name, type_ in types.items():
        cast = re.escape(f"CAST(${name} AS {type_})").replace(",", ", ?")  # as in DECIMAL(2, 1)
        column = re.sub(cast, f"${name}", column)
    return column
