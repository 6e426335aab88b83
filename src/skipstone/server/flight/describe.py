"""What a statement takes and gives, found without running it."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from skipstone.engine.cursor import Columns
from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows
from skipstone.errors import Error
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.read.query_runner import OURS
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen.exports import for_other_clients
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.lexer.parameters import parameter_names
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import identifier
from skipstone.statements import dispatch
from skipstone.statements.context.transaction_context import TransactionContext

NOTHING = pa.schema([])

_EXPLAINED = [("explain_key", VARCHAR), ("explain_value", VARCHAR)]


class Description(NamedTuple):
    """`schema` is None where only running it can tell."""

    is_update: bool
    schema: pa.Schema | None
    parameters: pa.Schema


def reader_of(rows: Rows) -> pa.RecordBatchReader:
    """For a client that has only Arrow to go by."""
    columns = rows.columns
    if all(for_other_clients(type_) == type_.text for _, type_ in columns):
        return rows.arrow_reader()
    return rows.through(
        ", ".join(
            f"CAST(#{at} AS {for_other_clients(type_)}) AS {identifier(name)}"
            for at, (name, type_) in enumerate(columns, 1)
        )
    )


def schema_of(engine: Engine, columns: Columns) -> pa.Schema:
    """As `reader_of` gives it."""
    return pa.schema((name, engine.arrow_type(for_other_clients(t))) for name, t in columns)


def describe(session: TransactionContext, text: str) -> Description:
    """What is wrong with the statement is left for its run to tell."""
    names, types, columns, is_update = list[str](), dict[str, SqlType](), None, False
    with suppress(Error):
        *earlier, last = parse_script(text) or [st.Statement("")]
        names, is_update = parameter_names(last.text), not _has_rows(last)
        if not earlier and (names or not is_update):
            columns, types = _bound(session, last, names)
    parameters = schema_of(session.engine, [(name, types.get(name, VARCHAR)) for name in names])
    schema = NOTHING if is_update else schema_of(session.engine, columns) if columns else None
    return Description(is_update, schema, parameters)


def _has_rows(statement: st.Statement) -> bool:
    if isinstance(statement, st.Insert | st.Modify):
        return "returning" in words_in(statement.text).names
    return isinstance(statement, st.Query | st.Explain | st.ExplainIndex | st.Advise) or _is_show(
        statement
    )


def _is_show(statement: st.Statement) -> bool:
    return type(statement).__name__.startswith("Show")


def _bound(
    session: TransactionContext, statement: st.Statement, names: list[str]
) -> tuple[Columns | None, dict[str, SqlType]]:
    """Its columns, and the types of its parameters."""
    text, nulls = statement.text, dict.fromkeys(names) or None
    with dispatch.admitted(session, statement):
        if isinstance(statement, st.Explain | st.ExplainIndex):
            return _EXPLAINED, {}
        if _is_show(statement):
            rows = dispatch.runner_of(statement)(session, statement, None).rows
            return rows.columns if rows else None, {}
        if isinstance(statement, st.Query) and {"at", "changes"} & words_in(text).calls:
            purpose = OURS._replace(may_spread=False, is_shown=True)
            with session.reader.prepare(text, nulls, purpose) as found:
                return found.cursor.columns(found.sql, nulls), {}
        if not isinstance(statement, st.Query | st.Insert | st.Modify):
            return None, {}
        with session.mirrored.at_home(text) as home:
            columns, types = home.signature(text)
        is_known = columns and all(type_.id != "unknown" for _, type_ in columns)
        return columns if is_known else None, types
