"""Reports on indexes: SHOW INDEX, SHOW IDXPROPERTIES, and EXPLAIN of an index statement.

It also makes the *receipt* of a build: the one row, with the index's size, that CREATE INDEX and
REBUILD return.
"""

from __future__ import annotations

from skipstone.engine.engine import Engine
from skipstone.model.schema.definitions import Index, View
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.summary import Summary
from skipstone.model.values.types import BIGINT, DOUBLE, VARCHAR
from skipstone.read.visibility import readable
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.indexes import hive_aggregate as aggregates
from skipstone.statements.ddl.indexes.definition import define_index, find_index
from skipstone.statements.results import StatementResult, explanation, receipt, report

_RECEIPT_COLUMNS = {
    "index": VARCHAR,
    "kind": VARCHAR,
    "rows": BIGINT,
    "files": BIGINT,
    "bytes": BIGINT,
}
_SHOW_COLUMNS = {
    **dict.fromkeys(("idx_name", "tab_name", "col_names", "idx_tab_name"), VARCHAR),
    "idx_type": VARCHAR,
    "comment": VARCHAR,
    "bytes": BIGINT,
    "coverage": DOUBLE,
}


def show_indexes(
    context: TransactionContext, statement: st.ShowIndexes, params: Params
) -> StatementResult:
    """List indexes with their size, and their coverage: the share of live rows that they have."""
    definitions, name = context.query_snapshot.definitions, statement.table
    tables = (
        [context.namespace.table(name)]
        if name
        else readable(context.privileges, definitions.tables, context.snapshot.definitions)
    )
    index_table_names = {each.index_id: each.name for each in definitions.index_tables}
    rows = []
    for table in tables:
        table_data = context.query_snapshot.table_data(table)
        for layout, index in zip(
            definitions.index_layouts(table), definitions.indexes(table), strict=True
        ):
            comment, total = (
                index.comment or (index.hive and index.hive.comment),
                table_data.live_rows,
            )
            names = (
                index.name,
                table.name,
                layout.key_text,
                index_table_names.get(index.id),
                index.kind,
                comment,
            )
            coverage = (
                _covered_rows(layout, table_data) / total
                if total
                else float(layout.is_maintained())
            )
            rows.append((*names, _sizes(layout, table_data)[2], coverage))
        for view, aggregate in aggregates.aggregates_of(definitions, table):
            names = (
                aggregate.name,
                table.name,
                ", ".join(aggregate.keys),
                view.name,
                aggregates.KIND,
                aggregate.comment,
            )
            size = context.snapshot.table_data(view).own_cubes.bytes
            rows.append((*names, size, _aggregate_coverage(context, view)))
    return report(context.engine, _SHOW_COLUMNS, rows)


def show_properties(
    context: TransactionContext, statement: st.ShowIndexProperties, params: Params
) -> StatementResult:
    view = aggregates.find_aggregate(context.namespace, statement.name, statement.table)
    if view and view.index:
        found = view.index.properties
    else:
        found = _properties(find_index(context.namespace, statement.name, statement.table)[1])
    rows = [(name, str(value)) for name, value in found.items()]
    return report(context.engine, {"name": VARCHAR, "value": VARCHAR}, rows)


def explain(
    context: TransactionContext, explained: st.ExplainIndex, params: Params
) -> StatementResult:
    """Check an index statement, and say what it would do, without running it."""
    statement, namespace = explained.statement, context.namespace
    if isinstance(statement, st.ShowIndexes):
        owner = (
            f'table "{namespace.table(statement.table).name}"' if statement.table else "the lake"
        )
        text = f"Lists the indexes of {owner}, from the catalog."
    elif view := _aggregate(context, statement):
        text = f"Stores the materialized view {view.name}: {view.sql}"
    else:
        if isinstance(statement, st.CreateIndex):
            table = namespace.table(statement.table)
            index, verb = define_index(context, table, statement), "Creates"
        else:
            assert isinstance(statement, st.RebuildIndex)
            table, index = find_index(namespace, statement.name, statement.table)
            verb = "Rebuilds"
        keys = Layout.from_index(table, index).key_text
        rows = context.snapshot.table_data(table).live_rows
        text = f"{verb} index {index.name} ({index.kind} on {keys}), over {rows:,} rows."
        if isinstance(statement, st.CreateIndex) and index.only_for is not None:
            text += " It is empty until REBUILD."
    return explanation(context.engine, [("index", text)])


def _properties(index: Index) -> st.Options:
    if (hive := index.hive) is None:
        return index.options
    return {
        **hive.storage,
        **({"location": hive.location} if hive.location else {}),
        **hive.properties,
    }


def _aggregate(context: TransactionContext, statement: st.Statement) -> View | None:
    """Return the view that the statement would store, if it is about an aggregate index."""
    if isinstance(statement, st.RebuildIndex):
        return aggregates.find_aggregate(context.namespace, statement.name, statement.table)
    if isinstance(statement, st.CreateIndex) and statement.kind == aggregates.KIND:
        return aggregates.aggregate_view(
            context, context.namespace.table(statement.table), statement
        )
    return None


def _aggregate_coverage(context: TransactionContext, view: View) -> float:
    """Return the share of the table's rows that an aggregate index's last refresh has seen."""
    if isinstance(lags := context.matviews.lags(view, context.query_snapshot), str):
        return 0.0  # a string says why the view is unusable
    return max(0.0, 1 - lags[0].added / lags[0].rows) if lags[0].rows else 1.0


def _summarized_cubes(index: Layout, table_data: TableData) -> list[tuple[Cube, Summary]]:
    """Return each of the table's cubes that has a summary of this index, with that summary."""
    summaries = table_data.summaries.get(index.id, {})
    return [
        (cube, summaries[cube.id]) for cube in table_data.own_cubes.cubes if cube.id in summaries
    ]


def _covered_rows(index: Layout, table_data: TableData) -> int:
    if index.is_summary:
        return sum(
            table_data.deleted.live_in(cube) for cube, _ in _summarized_cubes(index, table_data)
        )
    return table_data.deleted.live_between(0, table_data.cubes(index.id).end_row)


def _sizes(index: Layout, table_data: TableData) -> tuple[int, int, int]:
    """Return the index's numbers of rows, files and bytes."""
    if index.is_summary:
        pairs = _summarized_cubes(index, table_data)
        return sum(cube.rows for cube, _ in pairs), len(pairs), sum(each.size for _, each in pairs)
    cubes = table_data.cubes(index.id)
    return cubes.rows, cubes.files, cubes.bytes


def build_receipt(engine: Engine, snapshot: Snapshot, layout: Layout) -> StatementResult:
    row = (layout.name, layout.kind, *_sizes(layout, snapshot.table_data(layout.table)))
    return receipt(engine, _RECEIPT_COLUMNS, row)
