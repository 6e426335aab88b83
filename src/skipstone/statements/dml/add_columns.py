"""`add_columns`: a table gets the columns and struct fields that only its new rows have."""

from __future__ import annotations

import logging

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.model.schema.definitions import Table
from skipstone.sql.quoting import identifier
from skipstone.statements.auth.permissions import Permissions
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.alter import add_column, set_type
from skipstone.table.schema_change import new_columns, widened, with_room

_log = logging.getLogger("skipstone")


def widen(context: TransactionContext, table: Table, found: Columns) -> Table:
    """Alter the table, in the statement's own commit, to hold rows with the `found` columns.

    That takes the privilege to alter it, unless it holds them already.
    """
    known = table.columns_by_name
    new = [(name, type_) for name, type_ in found if fold_case(name) not in known]
    wider = {
        column.id: wide
        for name, type_ in found
        if (column := known.get(fold_case(name)))
        and (wide := widened(column.type, type_)) != column.type
    }
    if not (new or wider):
        return table
    context.transaction.check_writable()
    table.check_changeable()
    if context.privileges:
        Permissions(context, context.privileges).check_alter(table)
    for id_, type_ in wider.items():
        column = table.columns_by_id[id_]
        set_type(context, table, column, type_.text, identifier(column.name))
        table = context.snapshot.definitions.table(table.id) or table
    with context.engine.cursor() as cursor:
        new = guessed_types(cursor, new)
    for column in new_columns(new, table):
        add_column(context, table, column)
        table = context.snapshot.definitions.table(table.id) or table
    return table


def guessed_types(cursor: EngineCursor, found: Columns) -> Columns:
    """Return the types for new columns. What has had no value to tell a type by becomes text."""
    columns = []
    for name, type_ in found:
        if (roomy := with_room(type_)) != type_:
            roomy = cursor.type_named(roomy.text)  # as DuckDB spells it
            _log.warning(
                'Column "%s" lacks a value to tell its type by, so it is %s.', name, roomy.text
            )
        columns.append((name, roomy))
    return columns
