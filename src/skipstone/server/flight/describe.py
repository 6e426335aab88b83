"""Finds the parameters and the result schema of a statement, for a Flight SQL client.

The statement is bound but not run, except for a SHOW, which changes nothing. The module also casts
results to the *portable* types that a description promises: those that any Arrow client reads
correctly.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from skipstone.engine.cursor import Columns
from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows
from skipstone.errors import Error
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.read.query_runner import INTERNAL_QUERY
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen.exports import for_other_clients
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import parameter_names
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.session import Execute
from skipstone.sql.quoting import identifier
from skipstone.statements import dispatch
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.prepared import prepared_text

NO_COLUMNS = pa.schema([])

_EXPLAIN_COLUMNS = [("explain_key", VARCHAR), ("explain_value", VARCHAR)]


class Description(NamedTuple):
    """What a client learns when it prepares a statement.

    Attributes:
        is_update: Whether the statement returns no result set.
        schema: The schema of the result, or None if only running the statement can tell.
        parameters: A field for each parameter. One of unknown type is a string.
    """

    is_update: bool
    schema: pa.Schema | None
    parameters: pa.Schema


def portable_reader(rows: Rows) -> pa.RecordBatchReader:
    """Return the rows in types that any Arrow client reads correctly. Others are cast."""
    columns = rows.columns
    if all(for_other_clients(type_) == type_.text for _, type_ in columns):
        return rows.arrow_reader()
    return rows.project(
        ", ".join(
            f"CAST(#{at} AS {for_other_clients(type_)}) AS {identifier(name)}"
            for at, (name, type_) in enumerate(columns, 1)
        )
    )


def portable_schema(engine: Engine, columns: Columns) -> pa.Schema:
    """Return the schema that `portable_reader` gives to rows with these columns."""
    return pa.schema((name, engine.arrow_type(for_other_clients(t))) for name, t in columns)


def describe(context: TransactionContext, text: str) -> Description:
    """Describe a script's last statement. Its errors are not raised: running it reports them."""
    names, types, columns, is_update = list[str](), dict[str, SqlType](), None, False
    with suppress(Error):
        *earlier, last = parse_script(text) or [st.Statement("")]
        if isinstance(last, Execute):
            return Description(
                not _has_rows(parse_script(prepared_text(context, last))[0]), None, NO_COLUMNS
            )
        names, is_update = parameter_names(last.text), not _has_rows(last)
        if not earlier and (names or not is_update):
            columns, types = _bind(context, last, names)
    parameters = portable_schema(
        context.engine, [(name, types.get(name, VARCHAR)) for name in names]
    )
    schema = (
        NO_COLUMNS if is_update else portable_schema(context.engine, columns) if columns else None
    )
    return Description(is_update, schema, parameters)


def _has_rows(statement: st.Statement) -> bool:
    if isinstance(statement, st.Insert | st.Modify):
        return "returning" in scan_names(statement.text).names
    return isinstance(statement, st.Query | st.Explain | st.ExplainIndex | st.Advise) or _is_show(
        statement
    )


def _is_show(statement: st.Statement) -> bool:
    return type(statement).__name__.startswith("Show")


def _bind(
    context: TransactionContext, statement: st.Statement, names: list[str]
) -> tuple[Columns | None, dict[str, SqlType]]:
    """Return the statement's result columns, or None if unknown, and its parameters' types.

    The statement passes the same permission checks as for a run. A SHOW is simply run.
    """
    text, nulls = statement.text, dict.fromkeys(names) or None
    with dispatch.admitted(context, statement):
        if isinstance(statement, st.Explain | st.ExplainIndex):
            return _EXPLAIN_COLUMNS, {}
        if _is_show(statement):
            rows = dispatch.handler_for(statement)(context, statement, None).rows
            return rows.columns if rows else None, {}
        if isinstance(statement, st.Query) and {"at", "changes"} & scan_names(text).calls:
            options = INTERNAL_QUERY._replace(may_distribute=False, is_explained=True)
            with context.query_runner.prepare(text, nulls, options) as found:
                return found.cursor.columns(found.sql, nulls), {}
        if not isinstance(statement, st.Query | st.Insert | st.Modify):
            return None, {}
        with context.shadow_catalog.session_cursor(text) as cursor:
            columns, types = cursor.signature(text)
        is_known = columns and all(type_.id != "unknown" for _, type_ in columns)
        return columns if is_known else None, types
