"""CREATE, ALTER and DROP INDEX."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.engine.private_api import Params
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError
from skipstone.index.registry import check_index
from skipstone.model.schema.definitions import Index, Table
from skipstone.model.schema.hive_index_tables import index_table
from skipstone.model.schema.partitions import is_chosen
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql import ast_statements as st
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import occupant
from skipstone.statements.ddl.external import catch_up_all
from skipstone.statements.ddl.indexes import hive_aggregate as aggregates
from skipstone.statements.ddl.indexes.definition import (
    define_index,
    find_index,
    handlers_options,
    indexes_named,
)
from skipstone.statements.ddl.indexes.show import build_receipt
from skipstone.statements.ddl.partitions import chosen
from skipstone.statements.results import StatementResult
from skipstone.write.transaction import Transaction, check_unchanged

_REBUILD = "REBUILD INDEX"


def create_index(
    context: TransactionContext, statement: st.CreateIndex, params: Params
) -> StatementResult:
    if statement.or_replace:
        raise NotSupportedError("An index cannot be replaced in one step. DROP INDEX first.")
    context.transaction.check_writable()
    table, name = context.namespace.table(statement.table), statement.name[-1]
    if fold_case(name) == fold_case(table.name):
        raise ProgrammingError("An index cannot have the name of its table.")
    aggregate = aggregates.find_aggregate(context.namespace, statement.name, statement.table)
    other = aggregate or _namesake(context.snapshot, table, name)
    if statement.if_not_exists and other:
        return StatementResult()
    if aggregate or (other and statement.kind == aggregates.KIND):
        raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
    if statement.kind == aggregates.KIND:
        return aggregates.create_aggregate(context, table, statement)
    table = _flushed(context, statement.table)
    index, old = define_index(context, table, statement), _namesake(context.snapshot, table, name)
    if statement.if_not_exists and old:  # the flush has moved on to a later version
        return StatementResult()
    if old and old == replace(index, id=old.id, inherited=True):
        index = replace(index, id=old.id)

    def step(snapshot: Snapshot) -> Change:
        check_unchanged(snapshot, table)
        if _namesake(snapshot, table, name) != old or (old and not old.inherited):
            raise ProgrammingError(f'Table "{table.name}" already has an index named "{name}".')
        gone = (
            [] if old is None else [old] if old.id == index.id else _parts_of(snapshot, table, old)
        )
        _check_free(snapshot.after(Change("", remove=gone), snapshot.version), table, index)
        return Change("CREATE INDEX", [index], gone)

    context.transaction.apply(step)
    context.rewriter.build(Layout.of_index(table, index), "CREATE INDEX")
    return build_receipt(context.engine, context.snapshot, Layout.of_index(table, index))


def rebuild_index(
    context: TransactionContext, statement: st.RebuildIndex, params: Params
) -> StatementResult:
    """It ends a deferral, for the partitions that it names, and applies IDXPROPERTIES."""
    context.transaction.check_writable()
    if view := aggregates.find_aggregate(context.namespace, statement.name, statement.table):
        return aggregates.rebuild_aggregate(context, view)
    table = find_index(context.namespace, statement.name, statement.table)[0]
    _flushed(context, (table.schema, table.name))
    table, old = find_index(context.namespace, statement.name, statement.table)
    choice, new = chosen(context.engine, table, statement.partition), replace(old, only_for=None)
    if choice and not old.is_summary:
        raise NotSupportedError("A copy spans the partitions, so it is rebuilt as a whole.")
    if choice and old.only_for is not None:
        new = replace(old, only_for=tuple(dict.fromkeys([*old.only_for, tuple(choice.items())])))
    elif old.hive and not choice:
        options = handlers_options(old.kind, old.hive.properties)
        # Under a new id, so that no summary that was built otherwise can come back.
        new = new if options == old.options else replace(new, id=new_id(), options=options)
    _redefine(context.transaction, _REBUILD, table, old, new)
    layout = Layout.of_index(table, new)
    if layout.is_summary:
        cubes = context.snapshot.table_data(table).own.cubes
        context.rewriter.summarize(
            layout, [c for c in cubes if is_chosen(c.partition, choice)], _REBUILD
        )
    else:
        context.rewriter.rebuild(layout, _REBUILD)
    return build_receipt(context.engine, context.snapshot, layout)


def set_properties(
    context: TransactionContext, statement: st.SetIndexProperties, params: Params
) -> StatementResult:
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
        Layout.of_index(table, replace(index, options=handlers_options(index.kind, properties)))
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
    table, index = find_index(namespace, statement.name, statement.table)

    def step(snapshot: Snapshot) -> Change:
        now = snapshot.definitions.by_id.get(index.id)
        if not isinstance(now, Index):
            raise ConflictError(f'Another transaction has dropped the index "{index.name}".')
        return Change("DROP INDEX", remove=_parts_of(snapshot, table, now))

    context.transaction.apply(step)


def _redefine(
    transaction: Transaction, operation: str, table: Table, old: Index, new: Index
) -> None:
    def step(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        if snapshot.definitions.by_id.get(old.id) != old:
            raise ConflictError(f'Another transaction has dropped or altered "{old.name}".')
        gone = [old] if new.id == old.id else _parts_of(snapshot, table, old)
        return None if new == old else Change(operation, [new], gone)

    transaction.apply(step, always=True)


def _check_free(snapshot: Snapshot, table: Table, index: Index) -> None:
    shown = index_table(table, index)
    if shown and (other := occupant(snapshot, shown.schema, shown.name, "", if_not_exists=True)):
        raise ProgrammingError(f'The name "{other.name}" is in use. IN TABLE can give another.')
    others = (each for other in snapshot.definitions.indexes(table) for each in other.computed)
    known = {each.column.id: (each.sql, each.zone) for each in others}
    for each in index.computed:
        if known.setdefault(each.column.id, (each.sql, each.zone)) != (each.sql, each.zone):
            raise NotSupportedError(
                f"{each.column.name} has the checksum of another key. Write it otherwise."
            )


def _flushed(context: TransactionContext, name: Name) -> Table:
    """An index is built from cubes, so a lone statement first has the log turned into one."""
    table, transaction = context.namespace.table(name), context.transaction
    if table.external:
        catch_up_all(context, [table])
    if (
        context.is_autocommit
        and not transaction.holds_lock
        and context.snapshot.table_data(table).log
    ):
        context.connection_state.compactor.flush(table)
        transaction.restart(context.lake.catalog.snapshot())
    return context.namespace.table(name)


def _namesake(snapshot: Snapshot, table: Table, name: str) -> Index | None:
    indexes = snapshot.definitions.indexes(table)
    return next((index for index in indexes if fold_case(index.name) == fold_case(name)), None)


def _parts_of(snapshot: Snapshot, table: Table, index: Index) -> list[MetadataEntry]:
    return [index, *snapshot.table_data(table).parts_of_index(index.id)]
