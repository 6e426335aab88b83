"""The changes that ALTER TABLE makes to columns.

Files and log entries refer to columns by id, so most changes touch only the definition. The rows
are rewritten for a new type, and for a new column whose value is not one constant.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.errors import ConflictError, IntegrityError, ProgrammingError
from skipstone.model.schema.constraints import ConstraintKind
from skipstone.model.schema.definitions import Column, Index, Table
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.dependencies import with_cascading_drops
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import SqlType
from skipstone.read.query_runner import INTERNAL_QUERY
from skipstone.sql.ast_statements import ColumnSpec
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.row_expressions import inputs_of
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.time_functions import clock_functions_of
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import alter as al
from skipstone.sql.quoting import identifier, literal, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.column_definitions import (
    add_sequences,
    check_definition,
    declared_columns,
    with_column,
    with_computed_values,
)
from skipstone.statements.ddl.common import last_publication
from skipstone.statements.ddl.replace_table import (
    check_same_definition,
    for_new_generation,
    start_generation,
)
from skipstone.statements.ddl.struct_fields import with_changed_field
from skipstone.statements.ddl.table_definition import (
    check_aggregate_function,
    check_key_column,
    fixed_role,
)
from skipstone.table.schema_change import index_fits, new_columns
from skipstone.table.upsert.key_resolution import with_hidden_column
from skipstone.write.coercion import conform, null_failure
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone")
OPERATION = "ALTER TABLE"


def alter_column(context: TransactionContext, table: Table, alteration: al.Alteration) -> None:
    """Apply a change to a column that exists."""
    match alteration:
        case al.DropColumn(name, if_exists, cascade):
            if not if_exists or fold_case(name) in table.columns_by_name:
                _drop_column(context, table, table.column(name), cascade)
        case al.RenameColumn(name, new_name):
            if fold_case(new_name) != fold_case(name):
                _check_name_free(table, new_name)
            _replace_column(context, table, replace(table.column(name), name=new_name))
        case al.SetDefault(name, default):
            column = table.column(name)
            rest = f"DEFAULT {subquery(default)}" if default else ""
            [new] = declared_columns(
                context, [ColumnSpec(name, identifier(name), column.type.text, rest)]
            )
            _replace_column(context, table, replace(column, default=new.default, identity=None))
        case al.SetNotNull(name, not_null):
            if not not_null and table.column(name) in table.primary_key_columns:
                _check_may_change(table, table.column(name))
            if not_null:
                _check_no_nulls(context, table, table.column(name))
            _replace_column(context, table, replace(table.column(name), not_null=not_null))
        case al.SetType(name, type_, using):
            set_type(context, table, table.column(name), type_, using or identifier(name))
        case al.ChangeField():
            added = declared_columns(context, [alteration.added])[0] if alteration.added else None
            column = table.column(alteration.path[0])
            if value := with_changed_field(identifier(column.name), column, alteration, added):
                if column.default:
                    old = f"CAST({subquery(column.default)} AS {column.type.text})"
                    default = with_changed_field(old, column, alteration, added) or old
                    column = replace(column, default=_folded(context, column, default))
                set_type(context, table, column, "", value)


def _folded(context: TransactionContext, column: Column, default: str) -> str:
    """Return a default as one literal if it is constant, or it would grow with each change."""
    with context.engine.cursor() as cursor:
        [(_, type_)] = cursor.columns(f"SELECT {default}") or []
    column = replace(column, type=type_, default=default)
    is_constant, text = _constant_default(context, column)
    may_fold = is_constant and not clock_functions_of([column])
    return f"CAST({text or 'NULL'} AS {type_.text})" if may_fold else default


def _replace_column(context: TransactionContext, table: Table, column: Column) -> None:
    new = with_column(table, column)
    if new.constraints or new.generated_columns:
        check_definition(context.engine, new)
    redefine(context.transaction, table, new)


def add_declared_column(context: TransactionContext, table: Table, spec: ColumnSpec) -> None:
    _check_name_free(table, spec.name)
    [column] = declared_columns(context, [spec], table)
    new = replace(table, columns=(*table.columns, column))
    new, sequences = with_computed_values(context, new, [spec])
    if spec.generated:
        check_definition(context.engine, new)
    add_column(context, table, new.columns[-1])
    add_sequences(context, sequences)


def redefine(transaction: Transaction, old: Table, new: Table, cascades: bool = False) -> None:
    """Change the table's definition, and none of its rows. Drop the indexes that go with a column.

    Args:
        cascades: Whether to drop all the indexes and materialized views that it would break.
    """
    known = transaction.snapshot.definitions.by_id

    def pending_op(snapshot: Snapshot) -> Change:
        check_same_definition(snapshot, old)
        removed: list[MetadataEntry] = [old]
        for column in (each for each in old.columns if each.id not in new.columns_by_id):
            if column.id in (key.column_id for key in Layout.from_table(old).keys):
                raise ProgrammingError(
                    f'Column "{column.name}" is in the table\'s CLUSTER BY, and must stay.'
                )
            for index in snapshot.definitions.indexes(old):
                if column.id in index.input_ids:
                    if index.id not in known and not index.is_advised:
                        raise ConflictError(f'Another transaction has indexed "{column.name}".')
                    _check_goes_with(index, column, cascades)
                    removed += snapshot.entries_of_index(index)
        return with_cascading_drops(snapshot, Change(OPERATION, [new], removed), cascades)

    transaction.apply(pending_op)


def add_column(context: TransactionContext, table: Table, column: Column) -> None:
    """Add a column. Older rows read its default as a constant, or else are rewritten with it."""
    is_constant, fill = _constant_default(context, column)
    columns = (*table.columns, replace(column, fill=fill))
    new = replace(table, columns=columns, last_column_id=column.id)
    if column.generated or not is_constant:
        _rewrite(context, table, new, column, column.default or "NULL")
        return
    if column.not_null and fill is None:
        context.transaction.guard(table)
        if context.snapshot.table_data(table).live_rows:
            raise IntegrityError(null_failure(table, column))
    redefine(context.transaction, table, new)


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
    if table.writable_columns == (column,):
        raise ProgrammingError(f'"{column.name}" is the only column of table "{table.name}".')
    while cascades and (readers := _generated_from(table, column)):
        _drop_column(context, table, readers[0], cascades)
        table = context.snapshot.definitions.table(table.id) or table
    alone = [
        c
        for c in table.constraints
        if (c.kind, c.column_ids) == (ConstraintKind.CHECK, (column.id,))
    ]
    old, table = (
        table,
        replace(table, constraints=tuple(c for c in table.constraints if c not in alone)),
    )
    _check_may_change(table, column)
    columns, key = tuple(each for each in table.columns if each.id != column.id), table.primary_key
    if key:
        key = replace(key, functions={i: f for i, f in key.functions.items() if i != column.id})
    redefine(context.transaction, old, replace(table, columns=columns, primary_key=key), cascades)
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
    type_ids: tuple[str, ...] = ()
    if type_:
        reader = TokenReader(type_)
        spec = ColumnSpec(
            column.name, identifier(column.name), reader.until("COLLATE"), reader.until()
        )
        [new] = declared_columns(context, [spec])
        new_type, type_ids = new.type, new.type_ids
    else:
        query = f"SELECT {subquery(using)} AS v FROM {full_name(table)}"
        with context.prepare_for_write(query, None, INTERNAL_QUERY) as prepared:
            found = (prepared.cursor.columns(prepared.sql) or [])[0][1]
        new_type = new_columns([(column.name, found)])[0].type
    keeps_values = using == identifier(column.name) and _widens(context, column.type, new_type)
    if not keeps_values or (column == table.sequence_column and table.hidden_column):
        _check_may_change(table, column)
    if column.generated:
        raise ProgrammingError(f'Column "{column.name}" is generated. Drop it, and add it again.')
    column = replace(column, type=new_type, dtype_metadata=None, type_ids=type_ids)
    check_definition(context.engine, with_column(table, column))  # the default must still fit
    # An index of the advisor's that does not fit the new type is left behind by the rewrite.
    layouts = context.snapshot.definitions.layouts(table)
    layouts = tuple(each for each in layouts if not (each.index and each.index.is_advised))
    if any(key.column_id == column.id for layout in layouts for key in layout.keys):
        check_key_column(column)
    for index in context.snapshot.definitions.indexes(table):
        if not index.is_advised and not index_fits(index, with_column(table, column)):
            raise ProgrammingError(
                f'Index "{index.name}" needs column "{column.name}" as it is. Drop that first.'
            )
    if table.primary_key and column.id in table.primary_key.functions:
        check_aggregate_function(table.primary_key.functions[column.id], column)
    _rewrite(context, table, with_column(table, column), column, using)


def _widens(context: TransactionContext, old: SqlType, new: SqlType) -> bool:
    """Whether both types are exact numbers, and the new one has every value of the old one."""
    if not all(each.id.endswith(("int", "integer", "decimal")) for each in (old, new)):
        return False
    with context.engine.cursor() as cursor:
        [(common, _)] = cursor.evaluate([f"coalesce(NULL::{old.text}, NULL::{new.text})"], None)
    return common == new.text and _scale(old) <= _scale(new)


def _scale(type_: SqlType) -> int:
    return decimal_size(type_.text)[1] if type_.id == "decimal" else 0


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
    if start_generation(context, OPERATION, old, new, rows) != table_data.live_rows:
        raise ProgrammingError(f'The expression for "{column.name}" must give one value a row.')


def _check_no_nulls(context: TransactionContext, table: Table, column: Column) -> None:
    context.transaction.guard(table)
    query = f"SELECT 1 FROM {full_name(table)} WHERE {identifier(column.name)} IS NULL LIMIT 1"
    with context.prepare_for_write(query, None, INTERNAL_QUERY) as prepared:
        if prepared.cursor.run(prepared.sql):
            raise IntegrityError(null_failure(table, column))


def _check_may_change(table: Table, column: Column) -> None:
    roles = [fixed_role(table, column)]
    roles += (
        f'in the constraint "{c.name}"' for c in table.constraints if column.id in c.column_ids
    )
    roles += (f'read by the generated column "{c.name}"' for c in _generated_from(table, column))
    for role in filter(None, roles):
        raise ProgrammingError(f'Column "{column.name}" is {role}, and must stay as it is.')


def _generated_from(table: Table, column: Column) -> list[Column]:
    return [each for each in table.generated_columns if inputs_of(each.generated or "", [column])]


def _check_name_free(table: Table, name: str) -> None:
    if fold_case(name) in table.columns_by_name:
        raise ProgrammingError(f'Table "{table.name}" already has a column "{name}".')


def _check_goes_with(index: Index, column: Column, cascades: bool) -> None:
    """Refuse to drop an index with a column, if it is a constraint or serves other columns too."""
    is_needless = index.input_ids == {column.id} and not index.is_unique
    if not (cascades or is_needless or index.is_advised):
        raise ProgrammingError(
            f'Column "{column.name}" is a key of index "{index.name}". Drop that first, or add '
            "CASCADE."
        )
