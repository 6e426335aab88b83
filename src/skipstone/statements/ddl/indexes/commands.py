"""Handlers of CREATE, ALTER and DROP INDEX.

An index is built from the table's cubes, in the statement's own transaction, unless Hive's WITH
DEFERRED REBUILD leaves it empty until ALTER INDEX ... REBUILD. Hive's aggregate indexes are passed
on to `hive_aggregate`.
"""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError
from skipstone.index.registry import check_index
from skipstone.model.schema.definitions import Index, Table
from skipstone.model.schema.hive_index_tables import index_table
from skipstone.model.schema.partitions import matches_filter
from skipstone.model.state.change import Change
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available
from skipstone.statements.ddl.external import record_all_source_changes
from skipstone.statements.ddl.indexes import hive_aggregate as aggregates
from skipstone.statements.ddl.indexes.definition import (
    define_index,
    find_index,
    handler_options,
    indexes_named,
)
from skipstone.statements.ddl.indexes.show import build_receipt
from skipstone.statements.ddl.partitions import partition_choice
from skipstone.statements.ddl.temp_objects import run_temp_ddl
from skipstone.statements.results import StatementResult
from skipstone.write.transaction import Transaction, check_unchanged

_REBUILD = "REBUILD INDEX"


def create_index(
    context: TransactionContext, statement: st.CreateIndex, params: Params
) -> StatementResult:
    """Define an index, and build it in the same transaction.

    An index that has outlived CREATE OR REPLACE TABLE may be created again. If its definition is
    unchanged, it keeps what was built.
    """
    if statement.or_replace:
        raise NotSupportedError("An index cannot be replaced in one step. DROP INDEX first.")
    if context.namespace.is_temporary(statement.table):  # which DuckDB keeps, and indexes itself
        run_temp_ddl(context, statement.table, statement.text)
        return StatementResult()
    context.transaction.check_writable()
    table, name = context.namespace.table(statement.table), statement.name[-1]
    if statement.is_unique and (statement.kind != "sorted" or statement.hive or table.external):
        raise NotSupportedError("A unique index is a sorted copy, of a table that is not external.")
    if fold_case(name) == fold_case(table.name):
        raise ProgrammingError("An index cannot have the name of its table.")
    aggregate = aggregates.find_aggregate(context.namespace, statement.name, statement.table)
    other = aggregate or _index_named(context.snapshot, table, name)
    if statement.if_not_exists and other:
        return StatementResult()
    if aggregate or (other and statement.kind == aggregates.KIND):
        raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
    if statement.kind == aggregates.KIND:
        return aggregates.create_aggregate(context, table, statement)
    table = _flushed(context, statement.table)
    index = define_index(context, table, statement)
    old = _index_named(context.snapshot, table, name)
    if statement.if_not_exists and old:  # created by another, in the version after the flush
        return StatementResult()
    if old and old == replace(index, id=old.id, inherited=True):
        index = replace(index, id=old.id)

    def pending_op(snapshot: Snapshot) -> Change:
        check_unchanged(snapshot, table)
        if _index_named(snapshot, table, name) != old or (old and not old.inherited):
            raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
        removed = (
            [] if old is None else [old] if old.id == index.id else snapshot.entries_of_index(old)
        )
        _check_no_clash(snapshot.after(Change("", remove=removed), snapshot.version), table, index)
        return Change("CREATE INDEX", [index], removed)

    context.transaction.apply(pending_op)
    context.cube_builder.build(Layout.from_index(table, index), "CREATE INDEX")
    return build_receipt(context.engine, context.snapshot, Layout.from_index(table, index))


def rebuild_index(
    context: TransactionContext, statement: st.RebuildIndex, params: Params
) -> StatementResult:
    """Run ALTER INDEX ... REBUILD.

    It ends a DEFERRED REBUILD, for the partitions that it names or for all. Without a PARTITION
    clause, it also applies any changed IDXPROPERTIES.
    """
    context.transaction.check_writable()
    if view := aggregates.find_aggregate(context.namespace, statement.name, statement.table):
        return aggregates.rebuild_aggregate(context, view)
    table = find_index(context.namespace, statement.name, statement.table)[0]
    _flushed(context, (table.schema, table.name))
    table, old = find_index(context.namespace, statement.name, statement.table)
    choice = partition_choice(context.engine, table, statement.partition)
    new = replace(old, only_for=None)
    if choice and not old.is_summary:
        raise NotSupportedError("A copy spans the partitions, so it is rebuilt as a whole.")
    if choice and old.only_for is not None:
        new = replace(old, only_for=tuple(dict.fromkeys([*old.only_for, tuple(choice.items())])))
    elif old.hive and not choice:
        options = handler_options(old.kind, old.hive.properties)
        # A new id, so that no summary that was built with the old options can come back.
        new = new if options == old.options else replace(new, id=new_id(), options=options)
    _redefine(context.transaction, _REBUILD, table, old, new)
    layout = Layout.from_index(table, new)
    if layout.is_summary:
        cubes = context.snapshot.table_data(table).own_cubes.cubes
        context.cube_builder.summarize(
            layout, [c for c in cubes if matches_filter(c.partition, choice)], _REBUILD
        )
    else:
        context.cube_builder.rebuild(layout, _REBUILD)
    return build_receipt(context.engine, context.snapshot, layout)


def set_properties(
    context: TransactionContext, statement: st.SetIndexProperties, params: Params
) -> StatementResult:
    """Check and record new IDXPROPERTIES. They take effect at the next REBUILD."""
    context.transaction.check_writable()
    if view := aggregates.find_aggregate(context.namespace, statement.name, statement.table):
        aggregates.set_aggregate_properties(context, view, statement.properties)
        return StatementResult()
    table, index = find_index(context.namespace, statement.name, statement.table)
    if index.hive is None:
        raise NotSupportedError(
            f'Index "{index.name}" was not created in Hive\'s form, so it has no IDXPROPERTIES.'
        )
    properties = {**index.hive.properties, **statement.properties}
    check_index(
        Layout.from_index(table, replace(index, options=handler_options(index.kind, properties)))
    )
    new = replace(index, hive=replace(index.hive, properties=properties))
    _redefine(context.transaction, "ALTER INDEX", table, index, new)
    return StatementResult()


def drop_index(context: TransactionContext, statement: st.Drop) -> None:
    context.transaction.check_writable()
    namespace = context.namespace
    if statement.if_exists and statement.table and not namespace.find(statement.table):
        return
    if view := aggregates.find_aggregate(namespace, statement.name, statement.table):
        aggregates.drop_aggregate(context.transaction, view, statement.cascade)
        return
    if statement.if_exists and not indexes_named(namespace, statement.name, statement.table)[0]:
        return
    _, index = find_index(namespace, statement.name, statement.table)
    if index.is_implicit:
        raise ProgrammingError(
            f'Index "{index.name}" serves a UNIQUE constraint. Drop that instead.'
        )

    def pending_op(snapshot: Snapshot) -> Change:
        current = snapshot.definitions.by_id.get(index.id)
        if not isinstance(current, Index):
            raise ConflictError(f'Another transaction has dropped the index "{index.name}".')
        return Change("DROP INDEX", remove=snapshot.entries_of_index(current))

    context.transaction.apply(pending_op)


def _redefine(
    transaction: Transaction, operation: str, table: Table, old: Index, new: Index
) -> None:
    """Replace an index's definition. If its id changes, its cubes or summaries are dropped."""

    def pending_op(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        if snapshot.definitions.by_id.get(old.id) != old:
            raise ConflictError(f'Another transaction has dropped or altered "{old.name}".')
        removed = [old] if new.id == old.id else snapshot.entries_of_index(old)
        return None if new == old else Change(operation, [new], removed)

    transaction.apply(pending_op, always=True)


def _check_no_clash(snapshot: Snapshot, table: Table, index: Index) -> None:
    """Refuse an index whose index table's name, or whose expression key's id, is already taken.

    An index table is the table through which an index in Hive's form is queried. The id of a key
    that is an expression is a checksum, which another expression may have too.
    """
    shown = index_table(table, index)
    if shown and (
        other := check_name_available(snapshot, shown.schema, shown.name, "", if_not_exists=True)
    ):
        raise ProgrammingError(f'The name "{other.name}" is in use. IN TABLE can give another.')
    others = (
        each for other in snapshot.definitions.indexes(table) for each in other.expression_keys
    )
    known = {each.column.id: (each.sql, each.time_zone) for each in others}
    for each in index.expression_keys:
        if known.setdefault(each.column.id, (each.sql, each.time_zone)) != (
            each.sql,
            each.time_zone,
        ):
            raise NotSupportedError(
                f"{each.column.name} has the checksum of another key. Write it otherwise."
            )


def _flushed(context: TransactionContext, name: Name) -> Table:
    """Return the table, after making as many of its rows as possible ready for an index.

    An index is built from cubes. So an external table's source is recorded, and an autocommit
    statement flushes the log. Either may move the transaction on to a later version.
    """
    table, transaction = context.namespace.table(name), context.transaction
    if table.external:
        record_all_source_changes(context, [table])
    if (
        context.is_autocommit
        and not transaction.holds_lock
        and context.snapshot.table_data(table).log
    ):
        context.connection_state.compactor.flush(table)
        transaction.restart(context.lake.catalog.snapshot())
    return context.namespace.table(name)


def _index_named(snapshot: Snapshot, table: Table, name: str) -> Index | None:
    indexes = snapshot.definitions.indexes(table)
    return next((index for index in indexes if fold_case(index.name) == fold_case(name)), None)
