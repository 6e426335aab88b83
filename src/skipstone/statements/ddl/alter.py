"""The handler of ALTER TABLE and ALTER VIEW.

Files and log entries refer to columns by id, so most changes touch only the definition. The rows
are rewritten for a new type, and for a new column whose default is not one constant. ALTER cannot
change the primary key, the merge properties, the partitioning or the order: its error then gives a
CREATE OR REPLACE TABLE that can.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.errors import IntegrityError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Column, Relation, Table, View
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.dependencies import with_cascading_drops
from skipstone.model.state.layout import Layout
from skipstone.model.state.name_resolution import Namespace, check_not_index_table
from skipstone.model.state.snapshot import Snapshot
from skipstone.read.query_runner import INTERNAL_QUERY
from skipstone.sql.ast_statements import Alter
from skipstone.sql.codegen.ddl import column_definitions, full_name
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.time_functions import clock_functions_of
from skipstone.sql.parser import alter as al
from skipstone.sql.quoting import identifier, literal, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import (
    check_name_available,
    entries_to_remove,
    kind_of,
    last_publication,
)
from skipstone.statements.ddl.partitions import drop_partitions
from skipstone.statements.ddl.replace_table import (
    check_same_definition,
    for_new_generation,
    start_generation,
)
from skipstone.statements.ddl.table_definition import (
    check_aggregate_function,
    check_key_column,
    declared_columns,
    fixed_role,
)
from skipstone.statements.ddl.table_properties import (
    NONE,
    check_properties,
    merge_engine_properties,
    property_name,
)
from skipstone.statements.ddl.temp_objects import check_not_temp_view, run_temp_ddl
from skipstone.statements.results import StatementResult
from skipstone.table.schema_change import index_fits, new_columns
from skipstone.table.upsert.key_resolution import with_hidden_column
from skipstone.write.coercion import conform, null_failure
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone")
_OPERATION = "ALTER TABLE"


def alter(context: TransactionContext, statement: Alter, params: Params) -> StatementResult:
    """Run ALTER TABLE or ALTER VIEW. DuckDB itself alters a temporary table."""
    if context.namespace.is_temporary(statement.table):
        check_not_temp_view(context.namespace, statement.table)
        context.temp_undo.check_free(
            scan_names(statement.text).names
        )  # a new name must be free too
        run_temp_ddl(context, statement.table, statement.text)
        return StatementResult()
    context.transaction.check_writable()
    alteration = al.parse_alteration(statement.text, statement.rest_at)
    check_not_index_table(relation := context.namespace.find(statement.table))
    if relation is None and statement.if_exists:
        return StatementResult()
    if statement.kind == "VIEW" and isinstance(relation, Table):
        raise ProgrammingError(f'"{relation.name}" is a table, not a view.')
    if isinstance(alteration, al.Rename):
        _rename(
            context.transaction,
            relation or context.namespace.table(statement.table),
            alteration.name,
        )
    elif isinstance(alteration, al.DropPartitions):
        return drop_partitions(
            context, context.namespace.table(statement.table), alteration.partitions
        )
    elif isinstance(relation, View) and statement.kind == "VIEW":
        raise NotSupportedError("ALTER VIEW can only rename. Use CREATE OR REPLACE VIEW.")
    else:
        _alter_table(context, context.namespace.table(statement.table), alteration)
    return StatementResult()


def _rename(transaction: Transaction, relation: Relation, name: str) -> None:
    def pending_op(snapshot: Snapshot) -> Change:
        if fold_case(name) != fold_case(relation.name):
            check_name_available(snapshot, relation.schema, name, kind_of(relation))
        current = entries_to_remove(snapshot, relation)[0]
        assert isinstance(current, Table | View)
        return Change(f"ALTER {kind_of(current).upper()}", [replace(current, name=name)], [current])

    transaction.apply(pending_op)


def _alter_table(context: TransactionContext, table: Table, alteration: al.Alteration) -> None:
    """Apply a change to the table's properties or to one of its columns."""
    if not isinstance(alteration, al.SetProperties):
        table.check_changeable()
    match alteration:
        case al.ChangeLayout():
            raise _needs_replacement(context.namespace, table, alteration)
        case al.SetProperties(properties, reset):
            if fixed := merge_engine_properties({**dict.fromkeys(reset, NONE), **properties}):
                wanted = {property_name(name): value for name, value in properties.items()} | fixed
                pairs = (f"{literal(name)} = {literal(value)}" for name, value in wanted.items())
                raise _needs_replacement(
                    context.namespace, table, al.ChangeLayout(f"WITH ({', '.join(pairs)})")
                )
            gone = set(map(property_name, (*reset, *properties)))
            kept = {name: value for name, value in table.properties.items() if name not in gone}
            _redefine(
                context.transaction,
                table,
                replace(table, properties=kept | check_properties(properties)[0]),
            )
        case al.AddColumn(name, definition, if_not_exists):
            if not (if_not_exists and fold_case(name) in table.columns_by_name):
                _check_name_free(table, name)
                add_column(context, table, *declared_columns(context.engine, definition, table))
        case al.DropColumn(name, if_exists, cascade):
            if not if_exists or fold_case(name) in table.columns_by_name:
                _drop_column(context, table, table.column(name), cascade)
        case al.RenameColumn(name, new_name):
            if fold_case(new_name) != fold_case(name):
                _check_name_free(table, new_name)
            _redefine(
                context.transaction,
                table,
                _with_column(table, replace(table.column(name), name=new_name)),
            )
        case al.SetDefault(name, default):
            column = table.column(name)
            if default is not None:
                definition = f"{identifier(name)} {column.type.text} DEFAULT {subquery(default)}"
                default = declared_columns(context.engine, definition)[0].default
            _redefine(
                context.transaction, table, _with_column(table, replace(column, default=default))
            )
        case al.SetNotNull(name, not_null):
            if not not_null and table.column(name) in table.primary_key_columns:
                _check_may_change(table, table.column(name))
            if not_null:
                _check_no_nulls(context, table, table.column(name))
            _redefine(
                context.transaction,
                table,
                _with_column(table, replace(table.column(name), not_null=not_null)),
            )
        case al.SetType(name, type_, using):
            set_type(context, table, table.column(name), type_, using or identifier(name))


def _needs_replacement(
    namespace: Namespace, table: Table, change: al.ChangeLayout
) -> NotSupportedError:
    """Return the error for a change that ALTER cannot make. It ends with a statement that can."""
    name = (table.name,)
    if namespace.is_temporary(name):
        shown = full_name(table)
    elif namespace.schema_for_new(name) == table.schema:
        shown = identifier(table.name)
    else:
        shown = identifier(table.schema, table.name)
    first = f'Add column "{change.new_column}" by itself first. ' if change.new_column else ""
    return NotSupportedError(
        "A table's PRIMARY KEY, merge settings, partitions and order are fixed until it is "
        f"replaced. {first}This makes the change, and keeps all else:\n"
        f"CREATE OR REPLACE TABLE {shown} {change.clause} AS FROM {shown}"
    )


def _redefine(transaction: Transaction, old: Table, new: Table, cascades: bool = False) -> None:
    """Change the table's definition, and none of its rows. Drop the advisor's indexes that break.

    Args:
        cascades: Whether to drop the materialized views that the change would break.
    """

    def pending_op(snapshot: Snapshot) -> Change:
        check_same_definition(snapshot, old)
        removed: list[MetadataEntry] = [old]
        for index in snapshot.definitions.indexes(old):
            if index.is_advised and not new.columns_by_id.keys() >= index.input_ids:
                removed += snapshot.entries_of_index(index)
        for column in old.columns:
            if column.id not in new.columns_by_id and (
                layout := _layout_keyed_on(snapshot, old, column)
            ):
                raise ProgrammingError(
                    f'Column "{column.name}" is a key of index "{layout.name}". Drop that first.'
                    if layout.index
                    else f'Column "{column.name}" is in the table\'s CLUSTER BY, and must stay.'
                )
        return with_cascading_drops(snapshot, Change(_OPERATION, [new], removed), cascades)

    transaction.apply(pending_op)


def add_column(context: TransactionContext, table: Table, column: Column) -> None:
    """Add a column. Older rows read its default as a constant, or else are rewritten with it."""
    is_constant, fill = _constant_default(context, column)
    columns = (*table.columns, replace(column, fill=fill))
    new = replace(table, columns=columns, last_column_id=column.id)
    if not is_constant:
        _rewrite(context, table, new, column, column.default or "NULL")
        return
    if column.not_null and fill is None:
        context.transaction.guard(table)
        if context.snapshot.table_data(table).live_rows:
            raise IntegrityError(null_failure(table, column))
    _redefine(context.transaction, table, new)


def _constant_default(context: TransactionContext, column: Column) -> tuple[bool, str | None]:
    """Return whether one literal can stand for the default in all older rows, and that literal.

    The literal is SQL text, or None for NULL. No literal will do if the default is volatile, such
    as `random()`, or if its value does not survive a cast to text and back, or has a NUL character.
    """
    if column.default is None:
        return True, None
    type_, calls = column.type.text, scan_names(column.default).calls
    if context.engine.are_volatile(calls):
        return False, None
    clock = clock_functions_of([column])
    with context.engine.cursor() as cursor, context.query_runner.freeze_time(cursor, clock):
        [(text, is_exact)] = cursor.run(
            f"SELECT CAST(v AS VARCHAR), TRY_CAST(CAST(v AS VARCHAR) AS {type_}) IS NOT DISTINCT"
            f" FROM v FROM (SELECT CAST({column.default} AS {type_}) AS v)"
        )
    if text is None or not is_exact or "\0" in text:
        return text is None, None
    return True, literal(text)


def _drop_column(context: TransactionContext, table: Table, column: Column, cascades: bool) -> None:
    if len(table.columns) == 1:
        raise ProgrammingError(f'"{column.name}" is the only column of table "{table.name}".')
    _check_may_change(table, column)
    columns, key = tuple(each for each in table.columns if each is not column), table.primary_key
    if key:
        key = replace(key, functions={i: f for i, f in key.functions.items() if i != column.id})
    _redefine(
        context.transaction, table, replace(table, columns=columns, primary_key=key), cascades
    )
    if last_publication(context.lake, table):
        _log.warning(
            '"%s" is published, so other engines may still read "%s". PUBLISH it again.',
            table.name,
            column.name,
        )


def set_type(
    context: TransactionContext, table: Table, column: Column, type_: str, using: str
) -> None:
    """Rewrite the table with a new type for one column.

    Args:
        type_: The new type, as SQL. If it is empty, the type is that of `using`.
        using: The SQL expression, over the old row, of the column's new value.
    """
    _check_may_change(table, column)
    if type_:
        new_type = declared_columns(context.engine, f"{identifier(column.name)} {type_}")[0].type
    else:
        query = f"SELECT {subquery(using)} AS v FROM {full_name(table)}"
        with context.prepare_for_write(query, None, INTERNAL_QUERY) as prepared:
            found = (prepared.cursor.columns(prepared.sql) or [])[0][1]
        new_type = new_columns([(column.name, found)])[0].type
    column = replace(column, type=new_type, dtype_metadata=None)
    declared_columns(context.engine, column_definitions([column]))  # the default must still fit
    # An index of the advisor's that does not fit the new type is left behind by the rewrite.
    layouts = context.snapshot.definitions.layouts(table)
    layouts = tuple(each for each in layouts if not (each.index and each.index.is_advised))
    if any(key.column_id == column.id for layout in layouts for key in layout.keys):
        check_key_column(column)
    for index in context.snapshot.definitions.indexes(table):
        if not index.is_advised and not index_fits(index, _with_column(table, column)):
            raise ProgrammingError(
                f'Index "{index.name}" needs column "{column.name}" as it is. Drop that first.'
            )
    if table.primary_key and column.id in table.primary_key.functions:
        check_aggregate_function(table.primary_key.functions[column.id], column)
    _rewrite(context, table, _with_column(table, column), column, using)


def _rewrite(
    context: TransactionContext, old: Table, new: Table, column: Column, value: str
) -> None:
    """Replace all the table's rows. `column` gets `value`, an SQL expression of the old row."""
    new = for_new_generation(new)
    items = (
        f'{subquery(value) if each.id == column.id else identifier(each.name)} AS "value {each.id}"'
        for each in new.columns
    )
    rows, table_data = (
        context.row_writer(new, None, may_log=False),
        context.snapshot.table_data(old),
    )
    with context.prepare_for_write(
        f"SELECT {', '.join(items)} FROM {full_name(old)}", None, INTERNAL_QUERY
    ) as prepared:
        given = prepared.cursor.columns(prepared.sql) or []
        source = conform(new, prepared.sql, given, new.columns)
        if old.hidden_column:
            source = with_hidden_column(context.lake, prepared.scanner, old, table_data, source)
        rows.write(prepared.cursor, source)
    if start_generation(context, _OPERATION, old, new, rows) != table_data.live_rows:
        raise ProgrammingError(f'The expression for "{column.name}" must give one value a row.')


def _check_no_nulls(context: TransactionContext, table: Table, column: Column) -> None:
    context.transaction.guard(table)
    query = f"SELECT 1 FROM {full_name(table)} WHERE {identifier(column.name)} IS NULL LIMIT 1"
    with context.prepare_for_write(query, None, INTERNAL_QUERY) as prepared:
        if prepared.cursor.run(prepared.sql):
            raise IntegrityError(null_failure(table, column))


def _check_may_change(table: Table, column: Column) -> None:
    if role := fixed_role(table, column):
        raise ProgrammingError(f'Column "{column.name}" is {role}, and must stay as it is.')


def _check_name_free(table: Table, name: str) -> None:
    if fold_case(name) in table.columns_by_name:
        raise ProgrammingError(f'Table "{table.name}" already has a column "{name}".')


def _layout_keyed_on(snapshot: Snapshot, table: Table, column: Column) -> Layout | None:
    """Return the table's own order, or an index of a user's, that is keyed on the column."""
    for layout in (Layout.from_table(table), *snapshot.definitions.index_layouts(table)):
        keys = layout.index.input_ids if layout.index else {key.column_id for key in layout.keys}
        if column.id in keys and not (layout.index and layout.index.is_advised):
            return layout
    return None


def _with_column(table: Table, column: Column) -> Table:
    """Return the table with `column` in the place of the column that has its id."""
    return replace(table, columns=tuple(column if c.id == column.id else c for c in table.columns))
