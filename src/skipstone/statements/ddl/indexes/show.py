"""SHOW INDEX, SHOW IDXPROPERTIES, EXPLAIN of an index statement, and what a build reports."""

from __future__ import annotations

from skipstone.engine.private_api import Params
from skipstone.model.schema.definitions import Index, View
from skipstone.model.state.cube import Cube
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.summary import Summary
from skipstone.model.values.types import BIGINT, DOUBLE, VARCHAR
from skipstone.sql import ast_statements as st
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.indexes import hive_aggregate as aggregates
from skipstone.statements.ddl.indexes.definition import define_index, find_index

_BUILT = {"index": VARCHAR, "kind": VARCHAR, "rows": BIGINT, "files": BIGINT, "bytes": BIGINT}
_SHOWN = {
    **dict.fromkeys(("idx_name", "tab_name", "col_names", "idx_tab_name"), VARCHAR),
    "idx_type": VARCHAR,
    "comment": VARCHAR,
    "bytes": BIGINT,
    "coverage": DOUBLE,
}


def show_indexes(
    session: TransactionContext, statement: st.ShowIndexes, params: Params
) -> StatementResult:
    definitions, name = session.seen.definitions, statement.table
    tables = [session.namespace.table(name)] if name else session.readable(definitions.tables)
    shown = {each.index_id: each.name for each in definitions.index_tables}
    rows = []
    for table in tables:
        contents = session.seen.contents(table)
        for layout, index in zip(
            definitions.index_layouts(table), definitions.indexes(table), strict=True
        ):
            comment, total = index.hive and index.hive.comment, contents.live_rows
            names = (
                index.name,
                table.name,
                layout.key_text,
                shown.get(index.id),
                index.kind,
                comment,
            )
            coverage = (
                _covered_rows(layout, contents) / total if total else float(layout.is_kept_up())
            )
            rows.append((*names, _sizes(layout, contents)[2], coverage))
        for view, own in aggregates.aggregates_of(definitions, table):
            names = (
                own.name,
                table.name,
                ", ".join(own.keys),
                view.name,
                aggregates.KIND,
                own.comment,
            )
            size = session.snapshot.contents(view).own.bytes
            rows.append((*names, size, _share_in_view(session, view)))
    return session.report(_SHOWN, rows)


def show_properties(
    session: TransactionContext, statement: st.ShowIndexProperties, params: Params
) -> StatementResult:
    view = aggregates.find_aggregate(session.namespace, statement.name, statement.table)
    if view and view.index:
        found = view.index.properties
    else:
        found = _properties(find_index(session.namespace, statement.name, statement.table)[1])
    rows = [(name, str(value)) for name, value in found.items()]
    return session.report({"name": VARCHAR, "value": VARCHAR}, rows)


def explain(
    session: TransactionContext, explained: st.ExplainIndex, params: Params
) -> StatementResult:
    """It checks the statement, and says what that would do."""
    statement, namespace = explained.statement, session.namespace
    if isinstance(statement, st.ShowIndexes):
        owner = (
            f'table "{namespace.table(statement.table).name}"' if statement.table else "the lake"
        )
        text = f"Lists the indexes of {owner}, from the catalog."
    elif view := _aggregate(session, statement):
        text = f"Stores the materialized view {view.name}: {view.sql}"
    else:
        if isinstance(statement, st.CreateIndex):
            table = namespace.table(statement.table)
            index, verb = define_index(session, table, statement), "Creates"
        else:
            assert isinstance(statement, st.RebuildIndex)
            (table, index), verb = (
                find_index(namespace, statement.name, statement.table),
                "Rebuilds",
            )
        keys, rows = (
            Layout.of_index(table, index).key_text,
            session.snapshot.contents(table).live_rows,
        )
        text = f"{verb} index {index.name} ({index.kind} on {keys}), over {rows:,} rows."
        if isinstance(statement, st.CreateIndex) and index.only_for is not None:
            text += " It is empty until REBUILD."
    columns = {"explain_key": VARCHAR, "explain_value": VARCHAR}
    return StatementResult(session.engine.constant_rows(columns, [("index", text)]), is_text=True)


def _properties(index: Index) -> st.Options:
    if (hive := index.hive) is None:
        return index.options
    return {
        **hive.storage,
        **({"location": hive.location} if hive.location else {}),
        **hive.properties,
    }


def _aggregate(session: TransactionContext, statement: st.Statement) -> View | None:
    if isinstance(statement, st.RebuildIndex):
        return aggregates.find_aggregate(session.namespace, statement.name, statement.table)
    if isinstance(statement, st.CreateIndex) and statement.kind == aggregates.KIND:
        return aggregates.aggregate_view(
            session, session.namespace.table(statement.table), statement
        )
    return None


def _share_in_view(session: TransactionContext, view: View) -> float:
    if isinstance(lags := session.views.lags(view, session.seen), str):
        return 0.0
    return max(0.0, 1 - lags[0].added / lags[0].rows) if lags[0].rows else 1.0


def _summed_up(index: Layout, contents: TableData) -> list[tuple[Cube, Summary]]:
    summaries = contents.summaries.get(index.id, {})
    return [(cube, summaries[cube.id]) for cube in contents.own.cubes if cube.id in summaries]


def _covered_rows(index: Layout, contents: TableData) -> int:
    if index.is_summary:
        return sum(contents.dead.live_in(cube) for cube, _ in _summed_up(index, contents))
    return contents.dead.live_between(0, contents.cubes(index.id).end_row)


def _sizes(index: Layout, contents: TableData) -> tuple[int, int, int]:
    """Its rows, files and bytes."""
    if index.is_summary:
        pairs = _summed_up(index, contents)
        return sum(cube.rows for cube, _ in pairs), len(pairs), sum(each.size for _, each in pairs)
    cubes = contents.cubes(index.id)
    return cubes.rows, cubes.files, cubes.bytes


def receipt(session: TransactionContext, layout: Layout) -> StatementResult:
    row = (layout.name, layout.kind, *_sizes(layout, session.snapshot.contents(layout.table)))
    return StatementResult(session.engine.constant_rows(_BUILT, [row]), is_receipt=True)
