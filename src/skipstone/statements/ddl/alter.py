"""The handler of ALTER TABLE and ALTER VIEW. `alter_columns` has the changes of columns.

A change of the primary key, the merge properties, the partitioning or the order runs as the CREATE
OR REPLACE TABLE that rearranges the table: see `replace_options`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.state.change import Change
from skipstone.model.state.name_resolution import check_not_index_table
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import Alter, CreateTable
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser import alter as al
from skipstone.sql.parser.script import parse_script
from skipstone.sql.parser.table_elements import AnyConstraint, PrimaryKeySpec
from skipstone.sql.quoting import identifiers, literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.alter_columns import (
    OPERATION,
    add_declared_column,
    alter_column,
    redefine,
)
from skipstone.statements.ddl.common import check_name_available, entries_to_remove, kind_of
from skipstone.statements.ddl.constraints import index_unique_constraints, with_constraints
from skipstone.statements.ddl.create_table import create_table
from skipstone.statements.ddl.partitions import drop_partitions, partition_choice
from skipstone.statements.ddl.replace_table import swap_tables
from skipstone.statements.ddl.table_properties import (
    NONE,
    check_properties,
    merge_engine_properties,
    property_name,
)
from skipstone.statements.ddl.temp_objects import check_not_temp_view, run_temp_ddl
from skipstone.statements.results import StatementResult
from skipstone.write.transaction import Transaction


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
    if not isinstance(alteration, al.SetProperties):
        table.check_changeable()
    match alteration:
        case al.ChangeLayout(clause):
            if "PRIMARY KEY" in clause[:12] and not table.primary_key:
                raise ProgrammingError(f'Table "{table.name}" has no PRIMARY KEY.')
            _rearrange(context, table, clause)
        case al.SetProperties():
            _set_properties(context, table, alteration)
        case al.AddColumns(columns, constraints, if_not_exists):
            if not (if_not_exists and fold_case(columns[0].name) in table.columns_by_name):
                for column in columns:
                    add_declared_column(context, _current(context, table), column)
                _add_constraints(context, table, constraints)
        case al.AddConstraint(constraint):
            _add_constraints(context, table, [constraint])
        case al.DropConstraint(name, if_exists):
            kept = tuple(
                each for each in table.constraints if fold_case(each.name) != fold_case(name)
            )
            if kept != table.constraints:
                _change_constraints(context, table, replace(table, constraints=kept))
            elif not if_exists:
                raise ProgrammingError(f'Table "{table.name}" has no constraint "{name}".')
        case al.Swap(other):
            swap_tables(context, table, context.namespace.table(other))
        case al.AddPartitions(partitions):  # a partition exists while it has rows
            for values in partitions:
                partition_choice(context.engine, table, values)
        case _:
            alter_column(context, table, alteration)


def _current(context: TransactionContext, table: Table) -> Table:
    return context.snapshot.definitions.table(table.id) or table


def _set_properties(context: TransactionContext, table: Table, change: al.SetProperties) -> None:
    merging = merge_engine_properties({**dict.fromkeys(change.reset, NONE), **change.properties})
    gone = set(map(property_name, (*change.reset, *change.properties)))
    kept = {name: value for name, value in table.properties.items() if name not in gone}
    new = replace(table, properties=kept | check_properties(change.properties)[0])
    redefine(context.transaction, table, new)
    if merging:
        table.check_changeable()
        pairs = (f"{literal(name)} = {literal(value)}" for name, value in merging.items())
        _rearrange(context, new, f"WITH ({', '.join(pairs)})")


def _rearrange(context: TransactionContext, table: Table, clause: str) -> None:
    """Rewrite the table with a clause of CREATE TABLE, and all else as it is."""
    name = full_name(table)
    [statement] = parse_script(f"CREATE OR REPLACE TABLE {name} {clause}\nAS FROM {name}")
    assert isinstance(statement, CreateTable)
    create_table(context, statement, None, OPERATION)


def _add_constraints(
    context: TransactionContext, table: Table, constraints: Sequence[AnyConstraint]
) -> None:
    for each in constraints:
        table = _current(context, table)
        if not isinstance(each, PrimaryKeySpec):
            _change_constraints(context, table, with_constraints(context, table, [each]))
        elif table.primary_key:
            raise ProgrammingError(f'Table "{table.name}" already has a PRIMARY KEY.')
        else:
            merges = " NOT ENFORCED" * (not each.is_enforced)
            _rearrange(context, table, f"(PRIMARY KEY ({identifiers(each.columns)}){merges})")


def _change_constraints(context: TransactionContext, old: Table, new: Table) -> None:
    redefine(context.transaction, old, new)
    index_unique_constraints(context, new, OPERATION)
