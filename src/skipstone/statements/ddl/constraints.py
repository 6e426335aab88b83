"""Builds the definitions of CHECK, UNIQUE and FOREIGN KEY constraints, and indexes the unique ones.

`write/constraints.py` enforces them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import fold_case, new_id, unused_name
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import Index, SortColumn, Table
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import ConstraintSpec
from skipstone.sql.codegen.row_expressions import inputs_of
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.column_definitions import check_definition, row_expression
from skipstone.write.coercion import columns_named

_SUFFIXES = {
    ConstraintKind.CHECK: "check",
    ConstraintKind.UNIQUE: "key",
    ConstraintKind.FOREIGN_KEY: "fkey",
}


def with_constraints(
    context: TransactionContext, table: Table, specs: Sequence[ConstraintSpec]
) -> Table:
    """Return the table with further constraints, once DuckDB has accepted its whole definition."""
    # A foreign key may refer to a later UNIQUE of its own table.
    for spec in sorted(specs, key=lambda each: each.kind is ConstraintKind.FOREIGN_KEY):
        ids = tuple(each.id for each in columns_named(table, spec.columns))
        new, names = Constraint(spec.kind, "", ids, is_enforced=spec.is_enforced), list[str]()
        if spec.kind is ConstraintKind.CHECK:
            sql = row_expression(context, table, spec.condition, "A CHECK")
            new = replace(
                new, sql=sql, column_ids=tuple(c.id for c in inputs_of(sql, table.columns))
            )
        elif spec.kind is ConstraintKind.FOREIGN_KEY:
            new, names = _with_parent(context, table, new, spec)
        taken = {fold_case(each.name) for each in table.constraints}
        if spec.name and fold_case(spec.name) in taken:
            raise ProgrammingError(f'Table "{table.name}" already has a constraint "{spec.name}".')
        own = (table.columns_by_id[each].name for each in new.column_ids)
        name = spec.name or unused_name(
            "_".join([table.name, *own, *names, _SUFFIXES[spec.kind]]), taken
        )
        table = replace(table, constraints=(*table.constraints, replace(new, name=name)))
    if table.constraints or table.generated_columns:
        check_definition(context.engine, table)
    return table


def _with_parent(
    context: TransactionContext, table: Table, key: Constraint, spec: ConstraintSpec
) -> tuple[Constraint, list[str]]:
    """Return a foreign key with what it refers to, and the names of the columns there."""
    namespace = context.namespace
    is_own = fold_case(spec.parent[-1]) == fold_case(table.name) and (
        len(spec.parent) == 1 or namespace.schema_for_new(spec.parent) == table.schema
    )
    beside = (table.schema, *spec.parent)
    is_beside = len(spec.parent) == 1 and namespace.find(beside)
    parent = table if is_own else namespace.table(beside if is_beside else spec.parent)
    if parent.external:
        raise NotSupportedError(f'A foreign key cannot refer to "{parent.name}": it is external.')
    if not (theirs := columns_named(parent, spec.parent_columns) or parent.primary_key_columns):
        raise ProgrammingError(f'Table "{parent.name}" has no PRIMARY KEY to refer to.')
    own, ids = columns_named(table, spec.columns), tuple(each.id for each in theirs)
    if len(own) != len(theirs):
        raise ProgrammingError("A foreign key has as many columns as the key that it refers to.")
    if key.is_enforced and set(ids) not in map(
        set, context.snapshot.definitions.unique_keys(parent)
    ):
        listed = ", ".join(each.name for each in theirs)
        raise ProgrammingError(f'({listed}) is no PRIMARY KEY of "{parent.name}", and not UNIQUE.')
    for column, other in zip(own, theirs, strict=True):
        if column.type.text != other.type.text:
            raise ProgrammingError(
                f'Column "{column.name}" is {column.type.text}, but refers to "{other.name}", '
                f"which is {other.type.text}."
            )
    key = replace(key, parent_id=None if is_own else parent.id, parent_column_ids=ids)
    return key, [each.name for each in theirs]


def without_foreign_keys(table: Table) -> Table:
    """Return a table's definition for a copy of it, which must not hold on to other tables."""
    return replace(table, constraints=tuple(e for e in table.constraints if not e.parent_id))


def index_unique_constraints(context: TransactionContext, table: Table, operation: str) -> None:
    """Give each UNIQUE constraint a sorted copy of its columns, and drop those of former ones."""
    wanted = dict.fromkeys(
        each.column_ids
        for each in table.enforced(ConstraintKind.UNIQUE)
        if all(table.columns_by_id[id_].can_be_key for id_ in each.column_ids)
        and each.column_ids != (table.primary_key and table.primary_key.column_ids)
    )
    indexes = context.snapshot.definitions.indexes(table)
    had = {tuple(key.column_id for key in e.keys): e for e in indexes if e.is_implicit}
    names, added = (
        {fold_case(table.name), *(fold_case(each.name) for each in indexes)},
        list[Index](),
    )
    for ids in (each for each in wanted if each not in had):
        name = next(e.name for e in table.enforced(ConstraintKind.UNIQUE) if e.column_ids == ids)
        names.add(fold_case(name := unused_name(name, names)))
        keys = tuple(map(SortColumn, ids))
        added.append(Index(new_id(), table.id, name, "sorted", keys, (), is_implicit=True))
    dropped = [index for ids, index in had.items() if ids not in wanted]

    def pending_op(snapshot: Snapshot) -> Change:
        removed: list[MetadataEntry] = [e for i in dropped for e in snapshot.entries_of_index(i)]
        return Change(operation, added, removed)

    if added or dropped:
        context.transaction.apply(pending_op)
    for index in added:
        context.cube_builder.build(Layout.from_index(table, index), operation)
