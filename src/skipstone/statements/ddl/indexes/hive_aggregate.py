"""Hive's aggregate index, which is stored as a materialized view.

Hive keeps an index's rows in an *index table*, which IN TABLE may name. Here the view has that
name, and groups the indexed table by the index keys and the partition columns.
"""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import AggregateIndex, Materialization, Table, View
from skipstone.model.schema.hive_index_tables import default_name
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import with_cascading_drops
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.sql.ast_statements import CreateIndex, Options
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.quoting import identifier, identifiers
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available, entries_to_remove
from skipstone.statements.ddl.matviews import define_matview, refresh_now
from skipstone.statements.ddl.views import check_view
from skipstone.statements.results import StatementResult
from skipstone.write.coercion import columns_named
from skipstone.write.transaction import Transaction

KIND = "aggregate"
_FUNCTIONS = ("count", "sum", "avg", "min", "max")


def aggregates_of(definitions: Definitions, table: Table) -> list[tuple[View, AggregateIndex]]:
    """Return the table's aggregate indexes, each with the view that stores it."""
    views = definitions.views_of(table)
    return [(view, view.index) for view in views if view.index and view.index.table_id == table.id]


def find_aggregate(namespace: Namespace, name: Name, on: Name | None) -> View | None:
    """Return the view of the aggregate index of that name, if any. `on` is the table in ON."""
    definitions = namespace.definitions
    tables = [namespace.table(on)] if on else definitions.tables
    tables = [table for table in tables if on or namespace.find((*name[:-1], table.name)) is table]
    pairs = (pair for table in tables for pair in aggregates_of(definitions, table))
    found = [view for view, index in pairs if fold_case(index.name) == fold_case(name[-1])]
    others = (index for table in tables for index in definitions.indexes(table))
    if (
        found
        and len(found) + sum(fold_case(each.name) == fold_case(name[-1]) for each in others) > 1
    ):
        raise ProgrammingError(f'Several tables have an index "{name[-1]}". Add ON and the table.')
    return found[0] if found else None


def aggregate_view(context: TransactionContext, table: Table, statement: CreateIndex) -> View:
    """Return the checked view that a CREATE INDEX ... AS 'aggregate' describes."""
    hive = statement.hive
    if hive is None:
        raise NotSupportedError("Use CREATE MATERIALIZED VIEW, or Hive's form with AS 'aggregate'.")
    if hive.location or any(key.is_expression for key in statement.keys):
        raise NotSupportedError("An aggregate index takes no LOCATION, and only columns as keys.")
    if len(hive.table or ()) > 1 and fold_case(
        context.namespace.schema_for_new(hive.table or ())
    ) != fold_case(table.schema):
        raise NotSupportedError("An index table must be in the database of its table.")
    keys = columns_named(table, [key.column for key in statement.keys])
    partition_columns = [
        table.columns_by_id[each.column_id] for each in table.partition_by if not each.period
    ]
    if hive.partition_by is not None:
        partition_columns = columns_named(table, hive.partition_by)
    index = AggregateIndex(
        table.id, statement.name[-1], tuple(each.name for each in keys),
        tuple(each.name for each in partition_columns if each not in keys),
        hive.properties, hive.comment, hive.is_deferred,
    )  # fmt: skip
    name = hive.table[-1] if hive.table else default_name(table, index.name)
    view = View(
        new_id(),
        table.schema,
        name,
        _view_query(table, index),
        (),
        Materialization((), index=index),
    )
    check_view(context, view)
    return view


def create_aggregate(
    context: TransactionContext, table: Table, statement: CreateIndex
) -> StatementResult:
    view = aggregate_view(context, table, statement)
    if other := check_name_available(
        context.snapshot, view.schema, view.name, "", if_not_exists=True
    ):
        raise ProgrammingError(f'The name "{other.name}" is in use. IN TABLE can give another.')
    view = define_matview(context, view, operation="CREATE INDEX")
    is_deferred = view.index is not None and view.index.is_deferred
    return (
        StatementResult() if is_deferred else refresh_now(context, view, operation="CREATE INDEX")
    )


def rebuild_aggregate(context: TransactionContext, view: View) -> StatementResult:
    """Rebuild the whole view, whatever partition is named, with the current IDXPROPERTIES."""
    table, index = _table_and_index(context.snapshot, view)
    new = replace(view, id=new_id(), sql=_view_query(table, index))
    new = replace(new, materialization=Materialization((), index=replace(index, is_deferred=False)))
    check_view(context, new)
    return refresh_now(
        context, define_matview(context, new, view, "REBUILD INDEX"), operation="REBUILD INDEX"
    )


def set_aggregate_properties(context: TransactionContext, view: View, properties: Options) -> None:
    """Check and record new IDXPROPERTIES. They take effect at the next REBUILD."""
    table, index = _table_and_index(context.snapshot, view)
    index = replace(index, properties={**index.properties, **properties})
    check_view(context, replace(view, sql=_view_query(table, index)))

    def pending_op(snapshot: Snapshot) -> Change:
        now = entries_to_remove(snapshot, view)[0]
        assert isinstance(now, View) and now.materialization is not None
        new = replace(now, materialization=replace(now.materialization, index=index))
        return Change("ALTER INDEX", [new], [now])

    context.transaction.apply(pending_op)


def drop_aggregate(transaction: Transaction, view: View, cascades: bool) -> None:
    transaction.apply(
        lambda now: with_cascading_drops(
            now, Change("DROP INDEX", remove=entries_to_remove(now, view)), cascades
        )
    )


def _table_and_index(snapshot: Snapshot, view: View) -> tuple[Table, AggregateIndex]:
    assert view.index is not None
    table = snapshot.definitions.table(view.index.table_id)
    assert table is not None
    return table, view.index


def _view_query(table: Table, index: AggregateIndex) -> str:
    """Return the view's query, with the functions that the property AGGREGATES lists.

    As in Hive, `count(key)` is named `_count_of_key`, and `count(*)` is `_count_of_all`.
    """
    reader, aggregates = TokenReader(f"({index.properties.get('aggregates', 'count(*)')})"), []

    def read_aggregate() -> None:
        if (function := fold_case(reader.peek().text)) not in _FUNCTIONS:
            reader.fail(f"one of {', '.join(_FUNCTIONS)} in AGGREGATES")
        reader.next()
        reader.expect("(")
        column = None if reader.accept("*") else table.column(reader.identifier()).name
        reader.expect(")")
        name = identifier(fold_case(f"_{function}_of_{column or 'all'}"))
        aggregates.append(f"{function}({identifier(column) if column else '*'}) AS {name}")

    reader.bracketed_list(read_aggregate)
    reader.finish()
    items = [identifiers(index.keys), *aggregates, *map(identifier, index.partition_by)]
    keys = identifiers([*index.keys, *index.partition_by])
    return f"SELECT {', '.join(items)} FROM {identifier(table.schema, table.name)} GROUP BY {keys}"
