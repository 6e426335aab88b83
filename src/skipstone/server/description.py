"""Finds the columns and the parameters' types of a statement, for a client that prepares it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from skipstone.engine.cursor import Columns
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.read.query_runner import INTERNAL_QUERY
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import parameter_names, with_casts
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.session import Execute
from skipstone.statements import dispatch
from skipstone.statements.admin.time_travel import VACUUM_COLUMNS
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.prepared import prepared_text
from skipstone.statements.tuning.advise import ADVICE_COLUMNS

_EXPLAIN_COLUMNS = [("explain_key", VARCHAR), ("explain_value", VARCHAR)]


class Signature(NamedTuple):
    """A statement's columns, or None if it has none, and those parameters whose types it shows."""

    columns: Columns | None
    parameters: dict[str, SqlType]


def has_rows(statement: st.Statement) -> bool:
    """Whether the statement has a result, and not just a receipt of what it did."""
    if isinstance(statement, st.Insert | st.Modify):
        return "returning" in scan_names(statement.text).names
    if isinstance(statement, st.Vacuum):
        return statement.dry_run
    is_query = isinstance(statement, st.Query | st.Explain | st.ExplainIndex | st.Advise)
    return is_query or _is_show(statement)


def signature_of(
    context: TransactionContext, statement: st.Statement, given: Mapping[str, str] | None = None
) -> Signature:
    """Bind a statement, under the same checks of privileges as for a run.

    Nothing is changed. A SHOW is run, and so is a query whose columns depend on the data, as those
    of PIVOT do. A parameter whose type the statement does not show counts as of the type that
    is `given` for its name, or else as text.
    """
    if isinstance(statement, Execute):
        [statement] = parse_script(prepared_text(context, statement))
    text, names = statement.text, parameter_names(statement.text)
    nulls = dict.fromkeys(names) or None
    with dispatch.admitted(context, statement):
        match statement:
            case st.Explain() | st.ExplainIndex():
                return Signature(_EXPLAIN_COLUMNS, {})
            case st.Advise():
                return Signature(list(ADVICE_COLUMNS.items()), {})
            case st.Vacuum(dry_run=True):
                return Signature(list(VACUUM_COLUMNS.items()), {})
            case st.Query() if {"at", "changes"} & scan_names(text).calls:
                options = INTERNAL_QUERY._replace(may_distribute=False, is_explained=True)
                with context.query_runner.prepare(text, nulls, options) as found:
                    return Signature(found.cursor.columns(found.sql, nulls), {})
            case st.Query() | st.Insert() | st.Modify() if not dispatch.has_show_as_subquery(text):
                columns, types = _bind(
                    context, text, dict.fromkeys(names, "VARCHAR") | {**(given or {})}
                )
                if not has_rows(statement):
                    return Signature(None, types)
                if columns or not isinstance(statement, st.Query):
                    return Signature(columns, types)
            case _ if not has_rows(statement):
                return Signature(None, {})
        rows = dispatch.handle(context, statement, nulls).rows
        return Signature(rows.columns if rows else None, {})


def _bind(context: TransactionContext, text: str, assumed: dict[str, str]) -> Signature:
    def is_known(columns: Columns | None) -> bool:
        return bool(columns) and all(type_.id != "unknown" for _, type_ in columns or ())

    with context.shadow_catalog.session_cursor(text) as cursor:
        columns, types = cursor.signature(text)
        if not is_known(columns) and (untyped := assumed.keys() - types):
            columns = cursor.signature(with_casts(text, {each: assumed[each] for each in untyped}))[
                0
            ]
    return Signature(columns if is_known(columns) else None, types)


def _is_show(statement: st.Statement) -> bool:
    return type(statement).__name__.startswith("Show")
