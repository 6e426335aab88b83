"""Schema evolution on write: the `add_columns` option of loads and of `write`.

The table gains the columns and struct fields that only its new rows have.
"""

from __future__ import annotations

import logging

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.model.schema.definitions import Table
from skipstone.sql.quoting import identifier
from skipstone.statements.auth.permissions import Permissions
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.alter_columns import add_column, set_type
from skipstone.table.schema_change import new_columns, widened, without_null_types

_log = logging.getLogger("skipstone")


def widen(context: TransactionContext, table: Table, incoming: Columns) -> Table:
    """Alter the table so that it can hold rows with the `incoming` columns, and return it.

    The change is part of the statement's own commit. It takes the privilege to alter the table,
    unless nothing has to change.
    """
    known = table.columns_by_name
    new = [(name, type_) for name, type_ in incoming if fold_case(name) not in known]
    wider = {
        column.id: wide
        for name, type_ in incoming
        if (column := known.get(fold_case(name)))
        and (wide := widened(column.type, type_)) != column.type
    }
    if not (new or wider):
        return table
    context.transaction.check_writable()
    table.check_changeable()
    if context.privileges:  # a remote user; nothing limits the lake's local owner
        Permissions(context, context.privileges).check_alter(table)
    for id_, type_ in wider.items():
        column = table.columns_by_id[id_]
        set_type(context, table, column, type_.text, identifier(column.name))
        table = context.snapshot.definitions.table(table.id) or table
    with context.engine.cursor() as cursor:
        new = new_column_types(cursor, new)
    for column in new_columns(new, table):
        add_column(context, table, column)
        table = context.snapshot.definitions.table(table.id) or table
    return table


def new_column_types(cursor: EngineCursor, incoming: Columns) -> Columns:
    """Return the types for new columns. One with no value to tell its type by becomes text."""
    columns = []
    for name, type_ in incoming:
        if (storable := without_null_types(type_)) != type_:
            storable = cursor.type_named(storable.text)  # as DuckDB spells it
            _log.warning(
                'Column "%s" lacks a value to tell its type by, so it is %s.', name, storable.text
            )
        columns.append((name, storable))
    return columns
