"""Finds the parameters and the result schema of a statement, for a Flight SQL client.

The module also casts results to the *portable* types that a description promises: those that any
Arrow client reads correctly.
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
from skipstone.server.description import has_rows, signature_of
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen.exports import for_other_clients
from skipstone.sql.lexer.parameters import parameter_names
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.session import Execute
from skipstone.sql.quoting import identifier
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.prepared import prepared_text

NO_COLUMNS = pa.schema([])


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
            is_update = not has_rows(parse_script(prepared_text(context, last))[0])
        else:
            names, is_update = parameter_names(last.text), not has_rows(last)
        if not earlier and (names or not is_update):
            columns, types = signature_of(context, last)
    given = portable_schema(context.engine, [(name, types.get(name, VARCHAR)) for name in names])
    parameters = pa.schema(each.with_type(_in_milliseconds(each.type)) for each in given)
    schema = (
        NO_COLUMNS if is_update else portable_schema(context.engine, columns) if columns else None
    )
    return Description(is_update, schema, parameters)


def _in_milliseconds(type_: pa.DataType) -> pa.DataType:
    """Return the type to describe a parameter as. JDBC sends milliseconds, whatever the unit."""
    return pa.timestamp("ms", type_.tz) if pa.types.is_timestamp(type_) else type_
