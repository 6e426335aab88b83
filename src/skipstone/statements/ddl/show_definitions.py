"""Handlers that report a relation's definition: SHOW CREATE, and Hive's DESCRIBE and TBLPROPERTIES.

ANALYZE is here too, since it only checks the names that it is given.
"""

from __future__ import annotations

from skipstone.errors import AccessError, ProgrammingError
from skipstone.model.schema.definitions import DefinerView, Relation, Table, View
from skipstone.model.schema.partitions import field_name
from skipstone.model.state.layout import Layout
from skipstone.model.state.name_resolution import check_not_index_table
from skipstone.model.values.types import VARCHAR
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl import create_statements
from skipstone.statements.ddl.common import kind_of
from skipstone.statements.ddl.views import check_view
from skipstone.statements.results import StatementResult, report
from skipstone.write.coercion import columns_named

_DETAIL_COLUMNS = dict.fromkeys(("col_name", "data_type", "comment"), VARCHAR)


def show_create(
    context: TransactionContext, statement: st.ShowCreate, params: Params
) -> StatementResult:
    check_not_index_table(relation := _relation(context, statement.table))
    if isinstance(relation, DefinerView):
        raise AccessError(f'SHOW CREATE needs SELECT on all that "{relation.name}" reads.')
    if isinstance(relation, View):
        is_ordered = relation.materialization and relation.materialization.cluster_by
        columns = check_view(context, relation) if is_ordered else []
        statements = create_statements.for_view(relation, (name for name, _ in columns))
    elif context.lake.hides_location and (
        relation.external
        or any(e.hive and e.hive.location for e in context.snapshot.definitions.indexes(relation))
    ):
        raise AccessError(f'The definition of "{relation.name}" has a path on the server.')
    else:
        statements = create_statements.for_table(context.snapshot.definitions, relation)
    rows = context.engine.constant_rows({"sql": VARCHAR}, [(";\n".join(statements) + ";",)])
    return StatementResult(rows, is_text=True)


def show_details(
    context: TransactionContext, statement: st.ShowTableDetails, params: Params
) -> StatementResult:
    """List the columns, and then sections of details, each under a heading that starts with `#`."""
    relation, rows = _relation(context, statement.table), list[tuple[str, str | None, str | None]]()
    details = {"Database": relation.schema, "Type": kind_of(relation), "Comment": relation.comment}
    if isinstance(relation, View):
        comments = relation.column_comments
        rows += [(n, t.text, comments.get(n)) for n, t in check_view(context, relation)]
    else:
        rows += [(each.name, each.type.text, each.comment) for each in relation.columns]
        rows += [("# Partition Information", None, None)] * bool(relation.partition_by)
        for field in relation.partition_by:
            column = relation.columns_by_id[field.column_id]
            rows.append((field_name(relation, field), column.type.text, column.comment))
        details["Primary Key"] = ", ".join(each.name for each in relation.primary_key_columns)
        details["Order"] = Layout.from_table(relation).order_text
        details["Rows"] = str(context.query_snapshot.table_data(relation).live_rows)
        details |= _properties(relation)
    rows.append(("# Detailed Table Information", None, None))
    rows += [(name, value, None) for name, value in details.items() if value]
    return report(context.engine, _DETAIL_COLUMNS, rows)


def show_properties(
    context: TransactionContext, statement: st.ShowTableProperties, params: Params
) -> StatementResult:
    table = context.namespace.table(statement.table)
    rows = [each for each in _properties(table).items() if statement.name in (None, each[0])]
    if statement.name and not rows:
        raise ProgrammingError(f'Table "{table.name}" has no property "{statement.name}".')
    return report(context.engine, {"name": VARCHAR, "value": VARCHAR}, rows)


def analyze(context: TransactionContext, statement: st.Analyze, params: Params) -> StatementResult:
    if statement.table and not context.namespace.is_temporary(statement.table):
        columns_named(context.namespace.table(statement.table), statement.columns)
    return StatementResult()


def _relation(context: TransactionContext, name: tuple[str, ...]) -> Relation:
    found = None if context.namespace.is_temporary(name) else context.namespace.find(name)
    return found or context.namespace.table(name)


def _properties(table: Table) -> dict[str, str]:
    found = {**create_statements.properties_of(table), **table.text_format}
    return {n: str(v).lower() if isinstance(v, bool) else str(v) for n, v in sorted(found.items())}
