"""The SQL that computes a view's stored rows, merges changes into them, and answers queries.

The view is a materialized one, whose rows are in a hidden *backing table*. If it groups, a row has
the group's keys and its *partial aggregates*: counts, sums, minima and maxima. The functions only
build text. Their callers supply the scans, as items of FROM.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from skipstone.model.schema.definitions import Column
from skipstone.plan.analysis.opaque_operands import with_subqueries
from skipstone.plan.analysis.query_blocks import (
    COUNT,
    MIN,
    SUM,
    QueryBlock,
    TableColumn,
    column_sql,
)
from skipstone.plan.analysis.windows import ORDER_KEYWORDS
from skipstone.plan.expr.constants import Bindings, Parameter, SqlPart
from skipstone.plan.expr.expressions import Expr, sql_parts
from skipstone.plan.matviews.matching import ViewMatch
from skipstone.plan.matviews.rollups import unrolled
from skipstone.plan.matviews.storage_plan import PartialAggregate, ViewStoragePlan
from skipstone.sql.quoting import identifier

BACKING_TABLE_ALIAS = identifier("skipstone view")
STORED_ID = "skipstone stored id"
DOUBT = "doubt"
"""The column of `merged_groups` that is true where a group has to be computed again."""

_ID = identifier(STORED_ID)


def id_name(occurrence: str) -> str:
    """Return the name of the column that has the row ids of one of a view's tables."""
    return f"{occurrence} id"


def from_item(occurrence: str, columns: Sequence[Column], rows: str) -> str:
    """Return an item of FROM for the query `rows`, which starts with these columns of a table."""
    names = ", ".join(column_sql(TableColumn.from_column(occurrence, column)) for column in columns)
    return f"({rows}) AS {identifier(occurrence)}({names})"


def from_where(query_block: QueryBlock, sources: Iterable[str]) -> str:
    """Return the FROM and WHERE clauses of a view's own query block."""
    conditions = " AND ".join(map(_view_expr_sql, query_block.conditions))
    return f"FROM {', '.join(sources)} WHERE {conditions or 'true'}"


def estimate_groups(storage_plan: ViewStoragePlan, rows: str) -> str:
    """Return a query that estimates the number of groups, and of values of the first group key.

    Args:
        rows: The clauses that `from_where` returns.
    """
    keys = [_view_expr_sql(expr) for expr, _ in storage_plan.stored_exprs] or ["1"]
    counts = (f"approx_count_distinct(hash({each}))" for each in (", ".join(keys), keys[0]))
    return f"SELECT {', '.join(counts)} {rows}"


def stored_rows(storage_plan: ViewStoragePlan, sources: Iterable[str], only: str = "") -> str:
    """Return the query of what the view stores for these rows of its tables.

    Args:
        sources: An item of FROM for each of the view's tables.
        only: The SQL that names a table of group keys. Unless it is "", only those groups are
            computed.
    """
    query_block, exprs, partials = (
        storage_plan.query_block,
        storage_plan.stored_exprs,
        storage_plan.partials,
    )
    assert query_block is not None
    items = [f"{_view_expr_sql(expr)} AS {column_sql(column)}" for expr, column in exprs]
    rest = from_where(query_block, sources)
    if only:
        same = _same(
            (_view_expr_sql(expr), f"wanted.{column_sql(column)}") for expr, column in exprs
        )
        rest += f" AND EXISTS (FROM {only} AS wanted WHERE {same})"
    if query_block.group_keys is None:
        ids = zip(query_block.tables, storage_plan.id_columns, strict=True)
        items += (f"{identifier(id_name(name))} AS {column_sql(own)}" for name, own in ids)
        return f"SELECT {', '.join(items)} {rest}"
    items += (_as_stored(_view_expr_sql(each.expr), each) for each in partials)
    return f"SELECT {', '.join(items)} {rest} {_grouping(len(exprs))} HAVING count(*) > 0"


def merged_groups(
    storage_plan: ViewStoragePlan, stored: str, added: Sequence[str], removed: Sequence[str]
) -> str:
    """Return the query of each changed group as it is now, with the id of its stored row, if any.

    Counts and sums are added and subtracted: a stored count of 10, with 3 rows added and 1 removed,
    becomes 12. That cannot be done for min, max or a sum of floats. So a group is in DOUBT if a
    removed row may have had its least or greatest value, or a part of such a sum.

    Args:
        stored: A query of the backing table's columns, followed by its row ids.
        added: Queries from `stored_rows`, over the rows that were added.
        removed: Queries from `stored_rows`, over the rows that were removed.
    """
    keys = [column_sql(column) for _, column in storage_plan.stored_exprs]
    changes = " UNION ALL ".join(
        f"SELECT *, CAST(NULL AS BIGINT) AS {_ID}, {is_gone} AS is_gone FROM ({part})"
        for is_gone, parts in (("false", added), ("true", removed))
        for part in parts
    )
    same = _same((f"stored.{key}", f"changes.{key}") for key in keys)
    old = f"SELECT *, false FROM ({stored}) AS stored SEMI JOIN changes ON {same}"
    aggregates = [_as_stored(_merged(each), each) for each in storage_plan.partials]
    doubts = " OR ".join(_doubt(each) for each in storage_plan.partials if not each.can_subtract)
    items = [
        *keys,
        *aggregates,
        f"max({_ID}) AS {_ID}",
        f"({doubts or 'false'}) IS TRUE AS {DOUBT}",
    ]
    return (
        f"WITH changes AS MATERIALIZED ({changes}) SELECT {', '.join(items)} "
        f"FROM (FROM changes UNION ALL {old}) AS every {_grouping(len(keys))}"
    )


def rewritten_query(
    match: ViewMatch,
    query_block: QueryBlock,
    names: Sequence[str],
    sources: Iterable[str],
    has_one_row_a_group: bool,
    bindings: Bindings,
    subqueries: Sequence[str],
) -> str:
    """Return the SQL that takes the place of a query block's text, and reads the view instead.

    It mentions every parameter of that text, so that the statement still takes them all.

    Args:
        names: The names that DuckDB gives to the columns of the original text.
        sources: Items of FROM for the backing table, and for the tables that the view lacks.
        has_one_row_a_group: Whether the view's rows have each group only once. If the query has the
            same groups, it then needs no GROUP BY.
        subqueries: The SQL of each of the query block's subqueries.
    """
    new = match.structure.query_block
    skips_grouping = has_one_row_a_group and match.structure.keeps_groups and not new.having

    def sql(expr: Expr) -> str:
        expr = with_subqueries(expr, subqueries) if subqueries else expr
        return as_written(
            sql_parts(unrolled(expr) if skips_grouping else expr, _qualified), bindings
        )

    items = (
        f"{sql(expr)} AS {identifier(name)}" for expr, name in zip(new.items, names, strict=True)
    )
    conditions = list(map(sql, match.conditions))
    if given := [part for part in query_block.text or () if isinstance(part, Parameter)]:
        mentions = ", ".join(as_written([each], bindings) for each in given)
        conditions.append(f"(true OR row({mentions}) IS NULL)")
    clauses = [
        f"SELECT {'DISTINCT ' * new.is_distinct}{', '.join(items)} FROM {', '.join(sources)}"
    ]
    clauses += [f"WHERE {' AND '.join(conditions)}"] * bool(conditions)
    if new.group_sets:
        keys = list(map(sql, new.group_keys or ()))
        sets = (f"({', '.join(keys[at] for at in each)})" for each in new.group_sets)
        clauses.append(f"GROUP BY GROUPING SETS ({', '.join(sets)})")
    elif new.group_keys and not skips_grouping:
        clauses.append(f"GROUP BY {', '.join(map(sql, new.group_keys))}")
    clauses += (f"HAVING {sql(expr)}" for expr in new.having)
    if new.orders:
        orders = (
            f"{sql(expr)} {ORDER_KEYWORDS[direction]} {ORDER_KEYWORDS[nulls]}"
            for expr, direction, nulls in new.orders
        )
        clauses.append(f"ORDER BY {', '.join(orders)}")
    clauses += (f"{word} {sql(count)}" for word, count in new.limits)
    return " ".join(clauses) + " "


def as_written(parts: Iterable[SqlPart], bindings: Bindings) -> str:
    """Render SQL with the parameters under the statement's own names, not the planner's."""
    return bindings.sql(each.as_written if isinstance(each, Parameter) else each for each in parts)


def _qualified(column: Column) -> str:
    """Return a column's SQL. The backing table's are qualified, or an alias could hide them."""
    return (
        column_sql(column)
        if isinstance(column, TableColumn)
        else f"{BACKING_TABLE_ALIAS}.{column_sql(column)}"
    )


def _view_expr_sql(expr: Expr) -> str:
    """Return the SQL of one of the view's own expressions, whose literals do not vary."""
    return "".join(map(str, sql_parts(expr, column_sql)))


def _same(pairs: Iterable[tuple[str, str]]) -> str:
    return " AND ".join(f"{one} IS NOT DISTINCT FROM {other}" for one, other in pairs) or "true"


def _grouping(keys: int) -> str:
    return f"GROUP BY {', '.join(map(str, range(1, keys + 1))) or '()'}"


def _as_stored(value: str, partial: PartialAggregate) -> str:
    column = partial.column
    is_typed = partial.expr.name not in (COUNT, SUM)
    return (
        f"{value if is_typed else f'CAST({value} AS {column.type.text})'} AS {column_sql(column)}"
    )


def _net(column: Column) -> str:
    """Return the SQL for a column's sum over a group, with the removed rows subtracted."""
    name = f"every.{column_sql(column)}"
    return f"sum(CASE WHEN is_gone THEN -{name} ELSE {name} END)"


def _extreme(partial: PartialAggregate, of_gone: bool) -> str:
    """Return the SQL for the min or max over a group's removed rows, or over its other rows."""
    value = f"{partial.expr.name.lower()}(every.{column_sql(partial.column)})"
    return f"{value} FILTER (is_gone = {of_gone})"


def _merged(partial: PartialAggregate) -> str:
    if partial.counted_in:
        return f"CASE WHEN {_net(partial.counted_in)} > 0 THEN {_net(partial.column)} END"
    return _net(partial.column) if partial.expr.name == COUNT else _extreme(partial, False)


def _doubt(partial: PartialAggregate) -> str:
    """Return the SQL for whether the removed rows leave this aggregate of a group unknown."""
    if partial.expr.name == SUM:
        return f"bool_or(is_gone AND every.{column_sql(partial.column)} IS NOT NULL)"
    reaches = "<=" if partial.expr.name == MIN else ">="
    return f"{_extreme(partial, True)} {reaches} {_extreme(partial, False)}"
